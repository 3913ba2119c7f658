// The CUDA back end of a `Cache`. It needs no CUDA header, and a build without nvcc has it too.
#pragma once

#include <cstdint>
#include <memory>

#include "backend/backend.h"
#include "model/model.h"

namespace pagedkv::cuda {

bool is_built();

/// `model` outlives it.
/// Errors: InvalidArgument if GPU `device` cannot be used, or cannot hold `bytes` or the model.
std::unique_ptr<Backend> make_backend(const Model& model, int64_t bytes, int device);

}  // namespace pagedkv::cuda
