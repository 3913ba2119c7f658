// Attention for blocks of few rows, as in decode, where the time goes into reading keys and values.
//
// Codes are widened in registers. ldmatrix moves halves of words, and a half may hold several
// codes, so channels reach the tensor cores in another order. The queries are put in that order at
// the start, and the sums are put back at the end.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backend/cuda/attention/queries.cuh"
#include "backend/cuda/attention/softmax.cuh"

namespace pagedkv::cuda {
namespace {

/// What one warp does: a slice of `kChannels` channels, in the tiles of one stream.
template <Operands kOperands, int kChannels>
class NarrowWarp {
  using T = OperandType<kOperands>;
  static constexpr int kKeys = NarrowLayout::kKeys;
  using Softmax = WarpSoftmax<kOperands, kKeys, kChannels>;

  /// The rows of a tile in a format with this `Codec::kPerHalf`.
  template <int kPerHalf>
  struct TileRows : Strided<NarrowLayout::row_stride(kChannels, 16 / kPerHalf)> {
    static constexpr int kChunks = kChannels / 8 / kPerHalf;

    /// The channel in a column of the 8 x 8 matrices that widening makes of a row's chunks.
    __device__ __forceinline__ static int channel(int matrix, int column) {
      return (matrix / kPerHalf * 8 + column) * kPerHalf + matrix % kPerHalf;
    }
  };

 public:
  __device__ NarrowWarp(const TensorCall& tensor, const BlockRows& rows)
      : tensor_(tensor),
        rows_(rows),
        warp_(from_lane(warp_id(), 0)),
        slice_(warp_ - stream()),
        one_side_(rows.count() <= 8),
        finder_(tensor.call, rows) {}

  [[nodiscard]] __device__ int stream() const { return layout().slices == 1 ? warp_ : 0; }

  /// Starts to copy the tile that begins at `first_key`, if there is one.
  __device__ __forceinline__ void copy(int first_key, int stage) {
    const int keys = rows_.keys - first_key;
    if (keys <= 0) return;
    const KeyPlace place = finder_.find(first_key + lane_id());
    const bool in_runs = RowCopier<kKeys>::in_runs(place, keys);
    const auto copy_plane = [&](const PlaneLayout& plane, int to) {
      const std::byte* head = place.head(plane, rows_.kv_head);
      const std::byte* codes = place.codes(plane, head);
      with_codes_per_half<kOperands>(codes_per_half<kOperands>(plane), [&](auto per_half) {
        using Tile = TileRows<decltype(per_half)::value>;
        const int before = slice_ * Tile::kChunks * kChunk;
        using Copier = RowCopier<kKeys, std::min(int{Tile::kChunks}, int{kLineChunks})>;
        Copier::template copy<Tile, Tile::kChunks>(
            {codes + before, keys, plane.code_bytes - before, in_runs, plane.slot_stride}, to, 0);
      });
      return head;
    };
    const std::byte* key_head = copy_plane(layer().keys, header(stage) + layout().stage_keys);
    const std::byte* value_head =
        layer().latent ? key_head
                       : copy_plane(layer().values, header(stage) + layout().stage_values);
    fill_header<kOperands, kKeys>(layer(), {key_head, value_head}, place, lane_id() < keys,
                                  lane_id(), header(stage));
  }

  __device__ __forceinline__ void take_queries(const QueryTile<kOperands>& tile) {
    softmax_.start(layout().queries, 0);
    with_tile_codec<kOperands>(layer().keys, [&]<class AnyCodec>(AnyCodec) {
#pragma unroll
      for (int i = 0; i < kChannels / 4; ++i) {
        const auto element = [&](int column) -> uint32_t {
          return *tile.element(
              lane_id() / 4 + i % 2 * 8,
              slice_ * kChannels + TileRows<AnyCodec::kPerHalf>::channel(i / 2, column));
        };
        queries_[i / 4][i % 4] = element(first_column()) | element(first_column() + 1) << 16;
      }
    });
  }

