// All inline assembly on vectors, which the emulation of AVX-512 replaces. Compiled once for each
// target.
#if defined(PAGEDKV_ASSEMBLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_ASSEMBLY_INL_H
#undef PAGEDKV_ASSEMBLY_INL_H
#else
#define PAGEDKV_ASSEMBLY_INL_H
#endif

#include "backend/cpu/formats/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// Keeps a tile's additions in their order, each in its sum's own register. Left to itself,
/// GCC regroups them and runs out of x86's 16.
template <class V>
HWY_INLINE V in_register(V sum) {
#if HWY_ARCH_X86
  asm volatile("" : "+v"(sum.raw));
#endif
  return sum;
}

/// Adds in place. GCC would otherwise move a tile's sums from one register to another, and spill.
HWY_INLINE VF add_product(VF a, VF b, VF sum) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
#else
  return in_register(hn::MulAdd(a, b, sum));
#endif
}

/// Adds the products of pairs of int16. Highway offers this instruction only with a dozen later
/// extensions, which the first VNNI chips lack.
template <class Words, class Sum>
HWY_INLINE Sum add_pairs_with_vnni(Words a, Words b, Sum sum) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
