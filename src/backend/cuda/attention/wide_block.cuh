// What the two kernels for wide blocks share: tiles of keys and values that all warps read as
// 16-bit matrices, and the writing of results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <type_traits>

#include "backend/cuda/attention/queries.cuh"
#include "backend/cuda/attention/softmax.cuh"

namespace pagedkv::cuda {

/// Eight elements of a row of codes as float16, in their own order.
template <class AnyCodec>
__device__ __forceinline__ uint4 widen_chunk(const std::byte* codes, int chunk) {
  constexpr int kPerHalf = AnyCodec::kPerHalf;
  struct alignas(kChunk / kPerHalf) Words {
    uint32_t words[4 / kPerHalf];
  };
  const Words from = reinterpret_cast<const Words*>(codes)[chunk];
  const auto pair = [&](int index) {
    const uint32_t word = from.words[index / kPerHalf];
    const int first = 2 * (index % kPerHalf);  // Among the codes of the word.
    if constexpr (kPerHalf == 1) return word;
    return __byte_perm(AnyCodec::widen(word, first % kPerHalf),
                       AnyCodec::widen(word, first % kPerHalf + 1),
                       first < kPerHalf ? 0x5410 : 0x7632);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

/// Each warp brings its share of every tile's rows. A tile may be read after its `copy`, a wait for
/// the copies, its `widen` and a barrier. Tile t overwrites tile t - 2.
template <Operands kOperands, int kDim, bool kWarpgroups>
class TileLoader {
  static constexpr int kKeys = WideTiling(kOperands, kDim, kWarpgroups).keys;
  static constexpr int kWarpKeys = kKeys / WideTiling(kOperands, kDim, kWarpgroups).warps();
  static constexpr int kTileBytes = WideTiling(kOperands, kDim, kWarpgroups).tile_bytes();
  static constexpr int kChunks = kDim / 8;  // In a row of 16-bit elements.
  static constexpr bool kCoded = kOperands == Operands::kCodes;
  using Copier = RowCopier<kWarpKeys>;

 public:
  __device__ TileLoader(const TensorCall& tensor, const BlockRows& rows)
      : layer_(tensor.call.layer),
        layout_(tensor.variant.wide),
        rows_(rows),
        finder_(tensor.call, rows) {}

  /// It brings the tile's header too.
  __device__ __forceinline__ void copy_keys(int tile) {
    const int key = first_row() + Copier::row();
    const KeyPlace place = finder_.find(tile * kKeys + key);
    const std::byte* key_head = place.head(layer_.keys, rows_.kv_head);
    copy_plane(layer_.keys, place.codes(layer_.keys, key_head), tile, keys(tile),
               layout_.key_codes);
    const std::byte* value_head = place.head(layer_.values, rows_.kv_head);
    value_ = place.codes(layer_.values, value_head);
    if (!Copier::is_first_with_row()) return;
    fill_header<kOperands, kKeys>(layer_, {key_head, value_head}, place,
                                  tile * kKeys + key < rows_.keys, key, header(tile));
  }

  /// `tile` is the one whose keys were copied last.
  __device__ __forceinline__ void copy_values(int tile) {
    copy_plane(layer_.values, value_, tile, values(tile), layout_.value_codes);
  }

  __device__ __forceinline__ void widen_keys(int tile) const {
    widen_plane(layer_.keys, layout_.key_codes, keys(tile));
  }
  __device__ __forceinline__ void widen_values(int tile) const {
    widen_plane(layer_.values, layout_.value_codes, values(tile));
  }

  /// Offsets in shared memory.
  [[nodiscard]] __device__ int keys(int tile) const {
    return layout_.keys + (tile & 1) * kTileBytes;
  }
  [[nodiscard]] __device__ int values(int tile) const {
    return layout_.values + (tile & 1) * kTileBytes;
  }
  [[nodiscard]] __device__ int header(int tile) const {
    return layout_.headers + (tile & 1) * TileHeader::bytes(kKeys, kCoded);
  }

 private:
  __device__ static int first_row() { return warp_id() * kWarpKeys; }

  __device__ __forceinline__ void copy_plane(const PlaneLayout& plane, const std::byte* mine,
                                             int tile, int matrix, int codes) const {
    const int present = rows_.keys - tile * kKeys - first_row();
    with_codes_per_half<kOperands>(codes_per_half<kOperands>(plane), [&](auto per_half) {
      constexpr int kStored = kChunks / decltype(per_half)::value;
      using Tile = std::conditional_t<kCoded, Strided<kStored * kChunk>, Swizzled<kKeys>>;
      Copier::template copy<Tile, kStored>({mine, present, plane.code_bytes},
                                           kCoded ? codes : matrix, first_row());
    });
  }

  __device__ __forceinline__ static void widen_plane(const PlaneLayout& plane, int codes,
                                                     int matrix) {
    if constexpr (kCoded) {
      __syncwarp();  // After this, a lane sees what the others have copied.
      with_tile_codec<kOperands>(plane, [&]<class AnyCodec>(AnyCodec) {
#pragma unroll 4
        for (int round = 0; round < kWarpKeys * kChunks; round += kWarp) {
          const int i = round + lane_id();
          if (kWarpKeys * kChunks % kWarp != 0 && i >= kWarpKeys * kChunks) break;
          const int row = first_row() + i / kChunks;
          const auto* from = shared_array<std::byte>(codes + row * kDim * 2 / AnyCodec::kPerHalf);
          *shared_array<uint4>(matrix + chunk_at(kKeys, row, i % kChunks)) =
              widen_chunk<AnyCodec>(from, i % kChunks);
        }
      });
    }
  }

  const LayerLayout& layer_;
  const WideLayout& layout_;
  const BlockRows& rows_;
  KeyFinder finder_;
  const std::byte* value_ = nullptr;  // That of this lane's key.
};

/// Calls `body(rows)` for this CUDA block's share of the round's wide blocks. The `BlockRows` lie
/// in shared memory, since these kernels have no registers left for them.
template <class Body>
__device__ __forceinline__ void for_each_wide_block(const TensorCall& tensor, const Body& body) {
  static_assert(sizeof(BlockRows) <= WideLayout::kBlockRowsBytes);
  const AttentionCall& call = tensor.call;
  if (!call.fits()) return;
  auto* rows = shared_array<BlockRows>(tensor.variant.wide.block_rows);
  unsigned block = call.round->first_wide_block + blockIdx.x;
#pragma unroll 1
  while (block < call.round->first_narrow_block) {
    if (threadIdx.x == 0) new (rows) BlockRows(call, block);
    __syncthreads();
    body(*rows);
    block = rows->number + gridDim.x;
    __syncthreads();  // After this, the next block may overwrite shared memory.
  }
}

/// The whole block calls it. Each warp has `kDim` channels or a part of them, from `first_channel`.
template <int kDim, class Softmax, int kTiles>
__device__ __forceinline__ void finish_wide_block(const TensorCall& tensor, const BlockRows& rows,
                                                  Softmax (&softmaxes)[kTiles], int first_channel) {
  const AttentionCall& call = tensor.call;
  bool finite = true;
#pragma unroll
  for (Softmax& softmax : softmaxes) finite &= softmax.settle();
  if (hands_over(call, rows, finite)) return;
  if (tensor.stores_pairs) {
#pragma unroll
    for (const Softmax& softmax : softmaxes) softmax.finish(call, rows, first_channel);
    return;
  }
#pragma unroll
  for (const Softmax& softmax : softmaxes) {
    softmax.store(shared_array<float>(), kDim, first_channel,
                  [](int matrix, int column) { return 8 * matrix + column; });
  }
  __syncthreads();
  for (int row = warp_id(); row < rows.count(); row += static_cast<int>(blockDim.x / kWarp)) {
    float* sums = shared_array<float>() + row * (kDim + kResultPadding);
    finish_row(call, rows.entry(call, row), rows.head(row), sums, sums[kDim], sums[kDim + 1]);
  }
}

}  // namespace pagedkv::cuda
