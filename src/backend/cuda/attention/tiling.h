// The shapes of the tensor-core kernel, and how each uses shared memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "backend/cuda/attention/schedule.h"
#include "backend/cuda/layout.h"

namespace pagedkv::cuda {

/// The `Codec::kOperands` of `format`.
std::optional<Operands> operands_of(Format format);

constexpr bool fits_float16(std::optional<Operands> operands) {
  return operands == Operands::kFloat16 || operands == Operands::kCodes;
}

/// The size of DeepSeek's latent key, and of the value at its front.
inline constexpr int kLatentKey = 576;
inline constexpr int kLatentValue = 512;

/// The warps of a block split the rows and the value's channels, never the keys, so their results
/// need no merging. Warps with the same rows each compute the same scores, which costs a decode
/// nothing, since it waits for memory.
struct Tiling {
  /// `padded_dim` is 64, 128, 256 or `kLatentKey`. A narrow block has `kNarrowRows` rows.
  constexpr Tiling(Operands operands, int padded_dim, bool wide)
      : coded(operands == Operands::kCodes),
        key_dim(padded_dim),
        value_dim(std::min(padded_dim, int{kLatentValue})),
        keys(padded_dim <= 128 ? 64 : 32) {
    if (!wide) return;
    // A thread has registers for 128 sums, beside the scores of a tile. Codes need more for scales.
    value_warps = value_dim <= 256 ? 1 : 2;
    row_tiles = value_dim <= 128 && !coded ? 2 : 1;
    row_warps = value_dim <= 128 && coded ? 8 : 4;
    if (row_tiles * value_dim >= 256) keys = 32;
  }

  [[nodiscard]] constexpr int rows() const { return row_warps * row_tiles * kNarrowRows; }
  [[nodiscard]] constexpr int warps() const { return row_warps * value_warps; }

  bool coded;
  int key_dim;
  int value_dim;
  int keys;  // In a tile.
  int row_warps = 1;
  int row_tiles = 1;  // For each warp.
  int value_warps = 4;
};

/// Where one key of a job lies, and its value.
struct KeyPlace {
  static constexpr int32_t kAbsent = -1;  // As `span`: the job has fewer keys.

  const std::byte* key;  // The codes of the row.
  const std::byte* value;
  int32_t slot;
  int32_t span;
};

/// Offsets in bytes. The queries come first. A tile arrives in one stage while the other is used.
struct SharedLayout {
  /// Results replace everything else at the end. The padding spreads rows over the banks, and
  /// holds each row's maximum and total.
  static constexpr int kResultPadding = 8;

  constexpr SharedLayout(Tiling tiling, const LayerLayout& layer)
      : places(tiling.rows() * tiling.key_dim * 2),
        masks(places + 2 * tiling.keys * int{sizeof(KeyPlace)}),
        tiles(masks + tiling.rows() * int{sizeof(uint64_t)}),
        tile_values(layer.latent ? 0 : tiling.keys * tiling.key_dim * 2),
        stages(tiles),
        stage_values(tile_values),
        stage_bytes(tile_values + tiling.keys * tiling.key_dim * 2) {
    if (tiling.coded) {
      stages += stage_bytes;
      const auto plane_bytes = [&](const PlaneLayout& plane) {
        return tiling.keys * (int{sizeof(Affine)} + plane.code_bytes);
      };
      stage_values = layer.latent ? 0 : plane_bytes(layer.keys);
      stage_bytes = stage_values + plane_bytes(layer.values);
    }
    bytes = std::max(stages + 2 * stage_bytes,
                     tiling.rows() * (tiling.value_dim + kResultPadding) * int{sizeof(float)});
  }

  int places;        // [stage][key]
  int masks;         // [row]: a bit for each key of the tile.
  int tiles;         // Keys in 16 bits: those of stage 0, or widened codes.
  int tile_values;   // From the keys to their values.
  int stages;        // A plane of codes is an `Affine` for each key, then the rows.
  int stage_values;  // From the keys to their values.
  int stage_bytes;
  int bytes = 0;
};

/// The variant of the tensor-core kernel that serves a layer.
struct Variant {
  Operands operands = Operands::kFloat16;
  int padded_dim = 0;
  int max_rows = 0;  // `kNarrowRows` if the wide tiling needs more shared memory than there is.
};

/// Returns none if the layer's formats, sizes or alignment do not suit the tensor cores. Every page
/// number is a multiple of `page_multiple`, and a block may have `shared_bytes`.
std::optional<Variant> choose_variant(const LayerLayout& layer, int64_t page_multiple,
                                      int shared_bytes);

}  // namespace pagedkv::cuda
