// Takes the place of the back end's file of the same name.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "../../grid.h"
#include "../../instructions.h"

namespace pagedkv::cuda::ptx {

inline std::byte* shared_memory() { return emulator::block_shared_memory().data(); }

template <int kBytes>
void copy_async(void* shared, const void* global, bool present) {
  static_assert(kBytes == 8 || kBytes == 16);
  emulator::copy_async(shared, global, kBytes, present);
}

inline void group_copies() { emulator::group_copies(); }
inline void wait_for_earlier_groups() { emulator::wait_for_earlier_groups(); }
inline void wait_for_copies() { emulator::wait_for_copies(); }

inline void load_matrices(uint32_t (&to)[4], const void* shared_row) {
  emulator::load_matrices(to, shared_row, /*transposed=*/false);
}

inline void load_transposed(uint32_t (&to)[4], const void* shared_row) {
  emulator::load_matrices(to, shared_row, /*transposed=*/true);
}

template <class T>
void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  static_assert(std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>);
  emulator::multiply_add(sums, a, b0, b1, std::is_same_v<T, __nv_bfloat16>);
}

inline uint32_t and_xor(uint32_t x, uint32_t mask, uint32_t bits) { return (x & mask) ^ bits; }

inline uint32_t widen_e4m3(uint32_t word, int half) {
  const auto codes = static_cast<uint16_t>(word >> 16 * half);
  const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3);
  return pair.x | uint32_t{pair.y} << 16;
}

inline int unhoisted(int x) { return x; }

inline float exp2(float x) {
  const float result = std::exp2(x);
  return result < std::numeric_limits<float>::min() ? 0 : result;
}

template <class T, bool kTransposed>
void start_product(float (*sums)[4], const uint32_t (&a)[4], const void* tile, int offset,
                   bool adds) {
  static_assert(std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>);
  emulator::start_product(sums, a, static_cast<const std::byte*>(tile) + offset, adds, kTransposed,
                          std::is_same_v<T, __nv_bfloat16>);
}

inline void group_products() { emulator::group_products(); }

template <int kPending>
void wait_for_products() {
  static_assert(kPending == 0 || kPending == 1);
  emulator::wait_for_products(kPending == 0);
}

// The emulation has no reordering for these to prevent.
inline void fence_registers() {}
inline void fence_shared_memory() {}
inline void pin(auto& /*registers*/) {}

}  // namespace pagedkv::cuda::ptx
