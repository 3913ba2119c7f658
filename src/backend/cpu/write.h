// Stores new keys and values in pages that page_layout.h has arranged.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "backend/cpu/kernel_set.h"
#include "backend/kv_view.h"
#include "pagedkv/executor.h"
#include "plan/plan.h"

namespace pagedkv::cpu {

/// In place of a slot: the token is not stored.
inline constexpr Slot kSkipped{-1, 0};

/// Changes a token's key before it is stored, if it is not empty.
using KeyRotation = std::function<void(int64_t token, float* key)>;

/// `k` and `v` are [token][kv_head][dim]. `v` is null in a latent layer.
void write(const KvView& kv, std::span<const Slot> slots, const TensorView& k, const TensorView* v,
           const KeyRotation& rotate, const KernelSet& kernels, Executor& executor);

}  // namespace pagedkv::cpu
