// Attention in float32 with a warp for each row, and the merge of partial results.
#include <algorithm>

#include "backend/cuda/attention/block.cuh"
#include "backend/cuda/attention/keys.cuh"

namespace pagedkv::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kMergeWarps = 16;
constexpr int kPartsPerWarp = 4;
// A lane loads this many floats of a part at once. A warp then covers 128 channels and two more.
constexpr int kMergeLoads = 5;

struct PlainCall {
  AttentionCall call;
  Rows alibi_slopes;
  int spread;  // How many CUDA blocks share the rows of one block of the schedule.
};

struct WeightedValue {
  StoredRow value;
  float weight;
};

constexpr int kValueListBytes = kWarps * kWarp * sizeof(WeightedValue);

__device__ __forceinline__ float score(const AttentionCall& call, const float* query, float offset,
                                       const StoredRow& key) {
  const PlaneLayout& keys = call.layer.keys;
  float dot = 0;
  with_codec(keys.format, [&](auto codec) {
    for (int i = 0; i < keys.dim; ++i)
      dot = fmaf(query[i], codec.decode(key.codes, i, key.affine), dot);
  });
  // It uses `__fmul_rn` for the reason that `RegisterScores::multiply` gives.
  float scaled = __fmul_rn(dot, call.score_factor) + offset;
  transform_scores(call, [&](const auto& action) { action(scaled); });
  return scaled;
}

/// What ALiBi takes from a score. Positions are subtracted as integers, so a near key's distance is
/// exact however long the context is.
__device__ __forceinline__ float alibi_penalty(const PlainCall& plain, int token, int head,
                                               SpanKey key) {
  const AttentionCall& call = plain.call;
  const Rows& slopes = plain.alibi_slopes;
  const int64_t offset =
      key_position(call.spans[key.span], key.index, call.queries) - call.queries[token].position;
  const float slope = load_float(slopes.dtype, slopes.at(head, 0)) * kLog2E;
  return slope * fabsf(static_cast<float>(offset));
}

/// Each lane scores a key, then adds up some channels of the values. Hidden keys are never read.
__device__ __forceinline__ void attend_row(const PlainCall& plain, const BlockRows& rows, int row) {
  const AttentionCall& call = plain.call;
  const PlaneLayout& values = call.layer.values;
  const int key_dim = call.layer.keys.dim;
  WeightedValue* list = shared_array<WeightedValue>() + warp_id() * kWarp;
  float* q = shared_array<float>(kValueListBytes) + warp_id() * (key_dim + values.dim);
  float* sums = q + key_dim;
  const JobToken entry = rows.entry(call, row);
  for (int i = lane_id(); i < values.dim; i += kWarp) sums[i] = 0;
  load_row(call.q, entry.token, rows.head(row), key_dim, q);
  const float offset = transform_query(call, rows, entry.token, q);

  float maximum = kNoMaximum;
  float total = 0;
  KeyFinder finder(call, rows);
  for (int first = 0; first < rows.keys; first += kWarp) {
    const KeyPlace place = finder.find(first + lane_id());
    const auto stored = [&](const PlaneLayout& plane) {
      return StoredRow(plane, place.codes(plane, rows.kv_head), place.slot);
    };
    const bool seen =
        first + lane_id() < rows.keys &&
        sees(call.queries[entry.token], call.spans[place.key.span], place.key.index, call.queries);
    const unsigned lanes = __ballot_sync(kAllLanes, seen);
    if (lanes == 0) continue;
    float mine = seen ? score(call, q, offset, stored(call.layer.keys)) : kHiddenScore;
    if (seen && plain.alibi_slopes.data != nullptr) {
      mine -= alibi_penalty(plain, entry.token, rows.head(row), place.key);
    }
    const float larger = fmaxf(maximum, max_of_lanes(mine));
    const float decay = ptx::exp2(maximum - larger);
    const float weight = ptx::exp2(mine - larger);
    maximum = larger;
    total = total * decay + weight;
    if (seen) list[__popc(lanes & ((1U << lane_id()) - 1))] = {stored(values), weight};
    __syncwarp();
    with_codec(values.format, [&](auto codec) {
      for (int i = lane_id(); i < values.dim; i += kWarp) {
        float sum = 0;
        for (int key = 0; key < __popc(lanes); ++key) {
          const StoredRow& value = list[key].value;
          sum = fmaf(list[key].weight, codec.decode(value.codes, i, value.affine), sum);
        }
        sums[i] = fmaf(sums[i], decay, sum);
      }
    });
    __syncwarp();
  }
  finish_row(call, entry, rows.head(row), sums, maximum, sum_of_lanes(total));
  __syncwarp();
}

