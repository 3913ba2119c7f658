#include "backend/cuda/attention/tiling.h"

#include <bit>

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

}  // namespace

std::optional<Variant> choose_variant(const LayerLayout& layer, int64_t page_multiple,
                                      int shared_bytes) {
  int64_t offsets = 0;
  for (const PlaneLayout& plane : {layer.keys, layer.values}) {
    offsets |= reinterpret_cast<intptr_t>(plane.data) | page_multiple * plane.page_stride |
               plane.head_stride | plane.slot_stride | plane.affines | plane.code_bytes;
  }
  const auto operands = operands_for(layer.keys.format, layer.values.format);
  const auto dim = padded_dim_for(layer);
  if (offsets % 16 != 0 || !operands || !dim) return std::nullopt;
  for (const bool wide : {true, false}) {
    const Tiling tiling(*operands, *dim, wide);
    if (SharedLayout(tiling, layer).bytes <= shared_bytes) {
      return Variant{*operands, *dim, tiling.rows()};
    }
  }
  return std::nullopt;
}

}  // namespace pagedkv::cuda
