#pragma once

#include "pagedkv/executor.h"
#include "plan/ops/move.h"

namespace pagedkv::cpu {

/// Carries out `move` on host memory.
void run_move(const Move& move, Executor& executor);

}  // namespace pagedkv::cpu
