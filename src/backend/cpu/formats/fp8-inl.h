// Element traits for the two 8-bit float types. Compiled once for each target.
#if defined(PAGEDKV_FP8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_FP8_INL_H
#undef PAGEDKV_FP8_INL_H
#else
#define PAGEDKV_FP8_INL_H
#endif

#include <cstdint>

#include "backend/cpu/formats/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

// Loads are exact. Stores round to nearest even, turn anything too large (infinity too) into the
// largest finite value, and turn NaN into the code 0x7F. Signs are kept.

using DByte = hn::Rebind<uint8_t, DF>;

/// The codes of `v` in a format with `kMantissa` bits, exponent `kBias` and the given `largest`.
template <int kMantissa, int kBias>
HWY_INLINE hn::Vec<DByte> float8_codes(VF v, float largest) {
  constexpr int kDropped = 23 - kMantissa;
  constexpr uint32_t kLeastNormal = uint32_t{128 - kBias} << 23;
  const VF size = hn::Min(hn::Abs(v), hn::Set(DF(), largest));
  // The power of two at or below `size`; subnormal codes are spaced like the least normal ones.
  const VF least = hn::BitCast(DF(), hn::Set(DU(), kLeastNormal));
  const auto binade = hn::BitCast(DU(), hn::Max(hn::And(size, hn::Inf(DF())), least));
  // Adding a float whose last bit is worth one code makes the hardware round, and leaves the count
  // of codes in the low byte. That byte starts at an even value which cancels float32's bias.
  constexpr uint32_t kRebias = (0U - (kLeastNormal >> kDropped)) & 0xFFU;
  const auto anchor = hn::Add(binade, hn::Set(DU(), (uint32_t{kDropped} << 23) + kRebias));
  const auto steps = hn::BitCast(DU(), hn::Add(size, hn::BitCast(DF(), anchor)));
  const auto code = hn::Add(steps, hn::ShiftRight<kDropped>(binade));
  const auto nan = hn::BitCast(DU(), hn::VecFromMask(DF(), hn::IsNaN(v)));
  const auto sign = hn::ShiftRight<24>(hn::BitCast(DU(), v));
  return hn::TruncateTo(DByte(),
                        hn::BitwiseIfThenElse(hn::Set(DU(), 0x80), sign, hn::Or(code, nan)));
}

struct Float8E4M3 {
  using Bits = uint8_t;
  using DBits = DByte;
  static constexpr float kLargest = 448.0F;
  /// `widen_small` gives the value divided by this, for callers that have a scale to fold it into.
  static constexpr float kSmallBy = 256.0F;

  /// From sign-extended codes to the float16 bits of that smaller value.
  template <class D>
  static HWY_INLINE hn::Vec<D> small_bits(D d, hn::Vec<D> codes) {
    // Shifted into a float16, a code has the right mantissa, subnormals too, and a copy of its sign
    // in the top exponent bit. Adding one code flips that bit for NaN alone, so the exclusive or
    // sets it for NaN and clears it otherwise.
    const auto bits = hn::ShiftLeft<7>(codes);
    return hn::Xor(bits, hn::And(hn::Add(bits, hn::Set(d, 0x80)), hn::Set(d, 0x4000)));
  }
  static HWY_INLINE VF widen_small(hn::Vec<DBits> codes) {
    const hn::RebindToSigned<Float16::DBits> d;
    const auto wide = hn::PromoteTo(d, hn::BitCast(hn::RebindToSigned<DBits>(), codes));
    return Float16::widen(hn::BitCast(Float16::DBits(), small_bits(d, wide)));
  }
  static HWY_INLINE VF widen(hn::Vec<DBits> codes) {
    return hn::Mul(widen_small(codes), hn::Set(DF(), kSmallBy));
  }
  static HWY_INLINE hn::Vec<DBits> narrow(VF v) { return float8_codes<3, 7>(v, kLargest); }
  static HWY_INLINE VF load(const Bits* from) { return widen(hn::LoadU(DBits(), from)); }
  static HWY_INLINE void store(VF v, Bits* to) { hn::StoreU(narrow(v), DBits(), to); }
};

struct Float8E5M2 {
  using Bits = uint8_t;
  using DBits = DByte;
  static constexpr float kLargest = 57344.0F;

  /// A code is the high byte of a float16.
  static HWY_INLINE VF widen(hn::Vec<DBits> codes) {
    return Float16::widen(hn::ShiftLeft<8>(hn::PromoteTo(Float16::DBits(), codes)));
  }
  static HWY_INLINE hn::Vec<DBits> narrow(VF v) { return float8_codes<2, 15>(v, kLargest); }
  static HWY_INLINE VF load(const Bits* from) { return widen(hn::LoadU(DBits(), from)); }
  static HWY_INLINE void store(VF v, Bits* to) { hn::StoreU(narrow(v), DBits(), to); }
};

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
