// The codec of each storage format. No other file of the CUDA back end names a format.
//
// A `Codec` has:
// - `encode(plane, row, codes, affine)`, with which a whole warp stores a row of floats;
// - `decode(codes, i, affine)`, which gives element `i` of a stored row. In a format without an
//   `Affine`, `affine.scale` is the plane's scale;
// - `kOperands`, what the tensor cores multiply for this format, if they can take it at all;
// - `widen(codes, chunk)`, which gives eight elements of a tile exactly as float16, before scale
//   and zero point. It is needed if `kOperands` is `kCodes` or `kFloat16`.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "backend/cuda/layout.h"
#include "backend/cuda/rows.cuh"
#include "base/format.h"
#include "plan/plan.h"

namespace pagedkv::cuda {

template <Format kFormat>
struct Codec;

template <DType kType, class Element>
struct FloatCodec {
  __device__ __forceinline__ static void encode(const PlaneLayout& plane, const float* row,
                                                std::byte* codes, Affine* /*affine*/) {
    for (int i = lane_id(); i < plane.dim; i += kWarp) {
      store_float(kType, codes + i * sizeof(Element), row[i]);
    }
  }

  __device__ __forceinline__ static float decode(const std::byte* codes, int i, Affine /*affine*/) {
    return load_float(kType, codes + i * int{sizeof(Element)});
  }
};

template <>
struct Codec<Format::kFloat32> : FloatCodec<DType::kFloat32, float> {
  static constexpr std::optional<Operands> kOperands = std::nullopt;
};

template <>
struct Codec<Format::kFloat16> : FloatCodec<DType::kFloat16, __half> {
  static constexpr std::optional<Operands> kOperands = Operands::kFloat16;

  __device__ __forceinline__ static uint4 widen(const std::byte* codes, int chunk) {
    return reinterpret_cast<const uint4*>(codes)[chunk];
  }
};

template <>
struct Codec<Format::kBFloat16> : FloatCodec<DType::kBFloat16, __nv_bfloat16> {
  static constexpr std::optional<Operands> kOperands = Operands::kBFloat16;
};

/// Eight bytes as float16. `pair(word, upper)` converts the lower or upper two bytes of a word.
template <class Pair>
__device__ __forceinline__ uint4 widen_bytes(uint2 bytes, const Pair& pair) {
  return {pair(bytes.x, false), pair(bytes.x, true), pair(bytes.y, false), pair(bytes.y, true)};
}

template <__nv_fp8_interpretation_t kType>
struct Float8Codec {
  __device__ __forceinline__ static void encode(const PlaneLayout& plane, const float* row,
                                                std::byte* codes, Affine* /*affine*/) {
#pragma unroll 1
    for (int i = lane_id(); i < plane.dim; i += kWarp) {
      codes[i] = std::byte{__nv_cvt_float_to_fp8(row[i] / plane.scale, __NV_SATFINITE, kType)};
    }
  }

  __device__ __forceinline__ static float decode(const std::byte* codes, int i, Affine affine) {
    const auto code = static_cast<uint8_t>(codes[i]);
    return __half2float(__nv_cvt_fp8_to_halfraw(code, kType)) * affine.scale;
  }
};

template <>
struct Codec<Format::kFloat8E4M3> : Float8Codec<__NV_E4M3> {
  static constexpr std::optional<Operands> kOperands = Operands::kCodes;

  __device__ __forceinline__ static uint4 widen(const std::byte* codes, int chunk) {
    return widen_bytes(reinterpret_cast<const uint2*>(codes)[chunk], [](uint32_t word, bool upper) {
      const auto pair = static_cast<uint16_t>(upper ? word >> 16 : word);
      return bits_as<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
    });
  }
};

template <>
struct Codec<Format::kFloat8E5M2> : Float8Codec<__NV_E5M2> {
  static constexpr std::optional<Operands> kOperands = Operands::kCodes;

  /// An E5M2 code is the upper byte of the float16 with its value.
  __device__ __forceinline__ static uint4 widen(const std::byte* codes, int chunk) {
    return widen_bytes(reinterpret_cast<const uint2*>(codes)[chunk], [](uint32_t word, bool upper) {
      return __byte_perm(word, 0, upper ? 0x3424 : 0x1404);
    });
  }
};

/// Spreads the codes from 0 to `top` evenly between a row's least and greatest element. A row that
/// is not finite gets a scale of NaN. Every lane of the warp constructs it.
class Quantiser {
 public:
  __device__ __forceinline__ Quantiser(const float* row, int dim, float top)
      : row_(row), dim_(dim), top_(top), low_(row[0]) {
    float high = low_;
    float nan_check = 0;  // It becomes NaN if any element is not finite.
    for (int i = lane_id(); i < dim; i += kWarp) {
      low_ = fminf(low_, row[i]);
      high = fmaxf(high, row[i]);
      nan_check = fmaf(row[i], 0.0F, nan_check);
    }
    low_ = -max_of_lanes(-low_) + sum_of_lanes(nan_check);
    const float range = max_of_lanes(high) - low_;
    scale_ = range <= std::numeric_limits<float>::max() ? range / top : __uint_as_float(0x7FC00000);
  }

