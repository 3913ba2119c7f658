// Elements in registers. Conversions give the CPU's bits, and so do not use the FP8 instructions,
// which only some chips have and which drop the sign of a NaN.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "pagedkv/tensor.h"

namespace pagedkv::cuda {

/// `kLanes` elements of `kSize` bytes, aligned for the widest loads and stores.
template <int kSize, int kLanes>
struct alignas(kSize* kLanes < 16 ? kSize * kLanes : 16) Unit {
  static constexpr int kBytes = kSize * kLanes;
  using Word =
      std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

  Word words[kBytes / sizeof(Word)];

  [[nodiscard]] __device__ __forceinline__ uint32_t get(int lane) const {
    return (uint32_t{words[lane * kSize / 4]} >> (lane * kSize % 4 * 8)) &
           (0xFFFFFFFFU >> (32 - 8 * kSize));
  }
  /// The lane must be zero beforehand.
  __device__ __forceinline__ void put(int lane, uint32_t bits) {
    words[lane * kSize / 4] |= static_cast<Word>(bits << (lane * kSize % 4 * 8));
  }
};

/// Float32, float16 or bfloat16, as bits.
template <DType kType>
struct WideFloat {
  static constexpr int kSize = kType == DType::kFloat32 ? 4 : 2;

  static __device__ __forceinline__ float widen(uint32_t bits) {
    if constexpr (kType == DType::kFloat16) {
      return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
    } else {
      return __uint_as_float(bits << (32 - 8 * kSize));
    }
  }
  static __device__ __forceinline__ uint32_t narrow(float value) {
    if constexpr (kType == DType::kFloat16) {
      return __half_as_ushort(__float2half_rn(value));
    } else if constexpr (kType == DType::kBFloat16) {
      return __bfloat16_as_ushort(__float2bfloat16_rn(value));
    } else {
      return __float_as_uint(value);
    }
  }
  /// The quiet NaN with the sign and payload of a float16 one.
  static __device__ __forceinline__ uint32_t nan_like(uint32_t half) {
    if constexpr (kType == DType::kFloat16) {
      return half | 0x200U;
    } else {
      return ((half & 0x8000U) << 16 | 0x7FC00000U | (half & 0x3FFU) << 13) >> (32 - 8 * kSize);
    }
  }
};

/// Calls `body` with the trait of `dtype`.
template <class Body>
__device__ __forceinline__ void with_wide_float(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) {
    body(WideFloat<DType::kFloat32>());
  } else if (dtype == DType::kFloat16) {
    body(WideFloat<DType::kFloat16>());
  } else {
    body(WideFloat<DType::kBFloat16>());
  }
}

/// The FP8 code of the magnitude of `value`: rounded to nearest even, saturated, and 0x7F for NaN.
__device__ __forceinline__ uint32_t unsigned_float8(float value, bool e4m3) {
  const uint32_t dropped = e4m3 ? 20 : 21;
  const uint32_t least_normal = (e4m3 ? 121U : 113U) << 23;
  const float size = fminf(fabsf(value), e4m3 ? 448.0F : 57344.0F);
  const uint32_t exponent = __float_as_uint(size) & 0x7F800000U;
  const uint32_t binade = exponent > least_normal ? exponent : least_normal;
  // Adding a float whose last bit is worth one code rounds, and leaves a count of codes.
  const uint32_t anchor = binade + (dropped << 23);
  const uint32_t steps = __float_as_uint(size + __uint_as_float(anchor)) - anchor;
  return value != value ? 0x7FU : steps + ((binade - least_normal) >> dropped);
}

/// An FP8 code times `scale`.
template <class Wide>
__device__ __forceinline__ uint32_t scaled_float8(uint32_t code, bool e4m3, float scale) {
  // As a float16, an E5M2 code has its value, and an E4M3 code shifted by one less has 1/256 of it.
  const uint32_t size = code & 0x7FU;
  const uint32_t half = (code & 0x80U) << 8 | size << (e4m3 ? 7 : 8);
  const float value = WideFloat<DType::kFloat16>::widen(half) * (e4m3 ? 256.0F : 1.0F);
  return size > (e4m3 ? 0x7EU : 0x7CU) ? Wide::nan_like(half | 0x7C00U)
                                       : Wide::narrow(value * scale);
}

}  // namespace pagedkv::cuda
