#include "backend/cuda/layout.h"

#include "base/dtype.h"

namespace pagedkv::cuda {

PlaneLayout::PlaneLayout(const PlaneView& view)
    : data(view.data),
      page_stride(view.page_stride),
      head_stride(view.head_stride),
      slot_stride(view.slot_stride),
      affines(view.affines),
      code_bytes(static_cast<int32_t>(pagedkv::code_bytes(view.format, view.dim))),
      affine_bytes(static_cast<int32_t>(pagedkv::affine_bytes(view.format))),
      dim(static_cast<int32_t>(view.dim)),
      mix_block(static_cast<int32_t>(view.mix_block)),
      scale(view.scale),
      format(view.format),
      q8_0(view.q8_0),
      unit_dim(static_cast<int32_t>(
          view.scattered() ? view.unit_bytes / pagedkv::code_bytes(view.format, 1) : view.dim)),
      unit_stride(view.unit_stride) {}

LayerLayout::LayerLayout(const KvView& kv, const RopeLayout& rotation)
    : keys(kv.keys),
      values(kv.latent ? kv.keys : kv.values),
      rope(rotation),
      normalization(kv.normalization),
      kv_heads(static_cast<int32_t>(kv.kv_heads)),
      latent(kv.latent) {
  values.dim = static_cast<int32_t>(kv.values.dim);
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
