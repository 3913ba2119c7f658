// Layers, pages and the caller's tensors as kernels see them. Rows lie one after another, so a warp
// reads each in whole 16-byte pieces.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/format.h"
#include "model/model.h"
#include "pagedkv/tensor.h"

namespace pagedkv::cuda {

/// A warp keeps a key and a value as floats in shared memory, which bounds their size.
inline constexpr int64_t kMaxDim = 1024;

/// The `Affine` of each slot if the format has one, then the codes of each.
struct PlaneLayout {
  int64_t affines = 0;  // Bytes from the start of the head.
  int64_t codes = 0;
  int32_t code_bytes = 0;  // For each slot.
  int32_t dim = 0;
  int32_t mix_block = 1;
  float scale = 1;
  Format format = Format::kFloat32;

  [[nodiscard]] constexpr int32_t affine_bytes() const {
    return is_integer(format) ? sizeof(Affine) : 0;
  }
  [[nodiscard]] constexpr int32_t row_bytes() const { return code_bytes + affine_bytes(); }
  [[nodiscard]] constexpr int64_t codes_at(int64_t slot) const { return codes + slot * code_bytes; }
  [[nodiscard]] constexpr int64_t affine_at(int64_t slot) const {
    return affines + slot * int64_t{sizeof(Affine)};
  }
};

struct RopeLayout {
  const double* turns = nullptr;  // [pair]: whole turns for each position.
  int32_t pairs = 0;
  int32_t first = 0;
  bool interleaved = false;
  bool by_rank = false;
};

struct LayerLayout {
  std::byte* heads = nullptr;  // The first head of the page at address 0.
  int64_t head_bytes = 0;
  int32_t query_heads = 0;
  int32_t kv_heads = 0;
  PlaneLayout keys;
  PlaneLayout values;  // In a latent layer, `keys` with a smaller `dim`.
  RopeLayout rope;
  bool latent = false;

  [[nodiscard]] constexpr int32_t planes() const { return latent ? 1 : 2; }
  [[nodiscard]] constexpr std::byte* head(int64_t page, int64_t kv_head) const {
    return heads + page + kv_head * head_bytes;
  }
};

/// `turns` holds the layer's frequencies on the GPU.
LayerLayout lay_out(const LayerSpec& layer, int64_t page_size, std::byte* memory,
                    const double* turns);

/// A caller's [tokens, heads, dim], or the leading part of that. Strides count bytes.
struct Rows {
  Rows() = default;
  explicit Rows(const TensorView& view);

  [[nodiscard]] constexpr std::byte* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }

  std::byte* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t stride = 0;
  DType dtype = DType::kFloat32;
};

}  // namespace pagedkv::cuda
