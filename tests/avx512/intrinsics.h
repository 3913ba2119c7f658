// AVX-512's intrinsics on a CPU with AVX2: SIMDe's, and the few that it lacks.
#pragma once

#include <immintrin.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

namespace pagedkv::emulated {

template <class To, class From, size_t kLanes, class Vector>
__m512i widen(Vector vector) {
  const auto narrow = std::bit_cast<std::array<From, kLanes>>(vector);
  std::array<To, kLanes> wide{};
  for (size_t i = 0; i < kLanes; ++i) wide[i] = narrow[i];
  return std::bit_cast<__m512i>(wide);
}

template <int kRounding>
__m256i to_float16(__m512 vector) {
  const auto [low, high] = std::bit_cast<std::array<std::array<float, 8>, 2>>(vector);
  return _mm256_set_m128i(_mm256_cvtps_ph(_mm256_loadu_ps(high.data()), kRounding),
                          _mm256_cvtps_ph(_mm256_loadu_ps(low.data()), kRounding));
}

/// The bit of VFPCLASSPS for each kind of number. A negative subnormal is of two kinds.
inline int classes_of(float x) {
  constexpr uint32_t kQuiet = 1U << 22;
  const bool negative = std::signbit(x);
  if (std::isnan(x)) return (std::bit_cast<uint32_t>(x) & kQuiet) != 0 ? 0x01 : 0x80;
  if (x == 0) return negative ? 0x04 : 0x02;
  if (std::isinf(x)) return negative ? 0x10 : 0x08;
  return (std::isnormal(x) ? 0 : 0x20) | (negative ? 0x40 : 0);
}

inline __mmask16 classify(__m512 vector, int wanted) {
  const auto lanes = std::bit_cast<std::array<float, 16>>(vector);
  unsigned mask = 0;
  for (size_t i = 0; i < lanes.size(); ++i) {
    if ((classes_of(lanes[i]) & wanted) != 0) mask |= 1U << i;
  }
  return static_cast<__mmask16>(mask);
}

/// Like the instruction, and unlike SIMDe, it touches no memory that the mask leaves out.
template <class Vector, class Lane>
Vector load_some(uint64_t mask, const void* from) {
  std::array<Lane, sizeof(Vector) / sizeof(Lane)> lanes{};
  for (size_t i = 0; i < lanes.size(); ++i) {
    if ((mask >> i & 1U) != 0)
      std::memcpy(&lanes[i], static_cast<const Lane*>(from) + i, sizeof(Lane));
  }
  return std::bit_cast<Vector>(lanes);
}

inline void store_some(void* to, uint64_t mask, __m512 vector) {
  const auto lanes = std::bit_cast<std::array<float, 16>>(vector);
  for (size_t i = 0; i < lanes.size(); ++i) {
    if ((mask >> i & 1U) != 0) std::memcpy(static_cast<float*>(to) + i, &lanes[i], sizeof(float));
  }
}

inline void stream(void* to, __m512i vector) {
  if (reinterpret_cast<uintptr_t>(to) % sizeof vector != 0)
    std::abort();  // As the CPU would fault.
  std::memcpy(to, &vector, sizeof vector);
}

}  // namespace pagedkv::emulated

// Without optimisation, the compiler's header makes macros of those that take a constant.
#undef _mm512_cvtps_ph
#undef _mm512_fpclass_ps_mask
#undef _mm512_maskz_loadu_ps
#undef _mm512_mask_storeu_ps
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#define _mm512_cvtepi8_epi32 ::pagedkv::emulated::widen<int32_t, int8_t, 16>
#define _mm512_cvtepu8_epi32 ::pagedkv::emulated::widen<int32_t, uint8_t, 16>
#define _mm512_cvtepu8_epi16 ::pagedkv::emulated::widen<int16_t, uint8_t, 32>
#define _mm512_cvtps_ph(vector, rounding) ::pagedkv::emulated::to_float16<rounding>(vector)
#define _mm512_fpclass_ps_mask ::pagedkv::emulated::classify
#define _mm_maskz_loadu_epi8 ::pagedkv::emulated::load_some<__m128i, uint8_t>
#define _mm512_maskz_loadu_ps ::pagedkv::emulated::load_some<__m512, float>
#define _mm512_mask_storeu_ps ::pagedkv::emulated::store_some
#define _mm512_stream_si512 ::pagedkv::emulated::stream
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
