#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <limits>
#include <type_traits>

#include "backend/cuda/runtime/api.h"
#include "base/check.h"

namespace pagedkv::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

/// Grids and blocks have one dimension.
struct Grid {
  int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
};

/// CUDA otherwise loads a kernel at its first launch, which fails if the GPU is full by then.
template <class Params>
void load_kernel(void (*kernel)(Params)) {
  cudaFuncAttributes unused{};
  check_allocation(cudaFuncGetAttributes(&unused, reinterpret_cast<const void*>(kernel)),
                   "load a kernel");
}

/// With a negative number of blocks, it only loads the kernel.
template <class Params>
void launch(void (*kernel)(Params), Grid grid, cudaStream_t stream,
            const std::type_identity_t<Params>& params) {
  constexpr int kSharedWithoutAsking = 48 << 10;
  if (grid.blocks == 0) return;
  if (grid.blocks < 0) return load_kernel(kernel);
  require(grid.blocks <= std::numeric_limits<int32_t>::max(), "the call needs ", grid.blocks,
          " CUDA blocks, more than a grid can have; split it");
  if (grid.shared_bytes > kSharedWithoutAsking) {
    // Always the most, since another thread may be about to launch it with more than this one.
    int device = 0;
    check(cudaGetDevice(&device), "name the current GPU");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)),
          "grant a kernel its shared memory");
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(static_cast<unsigned>(grid.threads));
  config.dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes);
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
}

}  // namespace pagedkv::cuda
