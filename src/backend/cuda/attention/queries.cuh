// Brings a block's queries into shared memory, as the 16-bit matrix that the tensor cores take.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cuda/attention/tiles.cuh"

namespace pagedkv::cuda {

/// Every thread of the block makes each call.
template <Operands kOperands>
class QueryTile {
  static constexpr DType kType =
      kOperands == Operands::kBFloat16 ? DType::kBFloat16 : DType::kFloat16;

 public:
  /// Starts to copy the queries unchanged, as one group of copies, and pads them with zeros.
  __device__ __forceinline__ QueryTile(const AttentionCall& call, const BlockRows& rows,
                                       const QueryLayout& layout)
      : call_(call), rows_(rows), layout_(layout) {
    const Rows& q = call.q;
    const bool whole_chunks =
        q.stride == 2 &&
        (reinterpret_cast<intptr_t>(q.data) | q.token_stride | q.head_stride) % kChunk == 0;
#pragma unroll 1
    for (int row = thread_id() / kLineChunks; row < layout.rows; row += threads() / kLineChunks) {
      const bool has_row = row < rows.count();
      const std::byte* from = has_row ? q.at(rows.entry(call, row).token, rows.head(row)) : q.data;
#pragma unroll 1
      for (int first = thread_id() % kLineChunks * 8; first < layout.dim; first += 64) {
        const bool present = has_row && first < call.layer.keys.dim;
        uint16_t* to = element(row, first);
        if (whole_chunks) {
          ptx::copy_async<kChunk>(to, from + (present ? first * 2 : 0), present);
          continue;
        }
        for (int i = 0; i < 8; ++i) {
          to[i] = present ? *reinterpret_cast<const uint16_t*>(from + (first + i) * q.stride) : 0;
        }
      }
    }
    ptx::group_copies();
  }

  /// Leaves the queries and their scales ready. The copies that were started since the constructor
  /// stay under way.
  __device__ __forceinline__ void prepare() const {
    ptx::group_copies();
    ptx::wait_for_earlier_groups();
    auto* scales = shared_array<QueryScale>(layout_.scales);
    for (int row = thread_id(); row < layout_.rows; row += threads()) {
      scales[row] = {call_.score_factor, 0, 0};
    }
    __syncthreads();
    if (call_.q.dtype == kType && kOperands != Operands::kCodes && call_.layer.rope.pairs == 0) {
      return;
    }
#pragma unroll 1
    for (int row = warp_id(); row < rows_.count(); row += threads() / kWarp) {
      const QueryScale scale = prepare_row(row);
      if (lane_id() == 0) scales[row] = scale;
    }
    __syncthreads();
  }

  [[nodiscard]] __device__ __forceinline__ uint16_t* element(int row, int channel) const {
    return shared_array<uint16_t>(layout_.matrix + chunk_at(layout_.rows, row, channel / 8)) +
           channel % 8;
  }

 private:
  __device__ static int thread_id() { return ptx::unhoisted(static_cast<int>(threadIdx.x)); }
  __device__ static int threads() { return static_cast<int>(blockDim.x); }

  /// Rotates a query, and scales it by a power of two so that float16 holds it whatever its size.
  [[nodiscard]] __device__ __forceinline__ QueryScale prepare_row(int row) const {
    float* floats = shared_array<float>(layout_.scratch) + warp_id() * layout_.dim;
    const int dim = call_.layer.keys.dim;
    const auto at = [&](int i) { return reinterpret_cast<std::byte*>(element(row, i)); };
    for (int i = lane_id(); i < dim; i += kWarp) floats[i] = load_float(call_.q.dtype, at(i));
    __syncwarp();
    const float offset = transform_query<kOperands == Operands::kCodes>(
        call_, rows_, rows_.entry(call_, row).token, floats);
    float largest = 0;
    for (int i = lane_id(); i < dim; i += kWarp) largest = fmaxf(largest, fabsf(floats[i]));
    largest = fminf(fmaxf(max_of_lanes(largest), 0x1p-100F), 0x1p100F);
    const float unit = __uint_as_float(__float_as_uint(largest) & 0x7F800000);
    const float inverse = 1 / unit;
    // The sum is of the rounded query. Otherwise the rounding errors would be multiplied by the
    // codes alone, which can be far larger than the keys that they make with the zero point.
    float sum = 0;
    for (int i = lane_id(); i < dim; i += kWarp) {
      store_float(kType, at(i), floats[i] * inverse);
      sum += load_float(kType, at(i));
    }
    __syncwarp();
    float factor = call_.score_factor;
    if constexpr (kOperands == Operands::kCodes) {
      factor *= head_scale(call_.from_operator.key_scales, rows_.kv_head);
    }
    return {unit * factor, sum_of_lanes(sum) * unit * factor, offset};
  }

  const AttentionCall& call_;
  const BlockRows& rows_;
  const QueryLayout& layout_;
};

}  // namespace pagedkv::cuda
