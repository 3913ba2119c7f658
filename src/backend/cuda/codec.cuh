// The codec of each storage format. No other file of the CUDA back end names a format.
//
// A `Codec` has:
// - `encode(plane, row, codes, affine)`, with which a whole warp stores a row of floats;
// - `decode(codes, i, affine)`, which gives element `i` of a stored row. In a format without an
//   `Affine`, `affine.scale` is the plane's scale;
// - `kOperands`, what the tensor cores multiply for this format, if they can take it at all;
// - `kPerHalf`, `kCentre` and `widen(word, i)`, if `kOperands` is `kCodes` or `kFloat16`. Each half
//   of a word holds `kPerHalf` codes. `widen` gives code `i` of both halves, less `kCentre`,
//   exactly as a pair of float16. Tensor cores truncate their sums, so codes that all have one sign
//   would make a long sum drift.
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
  static constexpr int kPerHalf = 1;
  static constexpr int kCentre = 0;

  __device__ __forceinline__ static uint32_t widen(uint32_t word, int /*i*/) { return word; }
};

template <>
struct Codec<Format::kBFloat16> : FloatCodec<DType::kBFloat16, __nv_bfloat16> {
  static constexpr std::optional<Operands> kOperands = Operands::kBFloat16;
};

template <__nv_fp8_interpretation_t kType>
struct Float8Codec {
  static constexpr std::optional<Operands> kOperands = Operands::kCodes;
  static constexpr int kPerHalf = 2;
  static constexpr int kCentre = 0;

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
  /// Does the work of `widen` with an instruction that needs sm_89.
  __device__ __forceinline__ static uint32_t convert(uint32_t word, int i) {
    return ptx::widen_e4m3(__byte_perm(word, 0, 0x3120), i);
  }

  __device__ __forceinline__ static uint32_t widen(uint32_t word, int i) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    return convert(word, i);
#else
    // Older chips have no such instruction, and CUDA's stand-in has a loop for each code. With its
    // exponent and fraction in those of a float16, a code is worth 2^-8 of its value. Only NaN has
    // all seven bits set, so only there does adding 1 carry into the top bit of the exponent.
    const uint32_t upper = word << 8 * (1 - i);
    const uint32_t magnitudes = upper >> 1 & 0x3F803F80;
    const uint32_t small =
        (upper & 0x80008000) | magnitudes | ((magnitudes + 0x800080) & 0x40004000);
    return bits_as<uint32_t>(__hmul2(bits_as<__half2>(small), __float2half2_rn(256)));
#endif
  }
};

template <>
struct Codec<Format::kFloat8E5M2> : Float8Codec<__NV_E5M2> {
  /// An E5M2 code is the upper byte of the float16 with its value.
  __device__ __forceinline__ static uint32_t widen(uint32_t word, int i) {
    return __byte_perm(word, 0, i == 0 ? 0x2404 : 0x3414);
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

/// Converts the bits that `mask` picks from each half of `word`. `zero` is a float16 in which the
/// lowest of those bits is worth 1, so it becomes `zero` plus a code once the code is put there.
/// `signs` flips the codes' top bits on the way, and `centre` is subtracted along with `zero`.
__device__ __forceinline__ uint32_t widen_bits(uint32_t word, uint32_t mask, uint32_t zero,
                                               uint32_t signs, uint32_t centre) {
  constexpr uint32_t kBoth = 0x10001;
  const uint32_t raised = ptx::and_xor(word, mask * kBoth, (zero | signs) * kBoth);
  return bits_as<uint32_t>(
      __hsub2(bits_as<__half2>(raised), bits_as<__half2>((zero | centre) * kBoth)));
}

/// The bits of the float16 numbers 1024 and 64, in which bit 0 and bit 4 are worth 1.
inline constexpr uint32_t kOneAtBit0 = 0x6400;
inline constexpr uint32_t kOneAtBit4 = 0x5400;

template <>
struct Codec<Format::kInt8> {
  static constexpr std::optional<Operands> kOperands = Operands::kCodes;
  static constexpr int kPerHalf = 2;
  static constexpr int kCentre = 0;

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

  __device__ __forceinline__ static uint32_t widen(uint32_t word, int i) {
    return widen_bits(word >> 8 * i, 0xFF, kOneAtBit0, 0x80, 0x80);
  }
};

/// The even element of a pair is in the low half of its byte.
template <>
struct Codec<Format::kInt4> {
  static constexpr std::optional<Operands> kOperands = Operands::kCodes;
  static constexpr int kPerHalf = 4;
  static constexpr int kCentre = 8;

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

  __device__ __forceinline__ static uint32_t widen(uint32_t word, int i) {
    const int bit = i % 2 * 4;
    return widen_bits(word >> i / 2 * 8, 15U << bit, bit == 0 ? kOneAtBit0 : kOneAtBit4, 0,
                      uint32_t{kCentre} << bit);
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
