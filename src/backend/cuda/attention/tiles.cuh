// How a warp copies rows of keys, values and queries to shared memory, and how they lie there.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backend/cuda/attention/keys.cuh"

namespace pagedkv::cuda {

/// The chunks in a cache line.
inline constexpr int kLineChunks = 8;

/// The offset of a chunk in a matrix of 16-bit elements with `rows` rows. It lies in panels of 64
/// columns, one after another. Swapping the chunks of each row differently puts a column of them in
/// eight different banks. This is wgmma's 128-byte swizzle.
__device__ __forceinline__ int chunk_at(int rows, unsigned row, unsigned chunk) {
  return static_cast<int>(
      ((chunk / kLineChunks * rows + row) * kLineChunks + (chunk ^ row) % kLineChunks) * kChunk);
}

/// Such a matrix of `kRows` rows.
template <int kRows>
struct Swizzled {
  __device__ __forceinline__ static int at(int row, int chunk) {
    return chunk_at(kRows, row, chunk);
  }

  /// Given the `offset` of (row, chunk) in a matrix that starts at a multiple of 128, returns the
  /// address of (row + rows, chunk + chunks). With constants it needs fewer registers than `at`.
  /// Neither sum may carry in its lowest three bits, so that it is also an exclusive or.
  __device__ __forceinline__ static std::byte* moved(int offset, int rows, int chunks) {
    return shared_array<std::byte>((offset ^ ((rows ^ chunks) % kLineChunks * kChunk)) +
                                   (chunks / kLineChunks * kRows + rows) * kLineChunks * kChunk);
  }
};

/// The same for rows that are each in one piece, `kStride` bytes apart.
template <int kStride>
struct Strided {
  __device__ __forceinline__ static int at(int row, int chunk) {
    return row * kStride + chunk * kChunk;
  }
  __device__ __forceinline__ static std::byte* moved(int offset, int rows, int chunks) {
    return shared_array<std::byte>(offset + at(rows, chunks));
  }
};

/// Whether a tile in this codec's format can be widened to float16.
template <class AnyCodec>
inline constexpr bool kWidens = fits_float16(AnyCodec::kOperands);

/// Calls `body` with the codec that turns `plane` into operands. Those of 16 bits need no change.
/// Unlike `with_codec` it runs in every tile, so it tests only the formats that can occur. It
/// starts with the last, whose narrow codes leave the least time for a tile.
template <Operands kOperands, int kNumber = kFormatCount, class Body>
__device__ __forceinline__ void with_tile_codec(const PlaneLayout& plane, const Body& body) {
  if constexpr (kOperands == Operands::kCodes && kNumber > 0) {
    constexpr auto kFormat = static_cast<Format>(kNumber);
    if constexpr (Codec<kFormat>::kOperands == Operands::kCodes) {
      if (plane.format == kFormat) return body(Codec<kFormat>());
    }
    with_tile_codec<kOperands, kNumber - 1>(plane, body);
  } else {
    body(Codec<Format::kFloat16>());
  }
}

/// The `Codec::kPerHalf` of that codec.
template <Operands kOperands>
__device__ __forceinline__ int codes_per_half(const PlaneLayout& plane) {
  int count = 1;
  with_tile_codec<kOperands>(plane, [&]<class AnyCodec>(AnyCodec) { count = AnyCodec::kPerHalf; });
  return count;
}

/// Calls `body` with such a `count` as a constant. Formats that agree in it are copied alike.
template <Operands kOperands, int kCount = kOperands == Operands::kCodes ? 4 : 1, class Body>
__device__ __forceinline__ void with_codes_per_half(int count, const Body& body) {
  if constexpr (kCount > 1) {
    if (count != kCount) return with_codes_per_half<kOperands, kCount / 2>(count, body);
  }
  body(std::integral_constant<int, kCount>());
}

/// The rows that a warp is to copy.
struct RowSource {
  const std::byte* mine;  // The start of this lane's `RowCopier::row`.
  int count;
  int bytes;             // In each row.
  bool in_runs = false;  // See `RowCopier::in_runs`.
  int64_t stride = 0;    // Between the rows of a run.
};

/// How a warp copies `kRows` rows. Each group of `kLanes` lanes takes consecutive rows, one after
/// another, so that it reads consecutive chunks at once.
template <int kRows, int kLanes = kLineChunks>
struct RowCopier {
  static constexpr int kGroupRows = std::max(kRows * kLanes / kWarp, 1);