  /// Elements past the end of the row have code 0.
  [[nodiscard]] __device__ __forceinline__ int code(int i) const {
    return scale_ > 0 && i < dim_ ? __float2int_rn(fminf((row_[i] - low_) / scale_, top_)) : 0;
  }

  /// For a format that stores each code minus `bias`.
  __device__ __forceinline__ void store_affine(int bias, Affine* to) const {
    if (lane_id() == 0) *to = {scale_, static_cast<float>(double{low_} + bias * double{scale_})};
  }

 private:
  const float* row_;
  int dim_;
  float top_;
  float low_;
  float scale_;
};

/// Eight signed or unsigned bytes as float16. A byte with 0x64 above it is the float16 for 1024
/// plus that byte, so one subtraction converts two of them.
template <bool kSigned>
__device__ __forceinline__ uint4 widen_integers(uint2 bytes) {
  return widen_bytes(bytes, [](uint32_t word, bool upper) {
    constexpr uint32_t kSigns = kSigned ? 0x80808080 : 0;
    constexpr uint32_t kZeros = 0x64006400 | (kSigns & 0x00FF00FF);
    const uint32_t raised = __byte_perm(word ^ kSigns, 0x64646464, upper ? 0x4342 : 0x4140);
    return bits_as<uint32_t>(__hsub2(bits_as<__half2>(raised), bits_as<__half2>(kZeros)));
  });
}

template <>
struct Codec<Format::kInt8> {
  static constexpr std::optional<Operands> kOperands = Operands::kCodes;

  __device__ __forceinline__ static void encode(const PlaneLayout& plane, const float* row,
                                                std::byte* codes, Affine* affine) {
    const Quantiser quantiser(row, plane.dim, 255);
#pragma unroll 1
    for (int i = lane_id(); i < plane.dim; i += kWarp) {
      codes[i] = static_cast<std::byte>(quantiser.code(i) - 128);
    }
    quantiser.store_affine(128, affine);
  }

  __device__ __forceinline__ static float decode(const std::byte* codes, int i, Affine affine) {
    return fmaf(static_cast<int8_t>(codes[i]), affine.scale, affine.zero);
  }

  __device__ __forceinline__ static uint4 widen(const std::byte* codes, int chunk) {
    return widen_integers<true>(reinterpret_cast<const uint2*>(codes)[chunk]);
  }
};

/// The even element of a pair is in the low half of its byte.
template <>
struct Codec<Format::kInt4> {
  static constexpr std::optional<Operands> kOperands = Operands::kCodes;

  __device__ __forceinline__ static void encode(const PlaneLayout& plane, const float* row,
                                                std::byte* codes, Affine* affine) {
    const Quantiser quantiser(row, plane.dim, 15);
#pragma unroll 1
    for (int i = lane_id(); i < plane.code_bytes; i += kWarp) {
      codes[i] = static_cast<std::byte>(quantiser.code(2 * i) | quantiser.code(2 * i + 1) << 4);
    }
    quantiser.store_affine(0, affine);
  }

  __device__ __forceinline__ static float decode(const std::byte* codes, int i, Affine affine) {
    const int code = static_cast<uint8_t>(codes[i / 2]) >> (i % 2 * 4) & 15;
    return fmaf(static_cast<float>(code), affine.scale, affine.zero);
  }

  __device__ __forceinline__ static uint4 widen(const std::byte* codes, int chunk) {
    const uint32_t word = reinterpret_cast<const uint32_t*>(codes)[chunk];
    const uint32_t even = word & 0x0F0F0F0F;
    const uint32_t odd = word >> 4 & 0x0F0F0F0F;
    return widen_integers<false>({__byte_perm(even, odd, 0x5140), __byte_perm(even, odd, 0x7362)});
  }
};

/// Calls `body` with the `Codec` of `format`, so that the loops inside it hold no switch.
template <class Body>
__device__ __forceinline__ void with_codec(Format format, const Body& body) {
  with_format(format, [&](auto known) { body(Codec<decltype(known)::value>()); });
}

/// What `Codec::decode` needs of one stored row.
struct StoredRow {
  __device__ StoredRow(const PlaneLayout& plane, const std::byte* row, int64_t slot)
      : codes(row),
        affine(plane.affine_bytes > 0
                   ? *reinterpret_cast<const Affine*>(row + plane.to_affine(slot))
                   : Affine{plane.scale, 0}) {}

  const std::byte* codes;
  Affine affine;
};

__device__ __forceinline__ void decode_row(const PlaneLayout& plane, Slot slot, int kv_head,
                                           float* row) {
  const StoredRow stored(plane, plane.codes(slot.page, kv_head, slot.index), slot.index);
  with_codec(plane.format, [&](auto codec) {
    for (int i = lane_id(); i < plane.dim; i += kWarp) {
      row[i] = codec.decode(stored.codes, i, stored.affine);
    }
  });
  __syncwarp();
  unmix(plane, row);
}

/// Overwrites `row`.
__device__ __forceinline__ void encode_row(const PlaneLayout& plane, Slot slot, int kv_head,
                                           float* row) {
  mix(plane, row);
  std::byte* codes = plane.codes(slot.page, kv_head, slot.index);
  auto* affine = reinterpret_cast<Affine*>(codes + plane.to_affine(slot.index));
  with_codec(plane.format, [&](auto codec) { codec.encode(plane, row, codes, affine); });
}

}  // namespace pagedkv::cuda
