#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cuda/cache/gpu_cache.h"

namespace pagedkv::cuda {

/// Plans every layer and uploads it all, so that the runner's calls only launch kernels.
/// `gpu` outlives it.
std::unique_ptr<StepRunner> make_runner(GpuCache& gpu, const StepWork& work);

}  // namespace pagedkv::cuda
