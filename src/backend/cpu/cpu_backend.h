#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "backend/backend.h"
#include "model/model.h"
#include "pagedkv/executor.h"
#include "platform/arena.h"

namespace pagedkv::cpu {

/// `model` outlives it. Errors: InvalidArgument if `bytes` cannot be addressed.
std::unique_ptr<Backend> make_backend(const Model& model, int64_t bytes,
                                      std::shared_ptr<Executor> executor,
                                      const MappedFile& spill = {});

}  // namespace pagedkv::cpu
