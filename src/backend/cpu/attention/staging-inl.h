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
#include "backend/cpu/attention/shares.h"
#include "backend/cpu/attention/softmax-inl.h"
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
// A block that is read in place has about four pages, one for each stream of the `Lookahead`.
inline constexpr int64_t kDirectBytes = 64 * 1024;
// Rows come one plane at a time, and a plane of few heads should still fit in L1.
inline constexpr int64_t kStreamedBytes = 16 * 1024;
// A converted block should leave most of L2 to the rows' queries and sums.
inline constexpr int64_t kStagedBytes = 128 * 1024;
// Blocks are a multiple of the first, the widest panel. Past the second, nothing more is gained.
inline constexpr int64_t kMinColumns = 32;
inline constexpr int64_t kMaxColumns = KeyBlock::kMaxColumns;

// A thread's first block is fetched with nothing to do, and its last is multiplied with nothing to
// fetch. In a job with fewer keys than this, smaller blocks are worth their overhead.
inline constexpr int64_t kShortJobKeys = 512;

inline int64_t direct_rows(const PlaneView& plane) {
  return is_float8(plane.format) || plane.q8_0 ? kMaxDirectByteRows : kMaxDirectRows;
}

/// Whether float values lie as [panel of channels][slot][channel].
inline bool in_strips(const PlaneView& values) {
  const int64_t panel_bytes = code_bytes(values.format, kPanel);
  return !is_integer(values.format) && values.scattered() && values.unit_bytes == panel_bytes &&
         values.slot_stride == panel_bytes;
}

/// The most rows of one KV head for which the row tiles read `kv` in place. It is 0 if they cannot.
inline int64_t streamed_rows(const KvView& kv) {
  const auto rows_for = [](const PlaneView& plane) -> int64_t {
    const bool plain = !is_integer(plane.format) && !plane.interleaved() && !plane.scattered();
    return plain && plane.dim >= kLanes ? direct_rows(plane) : 0;
  };
  return std::min(rows_for(kv.keys), rows_for(kv.values));
}

inline JoinedRows joined_rows(const KvView& kv) {
  // The next head is then the same runs of memory, a fixed number of bytes further on.
  const bool alike = kv.keys.head_stride == kv.values.head_stride;
  return {.together = streamed_rows(kv),
          .in_turn = alike ? (kv.keys.interleaved() ? kMaxDirectRows : kPanel - 1) : 0};
}

struct Staging {
  /// `rows` are those of each of the `heads`, and `key_count` is the job's.
  Staging(const KvView& kv, int64_t heads, int64_t rows, int64_t key_count)
      : streamed(rows <= streamed_rows(kv)),
        dots(streamed || (rows < kPanel && !kv.keys.interleaved())),
        keys(!streamed && (!kv.keys.interleaved() || pays(kv.keys, rows))),
        values(!streamed && (kv.latent || !fits_tiles(kv.values) || pays(kv.values, rows))),
        key_stride(kv.keys.interleaved() ? kv.keys.dim : spread(kv.keys.dim)),
        value_stride(kv.latent ? key_stride : spread(kv.values.dim)) {
    const int64_t key_bytes = keys ? 4 * kv.keys.dim : kv.keys.row_code_bytes();
    const int64_t value_bytes = values ? 4 * kv.values.dim : kv.values.row_code_bytes();
    const bool copied = keys || values;
    const int64_t column_bytes =
        (streamed ? heads : 1) * (key_bytes + (kv.latent ? 0 : value_bytes));
    const int64_t direct_bytes = streamed && rows <= kTileRows ? kStreamedBytes : kDirectBytes;
    const int64_t fitting = (copied && !dots ? kStagedBytes : direct_bytes) / column_bytes;
    const int64_t most = !copied && key_count < kShortJobKeys ? kMaxColumns / 2 : kMaxColumns;
    columns = std::clamp(round_up(fitting, kMinColumns), kMinColumns, most);
    max_columns = copied ? columns : std::min(columns + kMinColumns, kMaxColumns);
    pace = pace_for(kv, rows, key_bytes + value_bytes);
  }

