// Attention in float32, with a warp for each row.
#include "backend/cuda/attention/block.cuh"
#include "backend/cuda/attention/keys.cuh"

namespace pagedkv::cuda {
namespace {

constexpr int kWarps = 4;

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

__device__ __forceinline__ float decode_q8_0(const std::byte* groups, int i) {
  const std::byte* group = groups + i / Q8Group::kChannels * Q8Group::kBytes;
  __half scale;
  memcpy(static_cast<void*>(&scale), group, sizeof scale);  // A tensor of bytes has no alignment.
  return __half2float(scale) * static_cast<int8_t>(group[sizeof scale + i % Q8Group::kChannels]);
}

/// Calls `body` with a function that gives element `i` of a `StoredRow` of `plane`.
template <class Body>
__device__ __forceinline__ void with_decoder(const PlaneLayout& plane, const Body& body) {
  if (plane.q8_0) {
    return body([](const StoredRow& row, int i) { return decode_q8_0(row.codes, i); });
  }
  with_codec(plane.format, [&](auto codec) {
    body([&](const StoredRow& row, int i) {
      const int unit = plane.unit_stride != 0 ? i / plane.unit_dim : 0;
      return codec.decode(row.codes + unit * plane.unit_stride, i - unit * plane.unit_dim,
                          row.affine);
    });
  });
}

__device__ __forceinline__ float score(const AttentionCall& call, const float* query, float factor,
                                       float offset, const StoredRow& key) {
  const PlaneLayout& keys = call.layer.keys;
  float dot = 0;
  with_decoder(keys, [&](const auto& element) {
    for (int i = 0; i < keys.dim; ++i) dot = fmaf(query[i], element(key, i), dot);
  });
  // It uses `__fmul_rn` for the reason that `RegisterScores::multiply` gives.
  float scaled = __fmul_rn(dot, factor) + offset;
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
  const float factor = call.score_factor * head_scale(call.from_operator.key_scales, rows.kv_head);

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
    float mine = seen ? score(call, q, factor, offset, stored(call.layer.keys)) : kHiddenScore;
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
    with_decoder(values, [&](const auto& element) {
      for (int i = lane_id(); i < values.dim; i += kWarp) {
        float sum = 0;
        for (int key = 0; key < __popc(lanes); ++key) {
          sum = fmaf(list[key].weight, element(list[key].value, i), sum);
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
  const Round round = *call.round;
  if (!call.fits() || (call.redo != nullptr && !round.hides_keys)) return;
  const int first = static_cast<int>(blockIdx.x % plain.spread) * kWarps + warp_id();
  for (unsigned block = round.first_wide_block + blockIdx.x / plain.spread;
       block < round.stop_block; block += gridDim.x / plain.spread) {
    if (call.redo != nullptr && call.redo[block] == 0) continue;
    const BlockRows rows(call, block);
    for (int row = first; row < rows.count(); row += plain.spread * kWarps) {
      attend_row(plain, rows, row);
    }
  }
}

}  // namespace

void launch_plain_attention(const AttentionCall& call, const Rows& alibi_slopes, int64_t blocks,
                            int most_rows, cudaStream_t stream) {
  // Few blocks are flagged to be done again, so a small grid wastes the least time.
  const int spread = call.redo != nullptr ? 1 : static_cast<int>(ceil_div(most_rows, kWarps));
  const int floats = kWarps * (call.layer.keys.dim + call.layer.values.dim);
  launch(
      plain_attention_kernel,
      {blocks * spread, kWarps * kWarp, kValueListBytes + floats * static_cast<int>(sizeof(float))},
      stream, {call, alibi_slopes, spread});
}

}  // namespace pagedkv::cuda
