// Whether tiles read a block of keys from its pages or from a float copy, and how large a block
// is. Compiled once for each target.
#if defined(PAGEDKV_STAGING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_STAGING_INL_H
#undef PAGEDKV_STAGING_INL_H
#else
#define PAGEDKV_STAGING_INL_H
#endif

#include <algorithm>
#include <array>

#include "backend/cpu/attention/integers-inl.h"
#include "backend/cpu/attention/key_blocks.h"
#include "backend/cpu/attention/lookahead.h"
#include "backend/cpu/attention/row_tiles.h"
#include "backend/cpu/attention/scattered-inl.h"
#include "backend/cpu/attention/schedule.h"
#include "backend/cpu/attention/tiles.h"
#include "backend/cpu/formats/q8_0-inl.h"
#include "backend/cpu/kernel_set.h"
#include "backend/kv_view.h"
#include "base/check.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

// Up to here tiles read the pages directly. More rows pay for converting each block to float once.
inline constexpr int64_t kMaxDirectRows = 32;
// FP8 and q8_0 take more work to convert, so a second tile of rows already pays for it.
inline constexpr int64_t kMaxDirectByteRows = 2 * kTileRows;
// With more rows than this, a copy needs too few prefetches to spread them over the inner loop.
inline constexpr int64_t kMaxStagedRows = 2 * kTileRows;
// Rows that take a block together, so that their scores and a panel of it stay in L1.
inline constexpr int64_t kChunkRows = 3 * kPanel;
// A block is prefetched while the one before it is multiplied, so two should fit in L1.
inline constexpr int64_t kDirectBytes = 16 * 1024;
// A converted block should leave most of L2 to the rows' queries and sums.
inline constexpr int64_t kStagedBytes = 128 * 1024;
// Blocks are a multiple of the first, the widest panel. Past the second, nothing more is gained.
inline constexpr int64_t kMinColumns = 32;
inline constexpr int64_t kMaxColumns = KeyBlock::kMaxColumns;

inline int64_t direct_rows(const PlaneView& plane) {
  return is_float8(plane.format) || plane.q8_0 ? kMaxDirectByteRows : kMaxDirectRows;
}

/// The most rows of one KV head for which the row tiles read `kv` in place. It is 0 if they cannot.
inline int64_t streamed_rows(const KvView& kv) {
  const auto rows_for = [](const PlaneView& plane) -> int64_t {
    const bool plain = !is_integer(plane.format) && !plane.interleaved() && !plane.scattered();
    return plain && plane.dim >= kLanes ? direct_rows(plane) : 0;
  };
  return std::min(rows_for(kv.keys), rows_for(kv.values));
}

struct Staging {
  /// `rows` are those of each of the `heads`.
  Staging(const KvView& kv, int64_t heads, int64_t rows)
      : streamed(rows <= streamed_rows(kv)),
        dots(streamed || (rows < kPanel && !kv.keys.interleaved())),
        keys(!streamed && (!kv.keys.interleaved() || pays(kv.keys, rows))),
        values(!streamed && (kv.latent || !fits_tiles(kv.values) || pays(kv.values, rows))),
        key_stride(kv.keys.interleaved() ? kv.keys.dim : spread(kv.keys.dim)),
        value_stride(kv.latent ? key_stride : spread(kv.values.dim)) {
    const bool latent = kv.latent;
    const int64_t key_bytes = keys ? 4 * kv.keys.dim : kv.keys.row_code_bytes();
    const int64_t value_bytes = values ? 4 * kv.values.dim : kv.values.row_code_bytes();
    // Blocks that are rounded to int16, or meet several tiles, have more to set up for each one.
    const bool heavy = is_integer(kv.values.format) || rows > kTileRows;
    const int64_t direct_bytes = heavy ? 2 * kDirectBytes : kDirectBytes;
    const int64_t fitting = ((keys || values) && !dots ? kStagedBytes : direct_bytes) /
                            (heads * (key_bytes + (latent ? 0 : value_bytes)));
    columns = std::clamp(round_up(fitting, kMinColumns), kMinColumns, kMaxColumns);
    const int64_t stored = stored_bytes(kv.keys) + (latent ? 0 : stored_bytes(kv.values));
    pace = ceil_div(Lookahead::kFullPace * stored,
                    (key_bytes + value_bytes) * ceil_div(rows, kTileRows));
  }

  bool streamed;  // The row tiles read keys and values in place.
  bool dots;      // The row tiles give the scores, in place or from a copy.
  bool keys;      // Whether the keys, and the values, are converted to float.
  bool values;
  int64_t key_stride;  // Floats for each key, and for each value, in the copy.
  int64_t value_stride;
  int64_t columns = 0;
  int64_t pace = 0;  // For the `Lookahead`.

 private:
  static int64_t stored_bytes(const PlaneView& plane) {
    return plane.row_code_bytes() + affine_bytes(plane.format);
  }