  bool streamed;  // The row tiles read keys and values in place.
  bool dots;      // The row tiles give the scores, in place or from a copy.
  bool keys;      // Whether the keys, and the values, are converted to float.
  bool values;
  int64_t key_stride;  // Floats for each key, and for each value, in the copy.
  int64_t value_stride;
  int64_t columns = 0;
  int64_t max_columns = 0;  // Of the last block.
  int64_t pace = 0;         // For the `Lookahead`.

 private:
  static int64_t stored_bytes(const PlaneView& plane) {
    return plane.row_code_bytes() + affine_bytes(plane.format);
  }

  /// Spreads the bytes of a key over all the loops that it goes through, the softmax's too.
  static int64_t pace_for(const KvView& kv, int64_t rows, int64_t tile_bytes) {
    const int64_t stored = stored_bytes(kv.keys) + (kv.latent ? 0 : stored_bytes(kv.values));
    const bool integer_keys = is_integer(kv.keys.format) && kv.keys.interleaved();
    const int64_t passes = (integer_keys ? 1 : 0) + (kv.values.interleaved() ? 2 : 0);
    const int64_t loaded = tile_bytes * ceil_div(rows, kTileRows) +
                           rows * (2 * kWeighingBytes + passes * kPassBytes) / kPanel;
    // Each stream's step is whole bytes, and falling a little short is better than ending early.
    constexpr int64_t kUnit = Lookahead::kStreams;
    const int64_t rounded = (Lookahead::kFullPace * stored / loaded + kUnit / 2) / kUnit * kUnit;
    return std::clamp(rounded, std::min(kUnit, ceil_div(Lookahead::kFullPace * stored, loaded)),
                      Lookahead::kFullPace);
  }

  /// Integer dot products outrun float ones however many rows there are.
  static bool pays(const PlaneView& plane, int64_t rows) {
    return !is_integer(plane.format) && rows > direct_rows(plane);
  }

  /// Tiles must not load past the end of a row.
  static bool fits_tiles(const PlaneView& values) {
    if (is_integer(values.format)) return values.interleaved();
    if (values.scattered()) return in_strips(values);
    return !values.q8_0 && !is_float8(values.format) && values.dim % kLanes == 0;
  }

  /// An odd number of cache lines, so that a panel's rows spread over all sets of L1.
  static int64_t spread(int64_t dim) { return (ceil_div(dim, 16) | 1) * 16; }
};

/// A view of some of the heads of `kv`.
inline KvView heads_of(KvView kv, HeadRange heads) {
  kv.kv_heads = heads.count;
  kv.keys.data = kv.keys.head(0, heads.first);
  kv.values.data = kv.values.head(0, heads.first);
  return kv;
}

/// What the parts of one task share.
struct TaskState {
  TaskState(const KernelSet& kernels, const KvView& view, HeadRange heads, int64_t rows_per_head,
            int64_t key_count, Lookahead& ahead)
      : tiles(kernels.tiles),
        row_tiles(kernels.row_tiles),
        rows(heads.count * rows_per_head),
        staging(view, heads.count, rows_per_head, key_count),
        kv(heads_of(view, {heads.first, staging.streamed ? heads.count : 1})),
        staged(rows_per_head > kMaxStagedRows ? tiles.reused : tiles.staged),
        lookahead(ahead) {}

  const TileKernels& tiles;
  const RowTileKernels& row_tiles;
  const int64_t rows;
  const Staging staging;
  KvView kv;  // Of the heads whose turn it is. Only a streamed task has several at once.
  const Multiply staged;  // The kernel for a float copy.
  Lookahead& lookahead;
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

/// Converts values that are `in_strips`, to strips that are `stride` floats apart.
inline void stage_strips(const PlaneView& plane, const Piece& piece, float* to, int64_t stride) {
  const std::byte* codes = piece.in(plane) + plane.codes_at(piece.slot);
  to += piece.column * kPanel;
  with_format(plane.format, [&](auto format) HWY_ATTR {
    if constexpr (!is_integer(format())) {
      for (int64_t strip = 0; strip < plane.dim / kPanel; ++strip) {
        Codec<format()>::stage(codes + strip * plane.unit_stride, nullptr, piece.count * kPanel,
                               to + strip * stride);
      }
    }
  });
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

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