__global__ void __launch_bounds__(kWarps* kWarp, kPlainBlocks)
    plain_attention_kernel(const __grid_constant__ PlainCall plain) {
  const AttentionCall& call = plain.call;
  const unsigned block = blockIdx.x / plain.spread;
  if (call.redo != nullptr && call.redo[block] == 0) return;
  const BlockRows rows(call, block);
  const int first = static_cast<int>(blockIdx.x % plain.spread) * kWarps + warp_id();
  for (int row = first; row < rows.count(); row += plain.spread * kWarps) {
    attend_row(plain, rows, row);
  }
}

/// One block merges one row. Its warps divide the parts, of which a long sequence has many. A token
/// that no job holds has no parts, and gets its result here too.
__global__ void __launch_bounds__(kMergeWarps* kWarp)
    merge_parts_kernel(const __grid_constant__ AttentionCall call) {
  const Merge merge = call.merges[blockIdx.x / call.shape.query_heads()];
  const int head = static_cast<int>(blockIdx.x % call.shape.query_heads());
  const int dim = call.layer.values.dim;
  const int floats = static_cast<int>(AttentionCall::part_floats(call.layer));
  const int warps = static_cast<int>(blockDim.x / kWarp);
  float maximum = kNoMaximum;
  for (int part = lane_id(); part < merge.part_count; part += kWarp) {
    maximum = fmaxf(maximum, call.part(merge.first_part + part, head)[dim]);
  }
  maximum = max_of_lanes(maximum);
  // The loop treats a part's maximum and total as two more channels. The first of them is ignored.
  float* sums = shared_array<float>();
  for (int first = lane_id(); first < floats; first += kMergeLoads * kWarp) {
    float sum[kMergeLoads] = {};
#pragma unroll kPartsPerWarp
    for (int index = warp_id(); index < merge.part_count; index += warps) {
      const float* part = call.part(merge.first_part + index, head);
      const float weight = ptx::exp2(part[dim] - maximum);
#pragma unroll
      for (int i = 0; i < kMergeLoads; ++i) {
        sum[i] = fmaf(weight, part[min(first + i * kWarp, floats - 1)], sum[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kMergeLoads; ++i) {
      if (first + i * kWarp < floats) sums[warp_id() * floats + first + i * kWarp] = sum[i];
    }
  }
  __syncthreads();
  if (warp_id() > 0) return;
  for (int i = lane_id(); i < floats; i += kWarp) {
    for (int warp = 1; warp < warps; ++warp) sums[i] += sums[warp * floats + i];
  }
  __syncwarp();
  finish_row(call, {merge.token}, head, sums, maximum, sums[dim + 1]);
}

}  // namespace

void launch_plain_attention(const AttentionCall& call, const Rows& alibi_slopes, int64_t jobs,
                            int most_rows, cudaStream_t stream) {
  // Few blocks are flagged to be done again, so a small grid wastes the least time.
  const int spread = call.redo != nullptr ? 1 : static_cast<int>(ceil_div(most_rows, kWarps));
  const int floats = kWarps * (call.layer.keys.dim + call.layer.values.dim);
  launch(plain_attention_kernel,
         {jobs * call.shape.blocks_per_job() * spread, kWarps * kWarp,
          kValueListBytes + floats * static_cast<int>(sizeof(float))},
         stream, {call, alibi_slopes, spread});
}

void launch_part_merge(const AttentionCall& call, int64_t merges, int most_parts,
                       cudaStream_t stream) {
  const int warps =
      static_cast<int>(std::clamp<int64_t>(ceil_div(most_parts, kPartsPerWarp), 1, kMergeWarps));
  const int64_t floats = warps * AttentionCall::part_floats(call.layer);
  launch(
      merge_parts_kernel,
      {merges * call.shape.query_heads(), warps * kWarp, static_cast<int>(floats * sizeof(float))},
      stream, call);
}

}  // namespace pagedkv::cuda
