// Attention for blocks of many rows, as in prefill, with the mma instruction that every GPU has.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cuda/attention/wide_block.cuh"

namespace pagedkv::cuda {
namespace {

/// What one warp does: one or two tiles of 16 rows, in all channels of the values or half of them.
template <Operands kOperands, int kDim>
struct WideWarp {
  using T = OperandType<kOperands>;
  static constexpr int kKeys = WideTiling(kOperands, kDim, false).keys;
  static constexpr int kRows = WideTiling(kOperands, kDim, false).rows();
  static constexpr int kTiles = WideTiling(kOperands, kDim, false).row_tiles;
  static constexpr int kRowWarps = WideTiling(kOperands, kDim, false).row_warps;
  static constexpr int kValueWarps = WideTiling(kOperands, kDim, false).value_warps;
  static constexpr int kValueDim = WideTiling(kOperands, kDim, false).value_dim;
  static constexpr int kChannels = kValueDim / kValueWarps;
  static constexpr int kThreads = kRowWarps * kValueWarps * kWarp;
  using Softmax = WarpSoftmax<kOperands, kKeys, kChannels>;

  __device__ static int first_row() { return warp_id() % kRowWarps * kTiles * 16; }
  __device__ static int first_channel() { return warp_id() / kRowWarps * kChannels; }

  __device__ __forceinline__ static void multiply_keys(int queries, int keys,
                                                       typename Softmax::Scores (&scores)[kTiles]) {
    const int lane = lane_id();
    queries += chunk_at(kRows, first_row() + lane % 16, lane / 16);
    keys += chunk_at(kKeys, lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int chunk = 0; chunk < kDim / 8; chunk += 2) {
      uint32_t a[kTiles][4];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        ptx::load_matrices(a[tile], Swizzled<kRows>::moved(queries, 16 * tile, chunk));
      }
#pragma unroll
      for (int i = 0; i < kKeys / 8; i += 2) {
        uint32_t b[4];
        ptx::load_matrices(b, Swizzled<kKeys>::moved(keys, 8 * i, chunk));
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::multiply_add<T>(scores[tile][i], a[tile], b[0], b[1]);
          ptx::multiply_add<T>(scores[tile][i + 1], a[tile], b[2], b[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void multiply_values(
      int values, const typename Softmax::Weights (&weights)[kTiles]) {
    values += chunk_at(kKeys, lane_id() % 16, first_channel() / 8 + lane_id() / 16);
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
#pragma unroll
      for (int chunk = 0; chunk < kChannels / 8; chunk += 2) {
        uint32_t b[4];
        ptx::load_transposed(b, Swizzled<kKeys>::moved(values, 16 * i, chunk));
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::multiply_add<T>(softmaxes[tile].sums[chunk], weights[tile][i], b[0], b[1]);
          ptx::multiply_add<T>(softmaxes[tile].sums[chunk + 1], weights[tile][i], b[2], b[3]);
        }
      }
    }
  }

  Softmax softmaxes[kTiles];
};

template <Operands kOperands, int kDim>
__device__ __forceinline__ void attend_wide_block(const TensorCall& tensor, const BlockRows& rows) {
  using Warp = WideWarp<kOperands, kDim>;
  const QueryLayout& query_layout = tensor.variant.wide.queries;
  const bool has_values = !tensor.call.layer.latent;
  const QueryTile<kOperands> queries(tensor.call, rows, query_layout);
  TileLoader<kOperands, kDim, false> loader(tensor, rows);
  const auto copy = [&](int tile) {
    loader.copy_keys(tile);
    if (has_values) loader.copy_values(tile);
  };
  copy(0);
  queries.prepare();
  const bool has_rows = Warp::first_row() < rows.count();
  Warp warp;
#pragma unroll
  for (int i = 0; i < Warp::kTiles; ++i) {
    warp.softmaxes[i].start(query_layout, Warp::first_row() + 16 * i);
  }

  for (int tile = 0; tile * Warp::kKeys < rows.keys; ++tile) {
    ptx::wait_for_copies();
    loader.widen_keys(tile);
    if (has_values) loader.widen_values(tile);
    __syncthreads();  // After this, no warp still reads the previous tile.
    if ((tile + 1) * Warp::kKeys < rows.keys) copy(tile + 1);
    if (!has_rows) continue;
    typename Warp::Softmax::Scores scores[Warp::kTiles] = {};
    typename Warp::Softmax::Weights weights[Warp::kTiles];
    Warp::multiply_keys(query_layout.matrix, loader.keys(tile), scores);
#pragma unroll
    for (int i = 0; i < Warp::kTiles; ++i) {
      warp.softmaxes[i].weigh(tensor, rows, tile * Warp::kKeys, loader.header(tile), scores[i]);
      warp.softmaxes[i].rescale(scores[i], weights[i]);
    }
    warp.multiply_values(loader.values(tile), weights);
  }
  finish_wide_block<Warp::kValueDim>(tensor, rows, warp.softmaxes, Warp::first_channel());
}

template <Operands kOperands, int kDim>
__global__ void __launch_bounds__((WideWarp<kOperands, kDim>::kThreads), 1)
    wide_attention_kernel(const __grid_constant__ TensorCall tensor) {
  for_each_wide_block(
      tensor, [&](const BlockRows& rows) { attend_wide_block<kOperands, kDim>(tensor, rows); });
}

template <Operands kOperands, int kDim>
void launch_wide_blocks(const TensorCall& tensor, int64_t blocks, cudaStream_t stream) {
  launch(wide_attention_kernel<kOperands, kDim>,
         {blocks, WideWarp<kOperands, kDim>::kThreads, tensor.variant.wide.bytes}, stream, tensor);
}

}  // namespace

template <Operands kOperands>
void launch_wide_attention(const TensorCall& tensor, int64_t blocks, cudaStream_t stream) {
  switch (tensor.variant.padded_dim) {
    case 64:
      return launch_wide_blocks<kOperands, 64>(tensor, blocks, stream);
    case 128:
      return launch_wide_blocks<kOperands, 128>(tensor, blocks, stream);
    case 256:
      return launch_wide_blocks<kOperands, 256>(tensor, blocks, stream);
    default:
      return launch_wide_blocks<kOperands, kLatentKey>(tensor, blocks, stream);
  }
}

}  // namespace pagedkv::cuda