  __device__ __forceinline__ void add(int first_key, int stage) {
    typename Softmax::Scores scores = {};
    with_tile_codec<kOperands>(layer().keys, [&](auto codec) {
      multiply_keys(codec, header(stage) + layout().stage_keys, scores);
    });
    if (layout().slices > 1) sum_slices(scores);
    if (one_side_) {
      softmax_.template weigh<1>(tensor_, rows_, first_key, header(stage), scores);
    } else {
      softmax_.template weigh<2>(tensor_, rows_, first_key, header(stage), scores);
    }
    typename Softmax::Weights weights;
    softmax_.rescale(scores, weights);
    with_tile_codec<kOperands>(layer().values, [&](auto codec) {
      multiply_values(codec, header(stage) + layout().stage_values, weights);
    });
  }

  __device__ __forceinline__ bool settle() { return softmax_.settle(); }

  __device__ __forceinline__ void store(float* results) const {
    with_tile_codec<kOperands>(layer().values, [&]<class AnyCodec>(AnyCodec) {
      softmax_.store(results, layout().queries.dim, slice_ * kChannels, [](int matrix, int column) {
        return TileRows<AnyCodec::kPerHalf>::channel(matrix, column);
      });
    });
  }

 private:
  [[nodiscard]] __device__ const NarrowLayout& layout() const { return tensor_.variant.narrow; }
  [[nodiscard]] __device__ const LayerLayout& layer() const { return tensor_.call.layer; }
  [[nodiscard]] __device__ int header(int stage) const {
    return (stage * layout().warps() + warp_) * layout().stage_bytes;
  }

  template <class AnyCodec>
  __device__ __forceinline__ void multiply_keys(AnyCodec codec, int keys,
                                                typename Softmax::Scores& scores) const {
    using Tile = TileRows<AnyCodec::kPerHalf>;
    constexpr int kPerHalf = AnyCodec::kPerHalf;
    keys += Tile::at(lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2);
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; chunk += 2) {
#pragma unroll
      for (int first = 0; first < kKeys; first += 16) {
        uint32_t words[4];  // Two chunks of eight keys, then of the next eight.
        ptx::load_matrices(words, Tile::moved(keys, first, chunk));
#pragma unroll
        for (int i = 0; i < 2 * kPerHalf; ++i) {
          const auto matrix = [&](int index) {
            return codec.widen(words[i % 2 * 2 + index / kPerHalf], index % kPerHalf);
          };
          ptx::multiply_add<T>(scores[first / 8 + i % 2], queries_[(chunk * kPerHalf + i) / 2],
                               matrix(i / 2 * 2), matrix(i / 2 * 2 + 1));
        }
      }
    }
  }

  /// Each warp has multiplied its own channels. One warp adds up each matrix of scores for all.
  __device__ __forceinline__ void sum_slices(typename Softmax::Scores& scores) const {
    const auto partial = [&](int slice, int matrix) -> float4& {
      return shared_array<float4>(
          layout().partial_scores)[(slice * kKeys / 8 + matrix) * kWarp + lane_id()];
    };
    __syncthreads();  // After this, no warp still reads those of the previous tile.
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      partial(slice_, i) = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
    }
    __syncthreads();
#pragma unroll 1
    for (int i = slice_; i < kKeys / 8; i += layout().slices) {
      float4 sum = partial(0, i);
#pragma unroll 1
      for (int slice = 1; slice < layout().slices; ++slice) {
        const float4 four = partial(slice, i);
        sum = {sum.x + four.x, sum.y + four.y, sum.z + four.z, sum.w + four.w};
      }
      partial(0, i) = sum;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const float4 four = partial(0, i);
      scores[i][0] = four.x;
      scores[i][1] = four.y;
      scores[i][2] = four.z;
      scores[i][3] = four.w;
    }
  }

  template <class AnyCodec>
  __device__ __forceinline__ void multiply_values(AnyCodec codec, int values,
                                                  const typename Softmax::Weights& weights) {
    using Tile = TileRows<AnyCodec::kPerHalf>;
    constexpr int kPerHalf = AnyCodec::kPerHalf;
    values += Tile::at(lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int first = 0; first < kKeys; first += 16) {
#pragma unroll
      for (int chunk = 0; chunk < Tile::kChunks; chunk += 2) {
        uint32_t words[4];  // One chunk of 16 keys, then the next.
        ptx::load_transposed(words, Tile::moved(values, first, chunk));
#pragma unroll
        for (int i = 0; i < 2 * kPerHalf; ++i) {
          const uint32_t* halves = words + i / kPerHalf * 2;
          ptx::multiply_add<T>(softmax_.sums[chunk * kPerHalf + i], weights[first / 16],
                               codec.widen(halves[0], i % kPerHalf),
                               codec.widen(halves[1], i % kPerHalf));
        }
      }
    }
  }

