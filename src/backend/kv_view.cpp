#include "backend/kv_view.h"

namespace pagedkv {

KvView view_in_pages(const LayerSpec& layer, int64_t page_size, std::byte* memory) {
  const auto view = [&](const Plane& plane, int64_t offset) {
    PlaneView rows{plane};
    rows.affines = -page_size * affine_bytes(plane.format);
    rows.data = memory + layer.offset + offset - rows.affines;
    rows.page_stride = 1;
    rows.head_stride = layer.head_bytes;
    rows.slot_stride = rows.unit_bytes = code_bytes(plane.format, plane.dim);
    return rows;
  };
  KvView kv{.kv_heads = layer.kv_heads,
            .keys = view(layer.keys, 0),
            .values = view(layer.latent ? layer.keys : layer.values, layer.values_offset),
            .latent = layer.latent};
  kv.values.dim = layer.values.dim;
  if (!layer.key_center.empty()) {
    kv.normalization = {layer.key_center.data(), layer.key_spread.data()};
  }
  return kv;
}

}  // namespace pagedkv
