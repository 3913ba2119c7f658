// The instructions that CUDA C++ has no names for. The tests replace this file with one that
// implements them from the PTX manual.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace pagedkv::cuda::ptx {

/// The block's dynamic shared memory, aligned to 1024 bytes. Kernels declare no other.
__device__ __forceinline__ std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// cp.async of 8 or 16 bytes, to which both addresses are aligned. Unless `present`, it reads
/// nothing and writes zeros.
template <int kBytes>
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool present) {
  static_assert(kBytes == 8 || kBytes == 16);
  const uint32_t to = shared_address(shared);
  const uint32_t absent = present ? 0 : 1;
  if constexpr (kBytes == 16) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0;"
        "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(to),
        "l"(global), "r"(absent)
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, p; }" ::"r"(
            to),
        "l"(global), "r"(absent)
        : "memory");
  }
}

/// cp.async.commit_group: makes a group of this thread's copies since the last one.
__device__ __forceinline__ void group_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// cp.async.wait_group 1: all of this thread's groups but the last have arrived.
__device__ __forceinline__ void wait_for_earlier_groups() {
  asm volatile("cp.async.wait_group 1;" ::: "memory");
}

/// cp.async.wait_all: this thread's copies have arrived. Other threads see them after a barrier.
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

/// ldmatrix.m8n8.x4.b16: lanes 8i to 8i + 7 name the rows of matrix i, which lands in `to[i]`.
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(shared_row))
               : "memory");
}

/// The same with .trans.
__device__ __forceinline__ void load_transposed(uint32_t (&to)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(shared_row))
               : "memory");
}

/// mma.m16n8k16.row.col with float32 sums: `sums` += a x b, in `__half` or `__nv_bfloat16`.
template <class T>
__device__ __forceinline__ void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
  if constexpr (std::is_same_v<T, __half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

/// (`x` & `mask`) ^ `bits` in one instruction. The compiler takes two when both are constants.
__device__ __forceinline__ uint32_t and_xor(uint32_t x, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(x), "r"(mask), "r"(bits));
  return result;
}

/// cvt.f16x2.e4m3x2 of the two codes in one `half` of `word`, which needs sm_89. CUDA's function
/// for it takes a shift more for the upper half.
__device__ __forceinline__ uint32_t widen_e4m3(uint32_t word, int half) {
  uint32_t pairs[2];
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(word));
  return pairs[half];
}

/// Gives `x`, but keeps the compiler from working out what follows from it ahead of a loop. That
/// would save a few instructions, and take registers that the kernels cannot spare.
__device__ __forceinline__ int unhoisted(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

/// ex2.approx.ftz: within 2 ulp, and 0 where the result would be subnormal.
__device__ __forceinline__ float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// The rest needs sm_90a. A warpgroup is four warps, which all make each call.

#define PAGEDKV_SUMS(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define PAGEDKV_WGMMA(type)                                                                    \
  asm volatile(                                                                                \
      "{ .reg .pred p; setp.ne.b32 p, %37, 0;"                                                 \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                              \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18," \
      " %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"                     \
      " {%32, %33, %34, %35}, %36, p, 1, 1, %38; }"                                            \
      : PAGEDKV_SUMS(0), PAGEDKV_SUMS(1), PAGEDKV_SUMS(2), PAGEDKV_SUMS(3), PAGEDKV_SUMS(4),   \
        PAGEDKV_SUMS(5), PAGEDKV_SUMS(6), PAGEDKV_SUMS(7)                                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "r"(adds ? 1 : 0),        \
        "n"(kTransposed ? 1 : 0)                                                               \
      : "memory")

/// wgmma.m64n64k16 starts `sums` = a x b, plus `sums` if `adds`. A warp holds its 16 rows of `a`,
/// and of eight matrices of `sums`, as it would for mma. `b` lies in shared memory in rows of 128
/// bytes with the 128-byte swizzle. It is K-major, with a row for each of its 64 columns, or if
/// `kTransposed` MN-major, with a row for each of its 16 rows. It begins `offset` bytes into
/// `tile`.
template <class T, bool kTransposed>
__device__ __forceinline__ void start_product(float (*sums)[4], const uint32_t (&a)[4],
                                              const void* tile, int offset, bool adds) {
  // The first three fields count units of 16 bytes. The leading offset would step to the next 64
  // columns, so it is unused at this size.
  constexpr uint32_t kLeadingOffset = 1 << 16;
  constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  // With `offset` added last, all products on a tile share the rest of this work.
  const uint32_t low = shared_address(tile) / 16 + kLeadingOffset + offset / 16;
  const uint64_t descriptor = low | kEightRows | kSwizzle128;
  if constexpr (std::is_same_v<T, __half>) {
    PAGEDKV_WGMMA("f16");
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    PAGEDKV_WGMMA("bf16");
  }
}
#undef PAGEDKV_WGMMA
#undef PAGEDKV_SUMS

/// wgmma.fence: later products see what this thread has written to their registers.
__device__ __forceinline__ void fence_registers() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// fence.proxy.async: after a barrier, products see what this thread has put in shared memory.
__device__ __forceinline__ void fence_shared_memory() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// wgmma.commit_group: makes a group of the products started since the last one.
__device__ __forceinline__ void group_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// wgmma.wait_group: all groups but the last `kPending` are done.
template <int kPending>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a read or a write of `sums` across a fence or a wait beside it.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

/// The same for operands.
template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&words)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+r"(words[i / 4][i % 4])::"memory");
}

}  // namespace pagedkv::cuda::ptx
