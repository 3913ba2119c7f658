// The trait of each storage format: how a tile loads a panel of it, and multiplies that.
// Compiled once for each target.
#if defined(PAGEDKV_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_FORMATS_INL_H
#undef PAGEDKV_FORMATS_INL_H
#else
#define PAGEDKV_FORMATS_INL_H
#endif

#include <cstddef>
#include <cstdint>

#include "backend/cpu/convert-inl.h"
#include "backend/cpu/fp8-inl.h"
#include "model/model.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// The keys, or value channels, that a tile takes at once.
inline constexpr int64_t kPanel = 2 * kLanes;

/// E4M3 without its last multiplication. `unit_of` makes up for it.
struct SmallE4M3 {
  using Bits = uint8_t;
  static HWY_INLINE VF load(const Bits* from) {
    return Float8E4M3::widen_small(hn::LoadU(DByte(), from));
  }
};

/// What attention must multiply by, since it loads a plane's elements unscaled.
HWY_INLINE float unit_of(const Plane& plane) {
  return plane.scale * (plane.format == Format::kFloat8E4M3 ? Float8E4M3::kSmallBy : 1);
}

/// Calls `body` with the element trait of a float format, `E4M3` standing for that one.
template <class E4M3, class Body>
HWY_INLINE void with_float_format(Format format, const Body& body) {
  if (format == Format::kFloat32) return body(Float32());
  if (format == Format::kFloat16) return body(Float16());
  if (format == Format::kBFloat16) return body(BFloat16());
  if (format == Format::kFloat8E4M3) return body(E4M3());
  body(Float8E5M2());
}

/// Keeps a tile's integer additions in their order, each in its sum's own register. Left to itself,
/// GCC regroups them and runs out of x86's 16.
template <class V>
HWY_INLINE V in_register(V sum) {
#if HWY_ARCH_X86
  asm volatile("" : "+v"(sum.raw));
#endif
  return sum;
}

/// Float operands: A is float, and a row of B is one element for each lane.
template <class Element>
struct FloatTile {
  using Vector = VF;
  using Sum = VF;
  static constexpr bool kInteger = false;
  static constexpr bool kTakesHalfPanels = true;
  static constexpr int kSumRegisters = 1;
  static constexpr int kStepsPerRow = 1;
  static constexpr int64_t kVectorBytes = kLanes * sizeof(typename Element::Bits);

  static HWY_INLINE Vector load(const std::byte* panel, int half, int /*step*/) {
    return Element::load(reinterpret_cast<const typename Element::Bits*>(panel) + half * kLanes);
  }
  static HWY_INLINE Vector broadcast(const float* a) { return hn::Set(DF(), *a); }
  static HWY_INLINE Sum zero() { return hn::Zero(DF()); }
  static HWY_INLINE Sum add_product(Vector a, Vector b, Sum sum) { return hn::MulAdd(a, b, sum); }
  static HWY_INLINE VF result(const Sum* panel, int half) { return panel[half]; }
};

using DWords = hn::Repartition<int16_t, DF>;

/// A whole panel of FP8 is widened to float16 at once, which halves the integer work.
template <bool kE4M3>
struct Float8Tile : FloatTile<Float8E5M2> {
  static constexpr bool kTakesHalfPanels = false;
  static HWY_INLINE Vector load(const std::byte* panel, int half, int /*step*/) {
    const DWords d;
    const auto codes = hn::PromoteTo(
        d, hn::LoadU(hn::Rebind<int8_t, DWords>(), reinterpret_cast<const int8_t*>(panel)));
    const auto bits = kE4M3 ? Float8E4M3::small_bits(d, codes) : hn::ShiftLeft<8>(codes);
    const hn::Half<DWords> dh;
    const auto part = half == 0 ? hn::LowerHalf(dh, bits) : hn::UpperHalf(dh, bits);
    return Float16::widen(hn::BitCast(Float16::DBits(), part));
  }
};

