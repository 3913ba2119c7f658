// Whether tiles read a block of keys from its pages or from a float copy, and how large a block
// is. Compiled once for each target.
#if defined(PAGEDKV_STAGING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_STAGING_INL_H
#undef PAGEDKV_STAGING_INL_H
#else
#define PAGEDKV_STAGING_INL_H
#endif

#include <algorithm>

#include "backend/cpu/attention/integers-inl.h"
#include "backend/cpu/attention/key_blocks.h"
#include "backend/cpu/attention/lookahead.h"
#include "backend/cpu/attention/tiles.h"
#include "backend/kv_view.h"
#include "base/check.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

// Up to here tiles read the pages directly. More rows pay for converting each block to float once.
inline constexpr int64_t kMaxDirectRows = 32;
// FP8 takes more work to convert, so a second tile of rows already pays for it.
inline constexpr int64_t kMaxDirectFloat8Rows = 2 * kTileRows;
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
inline constexpr int64_t kMaxColumns = 128;
// Rows of scores are this far apart: a power of two would put them all in a few sets of L1.
inline constexpr int64_t kScoreStride = kMaxColumns + 16;

struct Staging {
  Staging(const KvView& kv, int64_t rows)
      : keys(!kv.keys.interleaved() || pays(kv.keys, rows)),
        values(kv.latent || !fits_tiles(kv.values) || pays(kv.values, rows)),
        key_stride(kv.keys.interleaved() ? kv.keys.dim : spread(kv.keys.dim)),
        value_stride(kv.latent ? key_stride : spread(kv.values.dim)) {
    const bool latent = kv.latent;
    const int64_t key_bytes = keys ? 4 * kv.keys.dim : code_bytes(kv.keys.format, kv.keys.dim);
    const int64_t value_bytes =
        values ? 4 * kv.values.dim : code_bytes(kv.values.format, kv.values.dim);
    // Blocks that are rounded to int16, or meet several tiles, have more to set up for each one.
    const bool heavy = is_integer(kv.values.format) || rows > kTileRows;
    const int64_t direct_bytes = heavy ? 2 * kDirectBytes : kDirectBytes;
    const int64_t fitting =
        (keys || values ? kStagedBytes : direct_bytes) / (key_bytes + (latent ? 0 : value_bytes));
    columns = std::clamp(round_up(fitting, kMinColumns), kMinColumns, kMaxColumns);
    const int64_t stored = row_bytes(kv.keys.format, kv.keys.dim) +
                           (latent ? 0 : row_bytes(kv.values.format, kv.values.dim));
    pace = ceil_div(Lookahead::kFullPace * stored,
                    (key_bytes + value_bytes) * ceil_div(rows, kTileRows));
  }

  bool keys;  // Whether the keys, and the values, are converted to float.
  bool values;
  int64_t key_stride;  // Floats for each key, and for each value, in the copy.
  int64_t value_stride;
  int64_t columns = 0;
  int64_t pace = 0;  // For the `Lookahead`.

 private:
  /// Integer dot products outrun float ones however many rows there are.
  static bool pays(const Plane& plane, int64_t rows) {
    if (is_integer(plane.format)) return false;
    return rows > (is_float8(plane.format) ? kMaxDirectFloat8Rows : kMaxDirectRows);
  }

  /// Tiles must not load past the end of a row.
  static bool fits_tiles(const PlaneView& values) {
    if (is_integer(values.format)) return values.interleaved();
    if (values.scattered()) return false;
    return values.dim % (is_float8(values.format) ? kPanel : kLanes) == 0;
  }

  /// An odd number of cache lines, so that a panel's rows spread over all sets of L1.
  static int64_t spread(int64_t dim) { return (ceil_div(dim, 16) | 1) * 16; }
};

/// What the parts of one task share.
struct TaskState {
  TaskState(const TileKernels& kernels, const KvView& view, int64_t kv_head, int64_t row_count)
      : tiles(kernels), kv(view), rows(row_count), staging(view, row_count) {
    kv.keys.data = view.keys.head(0, kv_head);
    kv.values.data = view.values.head(0, kv_head);
  }

  /// The kernel for a float copy.
  [[nodiscard]] Multiply staged() const {
    return rows > kMaxStagedRows ? tiles.reused : tiles.staged;
  }

  const TileKernels& tiles;
  KvView kv;  // Of the task's head alone.
  const int64_t rows;
  const Staging staging;
  Lookahead lookahead;
};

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
  with_format(plane.format, [&](auto format) HWY_ATTR {
    const int64_t dim = plane.dim;
    if (plane.scattered()) {
      const int64_t width = plane.unit_bytes / code_bytes(format(), 1);
      for (int64_t unit = 0; unit * width < dim; ++unit, codes += plane.unit_stride, to += width) {
        for (int64_t i = 0; i < piece.count; ++i) {
          Codec<format()>::stage(codes + i * plane.slot_stride, head, width, to + i * stride);
        }
      }
      return;
    }
    for (int64_t i = 0; i < piece.count; ++i) {
      const std::byte* affine =
          is_integer(format()) ? head + plane.affine_at(piece.slot + i) : head;
      Codec<format()>::stage(codes + i * plane.slot_stride, affine, dim, to + i * stride);
    }
  });
}

/// Rows with gaps between them are left to the hardware, which follows a constant stride.
HWY_INLINE void look_ahead(const PlaneView& plane, const Piece& piece, Lookahead& lookahead) {
  if (plane.scattered() || plane.slot_stride != code_bytes(plane.format, plane.dim)) return;
  const std::byte* head = piece.in(plane);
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
