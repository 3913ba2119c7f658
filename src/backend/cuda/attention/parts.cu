// Merges the partial results of tokens that several jobs hold. It is a call's last kernel.
#include <cfloat>

#include "backend/cuda/attention/block.cuh"
#include "backend/cuda/ops/reporter.cuh"

namespace pagedkv::cuda {
namespace {

// A lane loads this many floats of a part at once. A warp then covers 128 channels and two more.
constexpr int kMergeLoads = 5;

__device__ __forceinline__ void report_faults(const AttentionCall& call) {
  const OperatorArguments& given = call.from_operator;
  const Round& round = *call.round;
  const Reporter report{given.record, given.name};
  if (threadIdx.x == 0 && round.tokens > given.tokens) {
    report({Fault::Kind::kPlanTokens, given.name, 0, round.tokens, given.tokens});
  }
  if (threadIdx.x == 0 && round.pages > given.pages) {
    report({Fault::Kind::kPlanBlocks, given.name, 0, round.pages - 1, given.pages});
  }
  const auto check = [&](const ScaleList& scales) {
    const int count = scales.stride != 0 ? call.shape.kv_heads : 1;
    for (int head = lane_id(); head < count; head += kWarp) {
      if (const float scale = head_scale(scales, head); !(scale > 0 && scale <= FLT_MAX)) {
        report({Fault::Kind::kScale, scales.name, head, __float_as_uint(scale)});
      }
    }
  };
  check(given.key_scales);
  check(given.value_scales);
}

/// A warp adds up every `step`th part of a row, from part `first_index` on. Returns the maximum of
/// all parts. A part's maximum and total count as two more channels, of which the first is unused.
__device__ __forceinline__ float sum_parts(const AttentionCall& call, Merge merge, int head,
                                           int first_index, int step, float* sums) {
  const int dim = call.layer.values.dim;
  const int floats = static_cast<int>(AttentionCall::part_floats(call.layer));
  float maximum = kNoMaximum;
  for (int part = lane_id(); part < merge.part_count; part += kWarp) {
    maximum = fmaxf(maximum, call.part(merge.first_part + part, head)[dim]);
  }
  maximum = max_of_lanes(maximum);
  for (int first = lane_id(); first < floats; first += kMergeLoads * kWarp) {
    float sum[kMergeLoads] = {};
#pragma unroll kPartsPerWarp
    for (int index = first_index; index < merge.part_count; index += step) {
      const float* part = call.part(merge.first_part + index, head);
      const float weight = ptx::exp2(part[dim] - maximum);
#pragma unroll
      for (int i = 0; i < kMergeLoads; ++i) {
        sum[i] = fmaf(weight, part[min(first + i * kWarp, floats - 1)], sum[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kMergeLoads; ++i) {
      if (first + i * kWarp < floats) sums[first + i * kWarp] = sum[i];
    }
  }
  return maximum;
}

/// Several warps divide the parts of a row, of which a long sequence has many. A token that no job
/// holds has no parts, and gets its result here too.
__global__ void __launch_bounds__(kMergeWarps* kWarp)
    merge_parts_kernel(const __grid_constant__ AttentionCall call) {
  if (blockIdx.x == 0 && warp_id() == 0) report_faults(call);
  if (!call.fits()) return;
  const Round round = *call.round;
  const int heads = call.shape.query_heads();
  const int floats = static_cast<int>(AttentionCall::part_floats(call.layer));
  const int warps = warps_per_merge(round);
  const int64_t block_rows = blockDim.x / kWarp / warps;
  const int64_t rows = int64_t{round.merges} * heads;
  float* sums = shared_array<float>() + warp_id() * floats;
  for (int64_t first = blockIdx.x * block_rows; first < rows; first += gridDim.x * block_rows) {
    const int64_t row = first + warp_id() / warps;
    const bool has_row = row < min(first + block_rows, rows);
    const Merge merge = has_row ? call.merges[round.first_merge + row / heads] : Merge();
    const int head = static_cast<int>(row % heads);
    const float maximum = sum_parts(call, merge, head, warp_id() % warps, warps, sums);
    __syncthreads();
    if (has_row && warp_id() % warps == 0) {
      for (int i = lane_id(); i < floats; i += kWarp) {
        for (int warp = 1; warp < warps; ++warp) sums[i] += sums[warp * floats + i];
      }
      __syncwarp();
      finish_row(call, {merge.token}, head, sums, maximum, sums[floats - 1]);
    }
    __syncthreads();
  }
}

}  // namespace

void launch_part_merge(const AttentionCall& call, int64_t blocks, int warps, cudaStream_t stream) {
  const int64_t floats = warps * AttentionCall::part_floats(call.layer);
  launch(merge_parts_kernel, {blocks, warps * kWarp, static_cast<int>(floats * sizeof(float))},
         stream, call);
}

}  // namespace pagedkv::cuda
