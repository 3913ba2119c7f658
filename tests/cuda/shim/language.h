// What nvcc adds to C++. The build puts this at the top of every kernel source.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>  // It has `__noinline__` in an attribute, so it precedes the macro.
#include <numbers>
#include <type_traits>

#include "grid.h"
#include "instructions.h"
#include "launch.h"

#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#undef __shared__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__
#define __shared__ only_dynamic_shared_memory_is_emulated
#define cudaLaunchKernelEx ::pagedkv::emulator::launch

using pagedkv::emulator::blockDim;
using pagedkv::emulator::blockIdx;
using pagedkv::emulator::gridDim;
using pagedkv::emulator::threadIdx;

template <class Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params), cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}

inline void __syncthreads(int line = __builtin_LINE()) {
  pagedkv::emulator::block_barrier(line, false);
}

inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return pagedkv::emulator::block_barrier(line, vote != 0);
}

inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return __syncthreads_count(vote, line) > 0 ? 1 : 0;
}

inline void __syncwarp(unsigned mask = 0xFFFFFFFF) { pagedkv::emulator::warp_barrier(mask); }

#define PAGEDKV_SHUFFLE(name, mode)                                               \
  template <class T>                                                              \
  T name(unsigned mask, T value, int operand, int width = 32) {                   \
    static_assert(sizeof(T) <= sizeof(uint64_t));                                 \
    uint64_t bits = 0;                                                            \
    std::memcpy(&bits, &value, sizeof value);                                     \
    bits = shuffle(pagedkv::emulator::Shuffle::mode, mask, bits, operand, width); \
    std::memcpy(static_cast<void*>(&value), &bits, sizeof value);                 \
    return value;                                                                 \
  }
PAGEDKV_SHUFFLE(__shfl_sync, kIndex)
PAGEDKV_SHUFFLE(__shfl_up_sync, kUp)
PAGEDKV_SHUFFLE(__shfl_down_sync, kDown)
PAGEDKV_SHUFFLE(__shfl_xor_sync, kButterfly)
#undef PAGEDKV_SHUFFLE

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return pagedkv::emulator::ballot(mask, vote != 0);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0 ? 1 : 0; }
inline int __all_sync(unsigned mask, int vote) { return 1 - __any_sync(mask, vote == 0 ? 1 : 0); }

inline unsigned __reduce_or_sync(unsigned mask, unsigned bits) {
  return pagedkv::emulator::reduce_or(mask, bits);
}

// As on a GPU, atomics order nothing else.
template <class T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  __atomic_compare_exchange_n(address, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

template <class T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  return __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
}

template <class T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  return __atomic_exchange_n(address, value, __ATOMIC_RELAXED);
}

inline void __threadfence_system() {}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<unsigned>(bits)); }

inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }

inline int __float2int_rn(float x) {
  if (std::isnan(x)) return 0;
  return static_cast<int>(std::clamp<double>(std::nearbyint(x), INT32_MIN, INT32_MAX));
}

inline void sincospif(float x, float* sine, float* cosine) {
  const double angle = std::remainder(double{x}, 2.0) * std::numbers::pi;
  *sine = static_cast<float>(std::sin(angle));
  *cosine = static_cast<float>(std::cos(angle));
}

// Both of one type, as mixing them is ambiguous or surprising under nvcc.
template <class T>
T min(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) return std::fmin(a, b);
  return std::min(a, b);
}

template <class T>
T max(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) return std::fmax(a, b);
  return std::max(a, b);
}

using std::isfinite;
using std::isinf;
using std::isnan;