  const TensorCall& tensor_;
  const BlockRows& rows_;
  // After a shuffle, the compiler knows that all lanes take the same branches.
  int warp_;
  int slice_;
  bool one_side_;
  KeyFinder finder_;
  uint32_t queries_[kChannels / 16][4];
  Softmax softmax_;
};

/// Merges a row's results of all streams into those of the first, and writes it.
__device__ __forceinline__ void finish_streams(const AttentionCall& call, const BlockRows& rows,
                                               const NarrowLayout& layout, int row) {
  const int dim = layout.queries.dim;
  const auto result = [&](int stream) {
    return shared_array<float>() + (stream * kNarrowRows + row) * (dim + kResultPadding);
  };
  float maximum = kNoMaximum;
  for (int stream = 0; stream < layout.streams; ++stream) {
    maximum = fmaxf(maximum, result(stream)[dim]);
  }
  float* sums = result(0);
  float total = 0;
#pragma unroll 1
  for (int stream = 0; stream < layout.streams; ++stream) {
    const float weight = ptx::exp2(result(stream)[dim] - maximum);
    total = fmaf(weight, result(stream)[dim + 1], total);
    for (int i = lane_id(); i < dim; i += kWarp) {
      sums[i] = fmaf(weight, result(stream)[i], stream == 0 ? 0 : sums[i]);
    }
  }
  __syncwarp();
  finish_row(call, rows.entry(call, row), rows.head(row), sums, maximum, total);
}

template <Operands kOperands, int kChannels>
__device__ __forceinline__ void attend_narrow_block(const TensorCall& tensor,
                                                    const BlockRows& rows) {
  const AttentionCall& call = tensor.call;
  const NarrowLayout& layout = tensor.variant.narrow;
  const QueryTile<kOperands> queries(call, rows, layout.queries);
  NarrowWarp<kOperands, kChannels> warp(tensor, rows);
  int first_key = warp.stream() * NarrowLayout::kKeys;
  warp.copy(first_key, 0);
  queries.prepare();
  warp.take_queries(queries);
  __syncthreads();  // After this, the second stage is free.

  for (int stage = 0; first_key < rows.keys; stage ^= 1) {
    const int next_key = first_key + layout.streams * NarrowLayout::kKeys;
    warp.copy(next_key, stage ^ 1);
    ptx::group_copies();
    ptx::wait_for_earlier_groups();
    __syncwarp();
    warp.add(first_key, stage);
    __syncwarp();
    first_key = next_key;
  }

  if (hands_over(call, rows, warp.settle())) return;
  warp.store(shared_array<float>() +
             warp.stream() * kNarrowRows * (layout.queries.dim + kResultPadding));
  __syncthreads();
  for (int row = warp_id(); row < rows.count(); row += layout.warps()) {
    finish_streams(call, rows, layout, row);
  }
}

template <Operands kOperands, int kChannels>
__global__ void __launch_bounds__(NarrowLayout::resident_warps(kChannels) * kWarp, 1)
    narrow_attention_kernel(const __grid_constant__ TensorCall tensor) {
  const AttentionCall& call = tensor.call;
  if (!call.fits()) return;
#pragma unroll 1
  for (unsigned block = call.round->first_narrow_block + blockIdx.x; block < call.round->stop_block;
       block += gridDim.x) {
    attend_narrow_block<kOperands, kChannels>(tensor, BlockRows(call, block));
    __syncthreads();  // After this, the next block may overwrite shared memory.
  }
}

}  // namespace

template <Operands kOperands>
void launch_narrow_attention(const TensorCall& tensor, int64_t blocks, cudaStream_t stream) {
  const NarrowLayout& layout = tensor.variant.narrow;
  launch(layout.channels == 64 ? narrow_attention_kernel<kOperands, 64>
                               : narrow_attention_kernel<kOperands, 128>,
         {blocks, layout.warps() * kWarp, layout.bytes}, stream, tensor);
}

}  // namespace pagedkv::cuda
