// `merge_states`, in the CPU's order of operations.
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/ops/params.h"
#include "backend/cuda/ops/units.cuh"

namespace pagedkv::cuda {
namespace {

struct Row {
  int64_t token;
  int64_t head;

  template <class Byte>
  [[nodiscard]] __device__ __forceinline__ Byte* out(const StateLayout<Byte>& state,
                                                     int64_t channel) const {
    const auto& strides = state.out_strides;
    return state.out + (token * strides[0] + head * strides[1] + channel * strides[2]);
  }
  template <class Byte>
  [[nodiscard]] __device__ __forceinline__ Byte* lse(const StateLayout<Byte>& state) const {
    return state.lse + (token * state.lse_strides[0] + head * state.lse_strides[1]);
  }
};

/// Writes this thread's channels of the output, and gives the log-sum-exp.
template <int kLanes>
__device__ __forceinline__ float merge_row(const MergeParams& params, Row row, int thread) {
  const auto* parts = params.uploaded != nullptr ? params.uploaded : params.parts.data();
  const auto lse_of = [&](int64_t i) { return *reinterpret_cast<const float*>(row.lse(parts[i])); };
  float maximum = -INFINITY;
  for (int64_t i = 0; i < params.part_count; ++i) maximum = fmaxf(maximum, lse_of(i));
  float total = 0;
  for (int64_t i = 0; i < params.part_count; ++i) {
    if (lse_of(i) != -INFINITY) total += expf(lse_of(i) - maximum);
  }
  for (int64_t at = thread * kLanes; at < params.dim; at += params.row_threads * kLanes) {
    float sums[kLanes] = {};
    for (int64_t i = 0; i < params.part_count; ++i) {
      if (lse_of(i) == -INFINITY) continue;  // Its output may hold anything.
      const float weight = expf(lse_of(i) - maximum);
      with_wide_float(parts[i].dtype, [&](auto wide) {
        using Floats = Unit<decltype(wide)::kSize, kLanes>;
        const Floats floats = *reinterpret_cast<const Floats*>(row.out(parts[i], at));
#pragma unroll
        for (int j = 0; j < kLanes; ++j) sums[j] += weight * wide.widen(floats.get(j));
      });
    }
    with_wide_float(params.result.dtype, [&](auto wide) {
      using Floats = Unit<decltype(wide)::kSize, kLanes>;
      Floats floats{};
#pragma unroll
      for (int j = 0; j < kLanes; ++j) floats.put(j, wide.narrow(total != 0 ? sums[j] / total : 0));
      *reinterpret_cast<Floats*>(row.out(params.result, at)) = floats;
    });
  }
  return maximum + logf(total);
}

template <int kLanes>
__global__ void __launch_bounds__(kOperatorThreads, 4)
    merge_rows(const __grid_constant__ MergeParams params) {
  const int64_t index = (int64_t{blockIdx.x} * kOperatorThreads + threadIdx.x) / params.row_threads;
  const int thread = static_cast<int>(threadIdx.x) % params.row_threads;
  const Row row{index / params.heads, index % params.heads};
  const float lse = index < params.rows ? merge_row<kLanes>(params, row, thread) : 0;
  __syncthreads();  // The result may overwrite a part that other threads still read.
  if (index < params.rows && thread == 0) *reinterpret_cast<float*>(row.lse(params.result)) = lse;
}

}  // namespace

void launch_merge(const MergeParams& params, int lanes, Stream stream) {
  launch(lanes == 1 ? merge_rows<1> : merge_rows<kConvertedLanes>,
         {ceil_div(params.rows, kOperatorThreads / params.row_threads), kOperatorThreads}, stream,
         params);
}

}  // namespace pagedkv::cuda