  /// Integer dot products outrun float ones however many rows there are.
  static bool pays(const PlaneView& plane, int64_t rows) {
    return !is_integer(plane.format) && rows > direct_rows(plane);
  }

  /// Tiles must not load past the end of a row.
  static bool fits_tiles(const PlaneView& values) {
    if (is_integer(values.format)) return values.interleaved();
    if (values.scattered() || values.q8_0) return false;
    return values.dim % (is_float8(values.format) ? kPanel : kLanes) == 0;
  }

  /// An odd number of cache lines, so that a panel's rows spread over all sets of L1.
  static int64_t spread(int64_t dim) { return (ceil_div(dim, 16) | 1) * 16; }
};

/// What the parts of one task share.
struct TaskState {
  TaskState(const KernelSet& kernels, const KvView& view, HeadRange heads, int64_t rows_per_head)
      : tiles(kernels.tiles),
        row_tiles(kernels.row_tiles),
        kv(view),
        rows(heads.count * rows_per_head),
        staging(view, heads.count, rows_per_head) {
    kv.kv_heads = heads.count;
    kv.keys.data = view.keys.head(0, heads.first);
    kv.values.data = view.values.head(0, heads.first);
  }

  /// The kernel for a float copy.
  [[nodiscard]] Multiply staged() const {
    return rows > kMaxStagedRows ? tiles.reused : tiles.staged;
  }

  const TileKernels& tiles;
  const RowTileKernels& row_tiles;
  KvView kv;  // Of the task's heads alone. Only a task that is streamed has several.
  const int64_t rows;
  const Staging staging;
  Lookahead lookahead;
};

/// Room for the rows of a block, as the row tiles take them.
using RowPointers = std::array<const std::byte*, kMaxColumns>;

inline void list_rows(const PlaneView& plane, const KeyBlock& block, RowPointers& rows) {
  const int64_t stride = plane.slot_stride;
  for (const Piece& piece : block.pieces()) {
    const std::byte* first = piece.in(plane) + piece.slot * stride;
    const int64_t count = piece.count;
    const std::byte** to = &rows[piece.column];
    for (int64_t i = 0; i < count; ++i) to[i] = first + i * stride;
  }
}

/// What one unit of a plane is worth as attention loads it, which is without its scale.
inline float unit_of(const Plane& plane) {
  return plane.scale *
         with_format(plane.format, [](auto format) { return Codec<format()>::kUnit; });
}

/// Converts the rows of a plane that is not interleaved, each to its column's place in `to`.
inline void stage_rows(const PlaneView& plane, const Piece& piece, float* to, int64_t stride) {
  const std::byte* head = piece.in(plane);
  const std::byte* codes = head + plane.codes_at(piece.slot);
  to += piece.column * stride;
  if (plane.q8_0) {
    for (int64_t i = 0; i < piece.count; ++i) {
      stage_q8_0(codes + i * plane.slot_stride, plane.dim, to + i * stride);
    }
    return;
  }
  with_format(plane.format, [&](auto format) HWY_ATTR {
    const int64_t dim = plane.dim;
    if constexpr (!is_integer(format())) {
      using Element = typename Codec<format()>::Staged;
      if (plane.scattered()) return stage_scattered<Element>(plane, codes, piece.count, to, stride);
    }
    for (int64_t i = 0; i < piece.count; ++i) {
      const std::byte* affine =
          is_integer(format()) ? head + plane.affine_at(piece.slot + i) : head;
      Codec<format()>::stage(codes + i * plane.slot_stride, affine, dim, to + i * stride);
    }
  });
}

HWY_INLINE void look_ahead(const PlaneView& plane, const Piece& piece, Lookahead& lookahead) {
  const std::byte* head = piece.in(plane);
  const int64_t bytes = plane.row_code_bytes();
  if (plane.scattered() || plane.slot_stride != bytes) {
    const std::byte* first = head + piece.slot * plane.slot_stride;
    const int64_t run = piece.count * plane.slot_stride;
    if (!plane.scattered()) {
      for (int64_t i = 0; i < piece.count; ++i) {
        lookahead.add(first + i * plane.slot_stride, first + i * plane.slot_stride + bytes);
      }
    } else if (run <= plane.unit_stride && plane.unit_stride <= 2 * run && run > 0) {
      // The piece fills most of what lies between its first unit and its last.
      lookahead.add(first, first + (bytes / plane.unit_bytes - 1) * plane.unit_stride + run);
    }
    return;
  }
  const int64_t start = piece.slot & -plane.panel;
  const int64_t stop = (piece.slot + piece.count + plane.panel - 1) & -plane.panel;
  if (is_integer(plane.format)) {
    lookahead.add(head + plane.affine_at(start), head + plane.affine_at(stop));
  }
  lookahead.add(head + plane.codes_at(start), head + plane.codes_at(stop));
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