  /// The row whose address this lane brings. With fewer rows than lanes, several bring the same.
  __device__ static int row() { return (first_row() + lane_id() % kGroupRows) % kRows; }
  __device__ static bool is_first_with_row() {
    return lane_id() % kLanes < kGroupRows && first_row() < kRows;
  }

  /// Whether each group has all of its rows, in consecutive slots of one page. That is usual, since
  /// most pages hold a multiple of eight keys. `place` is that of `row()`.
  __device__ __forceinline__ static bool in_runs(const KeyPlace& place, int rows) {
    return __all_sync(kAllLanes, rows >= kRows && place.key.index >= lane_id() % kGroupRows) != 0;
  }

  /// Starts to copy `kChunks` chunks of each row to the `Tile` at `tile`, from its row `tile_row`
  /// on. Only `rows.count` rows of `rows.bytes` are read and the rest becomes zeros, so no unused
  /// slot is ever read.
  template <class Tile, int kChunks>
  __device__ __forceinline__ static void copy(const RowSource& rows, int tile, int tile_row) {
    const int chunk = ptx::unhoisted(lane_id()) & (kLanes - 1);
    const int to = tile + Tile::at(tile_row + first_row(), chunk);
    const auto find_row = [&](int i) { return from_lane<kLanes>(rows.mine, i) + chunk * kChunk; };
    const auto copy_row = [&](int i, const std::byte* from, bool present) {
#pragma unroll
      for (int step = 0; step < kChunks; step += kLanes) {
        if (kRows * kLanes < kWarp && first_row() >= kRows) continue;
        if (step + kLanes > kChunks && step + chunk >= kChunks) continue;
        ptx::copy_async<kChunk>(Tile::moved(to, i, step), from + step * kChunk,
                                present && step * kChunk < rows.bytes - chunk * kChunk);
      }
    };
    if (rows.in_runs) {
      const std::byte* first = find_row(0);
#pragma unroll
      for (int i = 0; i < kGroupRows; ++i) copy_row(i, first + i * rows.stride, true);
    } else {
#pragma unroll
      for (int i = 0; i < kGroupRows; ++i) copy_row(i, find_row(i), i < rows.count - first_row());
    }
  }

 private:
  __device__ static int first_row() { return lane_id() / kLanes * kGroupRows; }
};

/// Starts to fill the entries for one key in the `TileHeader` at `header`. `heads` are its
/// `KeyPlace::head` among the keys and among the values.
template <Operands kOperands, int kKeys>
__device__ __forceinline__ void fill_header(const LayerLayout& layer,
                                            const std::byte* const (&heads)[2],
                                            const KeyPlace& place, bool present, int key,
                                            int header) {
  if (key % kWarp == 0) shared_array<SpanKey>(header)[key / kWarp] = place.key;
  if constexpr (kOperands == Operands::kCodes) {
    const auto copy = [&](const PlaneLayout& plane, const std::byte* head, Affine* to) {
      if (plane.affine_bytes > 0) {
        const auto* from = reinterpret_cast<const Affine*>(head + plane.affines);
        ptx::copy_async<sizeof(Affine)>(to, from + place.slot, present);
      } else {
        *to = {plane.scale, 0};
      }
    };
    Affine* affines = shared_array<Affine>(header + TileHeader::kAffines);
    copy(layer.keys, heads[0], affines + key);
    copy(layer.values, heads[1], affines + kKeys + key);
  }
}

}  // namespace pagedkv::cuda
