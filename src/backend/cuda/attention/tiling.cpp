#include "backend/cuda/attention/tiling.h"

#include <bit>

#include "backend/cuda/runtime/api.h"
#include "base/check.h"

namespace pagedkv::cuda {
namespace {

std::optional<Operands> operands_for(Format keys, Format values) {
  const std::optional<Operands> of_keys = operands_of(keys);
  const std::optional<Operands> of_values = operands_of(values);
  if (of_keys == of_values) return of_keys;
  if (fits_float16(of_keys) && fits_float16(of_values)) return Operands::kCodes;
  return std::nullopt;
}

std::optional<int> padded_dim_for(const LayerLayout& layer) {
  const auto dim = static_cast<unsigned>(std::max({layer.keys.dim, layer.values.dim, 64}));
  if (dim <= 256) return static_cast<int>(std::bit_ceil(dim));
  if (layer.latent && dim <= kLatentKey && layer.values.dim <= kLatentValue) return kLatentKey;
  return std::nullopt;
}

constexpr int kFloatBytes = sizeof(float);

int result_bytes(int rows, int channels) {
  return rows * (channels + kResultPadding) * kFloatBytes;
}

int scale_bytes(int rows) { return rows * int{sizeof(QueryScale)}; }

/// How many such blocks a multiprocessor runs at once.
int resident_blocks(const Chip& chip, int bytes, int warps, int resident_warps) {
  return std::min(chip.shared_per_processor / (bytes + chip.shared_reserved),
                  resident_warps / warps);
}

}  // namespace

Chip::Chip(int device)
    : processors(attribute(cudaDevAttrMultiProcessorCount, device)),
      shared_per_block(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)),
      shared_per_processor(attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device)),
      shared_reserved(attribute(cudaDevAttrReservedSharedMemoryPerBlock, device)),
      has_warpgroups(attribute(cudaDevAttrComputeCapabilityMajor, device) == 9 &&
                     attribute(cudaDevAttrComputeCapabilityMinor, device) == 0) {}

NarrowLayout::NarrowLayout(const LayerLayout& layer, Operands operands, const Chip& chip) {
  const int dim = std::max(layer.keys.dim, layer.values.dim);
  channels = dim <= 64 ? 64 : 128;
  slices = static_cast<int>(ceil_div(dim, channels));
  const auto plane_bytes = [&](const PlaneLayout& plane) {
    return kKeys * row_stride(channels, format_info(plane.format).bits);
  };
  stage_keys = TileHeader::bytes(kKeys, operands == Operands::kCodes);
  stage_values = stage_keys + (layer.latent ? 0 : plane_bytes(layer.keys));
  stage_bytes = stage_values + plane_bytes(layer.values);
  if (slices == 1) {
    // With two blocks on a multiprocessor, one keeps memory busy while the other starts or ends.
    const int half = chip.shared_per_processor / 2 - chip.shared_reserved;
    streams = std::clamp((half - scale_bytes(kNarrowRows)) / (2 * stage_bytes), 1, 4);
  }

  // The queries are in registers before the second stage is first used.
  queries = {.rows = kNarrowRows, .dim = slices * channels, .matrix = warps() * stage_bytes};
  queries.scratch = queries.matrix + queries.rows * queries.dim * 2;
  queries.scales =
      std::max(2 * warps() * stage_bytes, queries.scratch + warps() * queries.dim * kFloatBytes);
  partial_scores = queries.scales + scale_bytes(kNarrowRows);
  bytes = std::max(partial_scores + (slices > 1 ? slices * kNarrowRows * kKeys * kFloatBytes : 0),
                   result_bytes(streams * kNarrowRows, queries.dim));
}

WideLayout::WideLayout(const LayerLayout& layer, WideTiling tiling) {
  const auto code_bytes = [&](const PlaneLayout& plane) {
    return tiling.coded ? tiling.keys * tiling.key_dim * format_info(plane.format).bits / 8 : 0;
  };
  keys = tiling.rows() * tiling.key_dim * 2;
  values = keys + (layer.latent ? 0 : 2 * tiling.tile_bytes());
  key_codes = values + 2 * tiling.tile_bytes();
  value_codes = key_codes + (layer.latent ? 0 : code_bytes(layer.keys));
  headers = value_codes + code_bytes(layer.values);
  queries = {.rows = tiling.rows(),
             .dim = tiling.key_dim,
             .scratch = keys + tiling.tile_bytes(),
             .scales = headers + 2 * TileHeader::bytes(tiling.keys, tiling.coded)};
  block_rows = std::max(queries.scales + scale_bytes(queries.rows),
                        result_bytes(queries.rows, tiling.value_dim));
  bytes = block_rows + kBlockRowsBytes;
}

std::optional<Variant> choose_variant(const LayerLayout& layer, int64_t page_multiple,
                                      const Chip& chip) {
  // Queries are copied in whole chunks too. Only an odd size of int4 passes the rest without that.
  int64_t offsets = int64_t{layer.keys.dim} * 2;
  for (const PlaneLayout& plane : {layer.keys, layer.values}) {
    if (plane.unit_stride != 0) return std::nullopt;
    offsets |= reinterpret_cast<intptr_t>(plane.data) | page_multiple * plane.page_stride |
               plane.head_stride | plane.slot_stride | plane.affines | plane.code_bytes;
  }
  const auto operands = operands_for(layer.keys.format, layer.values.format);
  const auto dim = padded_dim_for(layer);
  if (offsets % kChunk != 0 || !operands || !dim) return std::nullopt;

  const NarrowLayout narrow(layer, *operands, chip);
  if (narrow.bytes > chip.shared_per_block) return std::nullopt;
  // Warpgroups refill a tile of keys while they still read its values, so the two must lie apart.
  const bool warpgroups = chip.has_warpgroups && *dim <= 128 && !layer.latent;
  const WideTiling tiling(*operands, *dim, warpgroups);
  const WideLayout wide(layer, tiling);
  const int narrow_blocks = resident_blocks(chip, narrow.bytes, narrow.warps(),
                                            NarrowLayout::resident_warps(narrow.channels));
  const int wide_blocks =
      resident_blocks(chip, wide.bytes, tiling.warps(), WideLayout::kResidentWarps);
  return Variant{.operands = *operands,
                 .padded_dim = *dim,
                 .warpgroups = warpgroups,
                 .narrow = narrow,
                 .wide = wide,
                 .max_rows = wide_blocks > 0 ? tiling.rows() : kNarrowRows,
                 .narrow_places = chip.processors * narrow_blocks,
                 .wide_places = chip.processors * wide_blocks};
}

}  // namespace pagedkv::cuda
