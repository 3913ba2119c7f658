#include "backend/cuda/layout.h"

#include "base/dtype.h"

namespace pagedkv::cuda {
namespace {

PlaneLayout lay_out_plane(const Plane& plane, int64_t offset, int64_t page_size) {
  PlaneLayout layout{.affines = offset,
                     .code_bytes = static_cast<int32_t>(code_bytes(plane.format, plane.dim)),
                     .dim = static_cast<int32_t>(plane.dim),
                     .mix_block = static_cast<int32_t>(plane.mix_block),
                     .scale = plane.scale,
                     .format = plane.format};
  layout.codes = offset + page_size * layout.affine_bytes();
  return layout;
}

}  // namespace

LayerLayout lay_out(const LayerSpec& layer, int64_t page_size, std::byte* memory,
                    const double* turns) {
  const Rotation& rotation = layer.rotation;
  LayerLayout layout{
      .heads = memory + layer.offset,
      .head_bytes = layer.head_bytes,
      .query_heads = static_cast<int32_t>(layer.query_heads),
      .kv_heads = static_cast<int32_t>(layer.kv_heads),
      .keys = lay_out_plane(layer.keys, 0, page_size),
      .values =
          lay_out_plane(layer.latent ? layer.keys : layer.values, layer.values_offset, page_size),
      .rope = {turns, static_cast<int32_t>(rotation.frequencies.size()),
               static_cast<int32_t>(rotation.first), rotation.interleaved, rotation.by_rank},
      .latent = layer.latent};
  layout.values.dim = static_cast<int32_t>(layer.values.dim);
  return layout;
}

Rows::Rows(const TensorView& view)
    : data(static_cast<std::byte*>(const_cast<void*>(view.data))), dtype(view.dtype) {
  // The stride of a single row is arbitrary, and must not look misaligned.
  const auto bytes = [&](size_t axis) {
    return axis < view.rank && view.shape[axis] > 1 ? view.strides[axis] * size_of(dtype) : 0;
  };
  token_stride = bytes(0);
  head_stride = bytes(1);
  stride = bytes(2);
}

}  // namespace pagedkv::cuda
