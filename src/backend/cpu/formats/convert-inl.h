// Vectors of float, to and from the element types. Compiled once for each target.
#if defined(PAGEDKV_CONVERT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_CONVERT_INL_H
#undef PAGEDKV_CONVERT_INL_H
#else
#define PAGEDKV_CONVERT_INL_H
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "backend/cpu/highway_config.h"

#include <hwy/highway.h>

#include "pagedkv/tensor.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using DF = hn::CappedTag<float, 16>;
using DI = hn::RebindToSigned<DF>;
using DU = hn::RebindToUnsigned<DF>;
using VF = hn::Vec<DF>;
inline constexpr int64_t kLanes = hn::MaxLanes(DF());

// An element trait names the stored type, and loads and stores one vector of it as float.
// Stores round to nearest even.

struct Float32 {
  using Bits = float;
  static HWY_INLINE VF load(const Bits* from) { return hn::LoadU(DF(), from); }
  static HWY_INLINE void store(VF v, Bits* to) { hn::StoreU(v, DF(), to); }
};

struct Float16 {
  using Bits = uint16_t;
  using DBits = hn::Rebind<Bits, DF>;
  using DHalf = hn::Rebind<hwy::float16_t, DF>;

  static HWY_INLINE VF widen(hn::Vec<DBits> bits) {
    const VF v = hn::PromoteTo(DF(), hn::BitCast(DHalf(), bits));
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64
    return v;
#else
    // Highway's software conversion reads infinity and NaN as numbers from 2^16 up.
    const auto special = hn::Ge(hn::Abs(v), hn::Set(DF(), 65536.0F));
    return hn::IfThenElse(special, hn::Or(v, hn::Inf(DF())), v);
#endif
  }
  static HWY_INLINE VF load(const Bits* from) { return widen(hn::LoadU(DBits(), from)); }
  static HWY_INLINE void store(VF v, Bits* to) {
    hn::StoreU(hn::BitCast(DBits(), hn::DemoteTo(DHalf(), v)), DBits(), to);
  }
};

struct BFloat16 {
  using Bits = uint16_t;
  using DBits = hn::Rebind<Bits, DF>;

  static HWY_INLINE VF load(const Bits* from) {
#if HWY_TARGET == HWY_AVX2
    // One shuffle, where widening and shifting would be two.
    const hn::Repartition<uint8_t, DF> bytes;
    const auto order =
        hn::MulAdd(hn::Iota(DU(), 0), hn::Set(DU(), 0x02020000U), hn::Set(DU(), 0x01008080U));
    const auto both = hn::LoadDup128(bytes, reinterpret_cast<const uint8_t*>(from));
    return hn::BitCast(DF(), hn::TableLookupBytesOr0(both, hn::BitCast(bytes, order)));
#else
    return hn::BitCast(DF(), hn::ShiftLeft<16>(hn::PromoteTo(DU(), hn::LoadU(DBits(), from))));
#endif
  }
  static HWY_INLINE void store(VF v, Bits* to) {
    const auto bits = hn::BitCast(DU(), v);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(DU(), 1));
    const auto rounded = hn::Add(bits, hn::Add(odd, hn::Set(DU(), 0x7FFF)));
    const auto quiet = hn::Or(bits, hn::Set(DU(), 0x400000));
    const auto chosen = hn::IfThenElse(hn::RebindMask(DU(), hn::IsNaN(v)), quiet, rounded);
    hn::StoreU(hn::TruncateTo(DBits(), hn::ShiftRight<16>(chosen)), DBits(), to);
  }
};

/// Calls `body` with the trait of `dtype`, one of the three that attention takes.
template <class Body>
HWY_INLINE void with_element(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) {
    body(Float32());
  } else if (dtype == DType::kFloat16) {
    body(Float16());
  } else {
    body(BFloat16());
  }
}

/// Widens `count` elements that lie `stride` elements apart. Touches nothing outside them.
template <class Element>
HWY_INLINE void load_floats(const void* data, int64_t stride, int64_t count, float* to) {
  const auto* from = static_cast<const typename Element::Bits*>(data);
  int64_t i = 0;
  if (stride == 1) {
    for (; i + kLanes <= count; i += kLanes) Float32::store(Element::load(from + i), to + i);
  }
  for (; i < count; i += kLanes) {
    const int64_t lanes = HWY_MIN(kLanes, count - i);
    typename Element::Bits gathered[kLanes] = {};
    for (int64_t j = 0; j < lanes; ++j) gathered[j] = from[(i + j) * stride];
    hn::StoreN(Element::load(gathered), DF(), to + i, static_cast<size_t>(lanes));
  }
}

/// The reverse of `load_floats`.
template <class Element>
HWY_INLINE void store_floats(const float* from, int64_t count, void* data, int64_t stride) {
  auto* to = static_cast<typename Element::Bits*>(data);
  int64_t i = 0;
  if (stride == 1) {
    for (; i + kLanes <= count; i += kLanes) Element::store(Float32::load(from + i), to + i);
  }
  for (; i < count; i += kLanes) {
    const int64_t lanes = HWY_MIN(kLanes, count - i);
    typename Element::Bits narrowed[kLanes];
    Element::store(hn::LoadN(DF(), from + i, static_cast<size_t>(lanes)), narrowed);
    for (int64_t j = 0; j < lanes; ++j) to[(i + j) * stride] = narrowed[j];
  }
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
