// In place of the library's, since an emulated vector fits in no register.
#pragma once

#include "backend/cpu/formats/convert-inl.h"

namespace pagedkv::cpu::HWY_NAMESPACE {

template <class V>
V in_register(V sum) {
  return sum;
}

inline VF add_product(VF a, VF b, VF sum) { return hn::MulAdd(a, b, sum); }

template <class Words, class Sum>
Sum add_pairs_with_vnni(Words a, Words b, Sum sum) {
  return {simde_mm512_dpwssd_epi32(sum.raw, a.raw, b.raw)};
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
