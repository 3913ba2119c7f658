// Keys, values and the caller's tensors in the form that kernels take as parameters.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backend/kv_view.h"
#include "base/format.h"
#include "pagedkv/tensor.h"

namespace pagedkv::cuda {

/// A warp keeps a key and a value as floats in shared memory, which bounds their size.
inline constexpr int64_t kMaxDim = 1024;

/// What the tensor cores multiply. Codes of 8 or 4 bits are widened to float16, which is exact.
enum class Operands : uint8_t { kFloat16, kBFloat16, kCodes };

/// A `PlaneView` with a `panel` of 1. Sizes are looked up on the host and have 32 bits, which saves
/// the kernels registers.
struct PlaneLayout {
  explicit PlaneLayout(const PlaneView& view);

  [[nodiscard]] constexpr int32_t row_bytes() const { return code_bytes + affine_bytes; }

  [[nodiscard]] constexpr std::byte* codes(int64_t page, int64_t kv_head, int64_t slot) const {
    return data + page * page_stride + kv_head * head_stride + slot * slot_stride;
  }
  /// Bytes from the `codes` of `slot` to its `Affine`.
  [[nodiscard]] constexpr int64_t to_affine(int64_t slot) const {
    return affines + slot * (int64_t{sizeof(Affine)} - slot_stride);
  }

  std::byte* data;
  int64_t page_stride;
  int64_t head_stride;
  int64_t slot_stride;
  int64_t affines;
  int32_t code_bytes;    // Of one row.
  int32_t affine_bytes;  // 0 unless the format is an integer one.
  int32_t dim;
  int32_t mix_block;
  float scale;
  Format format;
  // Only the plain attention kernel takes rows that these describe.
  bool q8_0;
  int32_t unit_dim;  // The channels that lie together.
  int64_t unit_stride;
};

/// A `Rotation` with its frequencies on the GPU. The default rotates nothing.
struct RopeLayout {
  const double* turns = nullptr;  // [pair]: the frequency in turns, not radians, for each position.
  int32_t pairs = 0;
  int32_t first = 0;
  bool interleaved = false;
  bool by_rank = false;
};

struct LayerLayout {
  LayerLayout(const KvView& kv, const RopeLayout& rotation);

  [[nodiscard]] constexpr int32_t planes() const { return latent ? 1 : 2; }
  /// Enough for a key or a value.
  [[nodiscard]] constexpr int32_t row_floats() const { return std::max(keys.dim, values.dim); }

  PlaneLayout keys;
  PlaneLayout values;  // In a latent layer, `keys` with a smaller `dim`.
  RopeLayout rope;
  KeyNormalization normalization;
  int32_t kv_heads;
  bool latent;
};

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