/// Integer operands: each float of A is really two int16, and each lane of B holds the two codes
/// that they meet. `kVnni`: the CPU has the fused instruction.
template <bool kVnni>
struct IntegerTile {
  using Vector = hn::Vec<DWords>;
  struct Sum {
    hn::Vec<DI> first;
    hn::Vec<DI> second;  // Used only on Arm.
  };
  static constexpr bool kInteger = true;
  static constexpr bool kTakesHalfPanels = false;
  static constexpr int kSumRegisters = HWY_ARCH_X86 ? 1 : 2;
  static constexpr int kStepsPerRow = 1;

  static HWY_INLINE Vector broadcast(const float* a) {
    return hn::BitCast(DWords(), hn::Set(DF(), *a));
  }
  static HWY_INLINE Sum zero() { return {hn::Zero(DI()), hn::Zero(DI())}; }
  static HWY_INLINE Sum add_product(Vector a, Vector b, Sum sum) {
#if HWY_TARGET == HWY_AVX3
    if constexpr (kVnni) {
      // Highway offers this only with a dozen later extensions, which the first VNNI chips lack.
      asm("vpdpwssd %2, %1, %0" : "+v"(sum.first.raw) : "v"(a.raw), "v"(b.raw));
      return sum;
    }
#endif
    sum.first = in_register(hn::ReorderWidenMulAccumulate(DI(), a, b, sum.first, sum.second));
    return sum;
  }
  static HWY_INLINE VF result(const Sum* panel, int half) {
    return hn::ConvertTo(DF(), hn::RearrangeToOddPlusEven(panel[half].first, panel[half].second));
  }

 protected:
  template <class Byte>
  static HWY_INLINE Vector widen(const std::byte* from) {
    return hn::PromoteTo(
        DWords(), hn::LoadU(hn::Rebind<Byte, DWords>(), reinterpret_cast<const Byte*>(from)));
  }
  static HWY_INLINE Vector nibbles(const std::byte* from, int high) {
    const Vector bytes = widen<uint8_t>(from);
    return high != 0 ? hn::ShiftRight<4>(bytes) : hn::And(bytes, hn::Set(DWords(), 0xF));
  }
};

template <bool kVnni>
struct Int8Tile : IntegerTile<kVnni> {
  static constexpr int64_t kVectorBytes = 2 * kLanes;
  static HWY_INLINE hn::Vec<DWords> load(const std::byte* panel, int half, int /*step*/) {
    return Int8Tile::template widen<int8_t>(panel + half * kVectorBytes);
  }
};

/// A lane's two bytes hold four channels of one key: two steps, channels 0 and 2 and then 1 and 3.
template <bool kVnni>
struct Int4KeyTile : IntegerTile<kVnni> {
  static constexpr int kStepsPerRow = 2;
  static constexpr int64_t kVectorBytes = kLanes;
  static HWY_INLINE hn::Vec<DWords> load(const std::byte* panel, int half, int step) {
    return Int4KeyTile::nibbles(panel + half * 2 * kLanes, step);
  }
};

/// A lane's two bytes hold two channels of two values, so the halves of a panel are its even and
/// its odd channels. No byte is shared between tokens, which different threads may write.
template <bool kVnni>
struct Int4ValueTile : IntegerTile<kVnni> {
  using Base = IntegerTile<kVnni>;
  static constexpr int64_t kVectorBytes = kLanes;
  static HWY_INLINE hn::Vec<DWords> load(const std::byte* panel, int half, int /*step*/) {
    return Base::nibbles(panel, half);
  }
  static HWY_INLINE VF result(const typename Base::Sum* panel, int half) {
    const VF even = Base::result(panel, 0);
    const VF odd = Base::result(panel, 1);
    return half == 0 ? hn::InterleaveWholeLower(DF(), even, odd)
                     : hn::InterleaveWholeUpper(DF(), even, odd);
  }
};

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
