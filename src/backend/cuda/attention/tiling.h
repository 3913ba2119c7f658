// The shapes of the tensor-core kernels, and how each uses shared memory. Offsets count bytes.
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
/// The `Codec::kCentre` of `format`, or 0 if it has none.
float centre_of(Format format);

constexpr bool fits_float16(std::optional<Operands> operands) {
  return operands == Operands::kFloat16 || operands == Operands::kCodes;
}

/// The size of DeepSeek's latent key, and of the value at its front.
inline constexpr int kLatentKey = 576;
inline constexpr int kLatentValue = 512;

/// The 16 bytes that an asynchronous copy moves, and that make a row of an 8 x 8 matrix.
inline constexpr int kChunk = 16;

/// What the shapes depend on in a GPU.
struct Chip {
  explicit Chip(int device);

  int processors;
  int shared_per_block;
  int shared_per_processor;
  int shared_reserved;  // For the system, in each block.
  bool has_warpgroups;
};

/// A key as the plan names it.
struct SpanKey {
  int32_t span;
  int32_t index;
};

/// What travels with a tile of keys: the `SpanKey` of every 32nd, from which masks are made, and
/// for codes an `Affine` for each key and then for each value.
struct TileHeader {
  static constexpr int kAffines = 4 * sizeof(SpanKey);

  static constexpr int bytes(int keys, bool coded) {
    return kAffines + (coded ? 2 * keys * int{sizeof(Affine)} : 0);
  }
};

/// Turns the dot products of one query row into scores. Each is multiplied by `unit`, and a key's
/// zero point adds `sum` times itself. The keys' center adds `offset`.
struct QueryScale {
  float unit;
  float sum;
  float offset;
};

struct QueryLayout {
  int rows = 0;
  int dim = 0;      // With its padding.
  int matrix = 0;   // In 16 bits.
  int scratch = 0;  // [warp][dim] floats, which are needed only until the queries are ready.
  int scales = 0;   // [row]
};

/// Results replace everything else in shared memory at the end. The padding of a row spreads rows
/// over the banks, and holds the row's maximum and total.
inline constexpr int kResultPadding = 8;

/// A narrow block has `kNarrowRows` rows. Each of its warps fetches its own keys and values, and
/// has at most 128 channels of them. So with small heads the warps split the keys into streams,
/// and with large heads they split the channels into slices.
struct NarrowLayout {
  static constexpr int kKeys = 32;  // In a tile.

  NarrowLayout() = default;
  NarrowLayout(const LayerLayout& layer, Operands operands, const Chip& chip);

  /// The registers of a multiprocessor suffice for this many warps.
  static constexpr int resident_warps(int channels) { return channels == 64 ? 12 : 8; }

  /// The padding puts a column of chunks in different banks.
  static constexpr int row_stride(int channels, int bits) { return channels * bits / 8 + kChunk; }

  [[nodiscard]] constexpr int warps() const { return streams * slices; }

  int channels = 0;  // In a slice: 64 or 128.
  int slices = 0;
  int streams = 1;
  // A warp has two stages, each a header, keys and values. A tile arrives in one while the other
  // is used. They lie as [stage][warp].
  int stage_keys = 0;
  int stage_values = 0;
  int stage_bytes = 0;
  int partial_scores = 0;  // [slice][row][key] floats.
  QueryLayout queries;
  int bytes = 0;
};

/// The warps of a wide block share each tile. They split the rows, and a large value's channels.
struct WideTiling {
  /// `padded_dim` is 64, 128, 256 or `kLatentKey`. Warpgroups take the first two.
  constexpr WideTiling(Operands operands, int padded_dim, bool warpgroups)
      : coded(operands == Operands::kCodes),
        key_dim(padded_dim),
        value_dim(std::min(padded_dim, int{kLatentValue})) {
    // A thread has registers for 128 sums: one tile of rows with 256 channels, or two with 128.
    // That many leave room for the scores of only 32 keys. Codes need registers for their scales,
    // so they get twice the warps with one tile each, and memory to wait in, so half the keys.
    if (warpgroups) {
      keys = 128;
      row_warps = 8;
    } else {
      value_warps = value_dim <= 256 ? 1 : 2;
      row_tiles = value_dim <= 128 && !coded ? 2 : 1;
      row_warps = value_dim <= 128 && coded ? 8 : 4;
      keys = row_tiles * value_dim < 256 ? 64 : 32;
    }
    if (coded) keys /= 2;
  }

  [[nodiscard]] constexpr int rows() const { return row_warps * row_tiles * kNarrowRows; }
  [[nodiscard]] constexpr int warps() const { return row_warps * value_warps; }
  [[nodiscard]] constexpr int tile_bytes() const { return keys * key_dim * 2; }

  bool coded;
  int key_dim;
  int value_dim;
  int keys = 0;  // In a tile.
  int row_warps = 0;
  int row_tiles = 1;  // For each warp.
  int value_warps = 1;
};

/// Keys, values and headers each have two stages. A tile arrives in one while the other is used.
struct WideLayout {
  /// The registers of a multiprocessor suffice for this many warps.
  static constexpr int kResidentWarps = 8;
  static constexpr int kBlockRowsBytes = 48;

  WideLayout() = default;
  WideLayout(const LayerLayout& layer, WideTiling tiling);

  QueryLayout queries;
  int keys = 0;  // In 16 bits, like the values.
  int values = 0;
  int key_codes = 0;  // Codes wait here to be widened.
  int value_codes = 0;
  int headers = 0;
  int block_rows = 0;
  int bytes = 0;
};

/// The tensor-core kernels that serve a layer.
struct Variant {
  Operands operands = Operands::kFloat16;
  int padded_dim = 0;
  bool warpgroups = false;
  NarrowLayout narrow;
  WideLayout wide;
  int max_rows = kNarrowRows;  // More, unless wide blocks need more shared memory than there is.
  int narrow_places = 0;       // How many blocks the GPU runs at once.
  int wide_places = 0;
};

/// Returns none if the layer's formats, sizes or alignment do not suit the tensor cores. Every page
/// number is a multiple of `page_multiple`.
std::optional<Variant> choose_variant(const LayerLayout& layer, int64_t page_multiple,
                                      const Chip& chip);

}  // namespace pagedkv::cuda
