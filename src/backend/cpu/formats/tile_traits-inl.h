// How a tile loads a panel of floats or of codes, and multiplies it. A format's codec builds its
// own tile on these. Compiled once for each target.
#if defined(PAGEDKV_TILE_TRAITS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_TILE_TRAITS_INL_H
#undef PAGEDKV_TILE_TRAITS_INL_H
#else
#define PAGEDKV_TILE_TRAITS_INL_H
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "backend/cpu/formats/assembly-inl.h"
#include "backend/cpu/formats/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// The keys, or value channels, that a tile takes at once.
inline constexpr int64_t kPanel = 2 * kLanes;

inline constexpr int kRegisters = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 32 : 16;

/// The most rows in a tile: 6 x 2 vectors of sums, 2 of B and 2 broadcasts fill 16 registers.
inline constexpr int kTileRows = 6;

/// One half of the panel whose even and odd elements these are.
HWY_INLINE VF interleaved(VF even, VF odd, int half) {
  return half == 0 ? hn::InterleaveWholeLower(DF(), even, odd)
                   : hn::InterleaveWholeUpper(DF(), even, odd);
}

/// Float operands: A is float, and a row of B is one element for each lane.
template <class Element>
struct FloatTile {
  using Factor = float;  // An element of A.
  using Vector = VF;
  using Sum = VF;
  static constexpr bool kInteger = false;
  using HalfPanel = FloatTile;           // The trait for a single vector, or void if there is none.
  static constexpr bool kDense = false;  // The rows of a panel always follow one another.
  static constexpr bool kBuffered = false;  // It has a `widen` to float16, to be used ahead.
  static constexpr int kSumRegisters = 1;
  static constexpr int kStepsPerRow = 1;
  static constexpr int64_t kVectorBytes = kLanes * sizeof(typename Element::Bits);

  static HWY_INLINE Vector load(const std::byte* panel, int half, int /*step*/) {
    return Element::load(reinterpret_cast<const typename Element::Bits*>(panel) + half * kLanes);
  }
  static HWY_INLINE Vector broadcast(const Factor* a) { return hn::Set(DF(), *a); }
  static HWY_INLINE Sum zero() { return hn::Zero(DF()); }
  template <int kCount>
  static HWY_INLINE void add_products(Vector a, const Vector (&b)[kCount], Sum (&sums)[kCount]) {
    for (int i = 0; i < kCount; ++i) sums[i] = add_product(a, b[i], sums[i]);
  }
  static HWY_INLINE VF result(const Sum* panel, int half) { return panel[half]; }
};

using DWords = hn::Repartition<int16_t, DF>;

/// Integer operands: each element of A is two int16, and each lane of B holds the two codes
/// that they meet. `kVnni`: the CPU has the fused instruction.
template <bool kVnni>
struct IntegerTile {
  using Factor = int16_t[2];
  using Vector = hn::Vec<DWords>;
  struct Sum {
    hn::Vec<DI> first;
    hn::Vec<DI> second;  // Used only on Arm.
  };
  static constexpr bool kInteger = true;
  using HalfPanel = void;
  static constexpr bool kDense = true;
  static constexpr bool kBuffered = false;
  static constexpr int kSumRegisters = HWY_ARCH_X86 ? 1 : 2;
  static constexpr int kStepsPerRow = 1;

  static HWY_INLINE Vector broadcast(const Factor* a) {
    float pair = 0;  // Every instruction set can broadcast a float straight from memory.
    std::memcpy(&pair, a, sizeof pair);
    return hn::BitCast(DWords(), hn::Set(DF(), pair));
  }
  static HWY_INLINE Sum zero() { return {hn::Zero(DI()), hn::Zero(DI())}; }
  template <int kCount>
  static HWY_INLINE void add_products(Vector a, const Vector (&b)[kCount], Sum (&sums)[kCount]) {
    for (int i = 0; i < kCount; i += 2) {
      Sum& even = sums[i];
      Sum& odd = sums[i + 1];
#if HWY_ARCH_X86
      if constexpr (kVnni) {
        even.first = add_pairs_with_vnni(a, b[i], even.first);
        odd.first = add_pairs_with_vnni(a, b[i + 1], odd.first);
      } else {
        // Two multiplications and then two additions spread best over the vector units.
        const auto first = in_register(hn::WidenMulPairwiseAdd(DI(), a, b[i]));
        const auto second = in_register(hn::WidenMulPairwiseAdd(DI(), a, b[i + 1]));
        even.first = in_register(hn::Add(even.first, first));
        odd.first = in_register(hn::Add(odd.first, second));
      }
#else
      even.first = hn::ReorderWidenMulAccumulate(DI(), a, b[i], even.first, even.second);
      odd.first = hn::ReorderWidenMulAccumulate(DI(), a, b[i + 1], odd.first, odd.second);
#endif
    }
  }
  static HWY_INLINE VF result(const Sum* panel, int half) {
    return hn::ConvertTo(DF(), hn::RearrangeToOddPlusEven(panel[half].first, panel[half].second));
  }

  template <class Byte>
  static HWY_INLINE Vector widen(const std::byte* from) {
    return hn::PromoteTo(
        DWords(), hn::LoadU(hn::Rebind<Byte, DWords>(), reinterpret_cast<const Byte*>(from)));
  }
};

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
