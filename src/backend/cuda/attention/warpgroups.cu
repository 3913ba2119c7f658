// Attention for blocks of many rows on Hopper, whose tensor cores reach their full speed only with
// wgmma. That instruction runs in the background, so the softmax of one tile overlaps the product
// with the values of the tile before.
#include <cstddef>
#include <cstdint>

#include "backend/cuda/attention/wide_block.cuh"

namespace pagedkv::cuda {
namespace {

constexpr int kWarpgroupThreads = 2 * 4 * kWarp;  // In a block.
constexpr int kProductColumns = 64;

/// Queries are loaded again for each tile, which leaves their registers to the softmax.
template <int kSteps>
__device__ __forceinline__ void load_queries(int matrix, uint32_t (&queries)[kSteps][4]) {
  constexpr int kRows = kWarpgroupThreads / kWarp * 16;
  matrix += chunk_at(kRows, 16 * warp_id() + lane_id() % 16, lane_id() / 16);
#pragma unroll
  for (int i = 0; i < kSteps; ++i)
    ptx::load_matrices(queries[i], Swizzled<kRows>::moved(matrix, 0, 2 * i));
}

/// What one warp does: 16 rows of its warpgroup's 64.
template <Operands kOperands, int kDim>
struct WarpgroupWarp {
  using T = OperandType<kOperands>;
  static constexpr int kKeys = WideTiling(kOperands, kDim, true).keys;
  using Softmax = WarpSoftmax<kOperands, kKeys, kDim>;

  __device__ __forceinline__ void start_keys(int keys) {
    ptx::pin(scores);
    ptx::fence_registers();
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
#pragma unroll
      for (int key = 0; key < kKeys; key += kProductColumns) {
        ptx::start_product<T, false>(scores + key / 8, queries[i], shared_array<std::byte>(keys),
                                     chunk_at(kKeys, key, 2 * i), i > 0);
      }
    }
    ptx::group_products();
  }

  __device__ __forceinline__ void start_values(int values) {
    ptx::pin(softmax[0].sums);
    ptx::pin(weights);
    ptx::fence_registers();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
#pragma unroll
      for (int channel = 0; channel < kDim; channel += kProductColumns) {
        ptx::start_product<T, true>(softmax[0].sums + channel / 8, weights[i],
                                    shared_array<std::byte>(values),
                                    chunk_at(kKeys, 16 * i, channel / 8), true);
      }
    }
    ptx::group_products();
  }

  /// `kPending` groups of products were started after that of the keys.
  template <int kPending>
  __device__ __forceinline__ void weigh(const TensorCall& tensor, const BlockRows& rows, int tile,
                                        int header) {
    ptx::wait_for_products<kPending>();
    ptx::pin(scores);
    softmax[0].weigh(tensor, rows, tile * kKeys, header, scores);
    ptx::pin(scores);
  }

  __device__ __forceinline__ void wait_for_values() {
    ptx::wait_for_products<0>();
    ptx::pin(softmax[0].sums);
  }

  __device__ __forceinline__ void rescale() { softmax[0].rescale(scores, weights); }

  uint32_t queries[kDim / 16][4];
  typename Softmax::Scores scores = {};
  typename Softmax::Weights weights;
  Softmax softmax[1];
};

template <Operands kOperands, int kDim>
__device__ __forceinline__ void attend_warpgroup_block(const TensorCall& tensor,
                                                       const BlockRows& rows) {
  using Warp = WarpgroupWarp<kOperands, kDim>;
  const int tiles = (rows.keys + Warp::kKeys - 1) / Warp::kKeys;
  const QueryLayout& query_layout = tensor.variant.wide.queries;
  const QueryTile<kOperands> queries(tensor.call, rows, query_layout);
  TileLoader<kOperands, kDim, true> loader(tensor, rows);
  loader.copy_keys(0);
  queries.prepare();
  Warp warp;
  warp.softmax[0].start(query_layout, 16 * warp_id());

  // Keys travel one tile ahead of values.
  const auto copy = [&](int tile) {
    loader.copy_values(tile);
    if (tile + 1 < tiles) loader.copy_keys(tile + 1);
  };
  const auto share = [&] {
    load_queries(query_layout.matrix, warp.queries);
    ptx::fence_shared_memory();
    __syncthreads();
  };

  ptx::wait_for_copies();
  loader.widen_keys(0);
  share();
  warp.start_keys(loader.keys(0));
  copy(0);
  warp.template weigh<0>(tensor, rows, 0, loader.header(0));
  // A round ends with the softmax. If the wait for the values followed it in the same round, the
  // assembler would move that wait ahead of it, and the two would no longer overlap.
  for (int tile = 1;; ++tile) {
    ptx::wait_for_copies();
    loader.widen_values(tile - 1);
    if (tile < tiles) loader.widen_keys(tile);
    warp.wait_for_values();
    warp.rescale();
    share();
    if (tile == tiles) break;
    warp.start_keys(loader.keys(tile));
    warp.start_values(loader.values(tile - 1));
    copy(tile);
    warp.template weigh<1>(tensor, rows, tile, loader.header(tile));
  }
  warp.start_values(loader.values(tiles - 1));
  warp.wait_for_values();
  finish_wide_block<kDim>(tensor, rows, warp.softmax, 0);
}

template <Operands kOperands, int kDim>
__global__ void __launch_bounds__(kWarpgroupThreads, 1)
    warpgroup_attention_kernel(const __grid_constant__ TensorCall tensor) {
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
  __trap();  // The flags of a parent project may add other chips, on which this is never launched.
#else
  for_each_wide_block(tensor, [&](const BlockRows& rows) {
    attend_warpgroup_block<kOperands, kDim>(tensor, rows);
  });
#endif
}

}  // namespace

template <Operands kOperands>
void launch_warpgroup_attention(const TensorCall& tensor, int64_t blocks, cudaStream_t stream) {
  launch(tensor.variant.padded_dim == 64 ? warpgroup_attention_kernel<kOperands, 64>
                                         : warpgroup_attention_kernel<kOperands, 128>,
         {blocks, kWarpgroupThreads, tensor.variant.wide.bytes}, stream, tensor);
}

template void launch_warpgroup_attention<Operands::kFloat16>(const TensorCall&, int64_t,
                                                             cudaStream_t);
template void launch_warpgroup_attention<Operands::kBFloat16>(const TensorCall&, int64_t,
                                                              cudaStream_t);
template void launch_warpgroup_attention<Operands::kCodes>(const TensorCall&, int64_t,
                                                           cudaStream_t);

}  // namespace pagedkv::cuda
