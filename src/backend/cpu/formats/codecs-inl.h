// The codec of each storage format on the CPU: all that differs between two formats of one
// `FormatKind`. Compiled once for each target.
#if defined(PAGEDKV_CODECS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_CODECS_INL_H
#undef PAGEDKV_CODECS_INL_H
#else
#define PAGEDKV_CODECS_INL_H
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "backend/cpu/formats/fp8-inl.h"
#include "backend/cpu/formats/quantize-inl.h"
#include "backend/cpu/formats/tile_traits-inl.h"
#include "base/format.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// Each format has one, reached through `with_format`. No function touches a byte outside its row.
/// - `encode(from, dim, row)` stores a row's codes and then its `Affine`. It may overwrite `from`.
/// - `decode(codes, affine, dim, to)` is the reverse. Only an integer format reads `affine`.
/// - `stage` decodes for attention, and `KeyTile` and `ValueTile` let the micro-kernel read pages
///   in place. To save a multiplication, these three give each element divided by `kUnit`.
/// - `Staged`, which only a float format has, is the element trait that `stage` loads with.
/// - `order_query(row, dim)` puts a query's channels in the order in which `KeyTile` loads them.
template <Format kFormat>
struct Codec;

/// Attention loads `Element` as `Loaded`, which may leave out a constant factor.
template <class Element, class Loaded = Element, class Tile = FloatTile<Loaded>>
struct FloatCodec {
  using Staged = Loaded;
  static constexpr float kUnit = 1;
  template <bool kVnni>
  using KeyTile = Tile;
  template <bool kVnni>
  using ValueTile = Tile;

  static HWY_INLINE void encode(const float* from, int64_t dim, std::byte* row) {
    store_floats<Element>(from, dim, row, 1);
  }
  static HWY_INLINE void decode(const std::byte* codes, const std::byte* /*affine*/, int64_t dim,
                                float* to) {
    load_floats<Element>(codes, 1, dim, to);
  }
  static HWY_INLINE void stage(const std::byte* codes, const std::byte* /*affine*/, int64_t dim,
                               float* to) {
    load_floats<Loaded>(codes, 1, dim, to);
  }
  static void order_query(float* /*row*/, int64_t /*dim*/) {}
};

template <>
struct Codec<Format::kFloat32> : FloatCodec<Float32> {};
template <>
struct Codec<Format::kFloat16> : FloatCodec<Float16> {};

/// The halves of a panel are its even and its odd elements, which need no shuffle to widen.
struct BFloat16Tile : FloatTile<BFloat16> {
  static HWY_INLINE Vector load(const std::byte* panel, int half, int /*step*/) {
    const hn::Repartition<uint16_t, DF> d;
    const auto pairs = hn::BitCast(DU(), hn::LoadU(d, reinterpret_cast<const uint16_t*>(panel)));
    return hn::BitCast(
        DF(), half == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(DU(), 0xFFFF0000U)));
  }
  static HWY_INLINE VF result(const Sum* panel, int half) {
    return interleaved(panel[0], panel[1], half);
  }
};

template <>
struct Codec<Format::kBFloat16> : FloatCodec<BFloat16, BFloat16, BFloat16Tile> {};

/// A whole panel of FP8 is widened to float16 at once, which halves the integer work.
template <bool kE4M3>
struct Float8Tile : FloatTile<Float8E5M2> {
  using HalfPanel = void;
  static constexpr bool kDense = true;
  static constexpr bool kBuffered = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3;

  static HWY_INLINE hn::Vec<DWords> widen(const std::byte* panel) {
#if HWY_TARGET == HWY_AVX2
    if constexpr (!kE4M3) {  // One shuffle, where widening and shifting would be two.
      const hn::Repartition<uint8_t, DF> bytes;
      const auto order = hn::Or(hn::ShiftLeft<8>(hn::Iota(DWords(), 0)), hn::Set(DWords(), 0x80));
      const auto both = hn::LoadDup128(bytes, reinterpret_cast<const uint8_t*>(panel));
      return hn::BitCast(DWords(), hn::TableLookupBytesOr0(both, hn::BitCast(bytes, order)));
    }
#endif
    const auto codes = IntegerTile<false>::widen<int8_t>(panel);
    return kE4M3 ? Float8E4M3::small_bits(DWords(), codes) : hn::ShiftLeft<8>(codes);
  }
  static HWY_INLINE Vector load(const std::byte* panel, int half, int /*step*/) {
    const hn::Half<DWords> d;
    const auto part = half == 0 ? hn::LowerHalf(d, widen(panel)) : hn::UpperHalf(d, widen(panel));
    return Float16::widen(hn::BitCast(Float16::DBits(), part));
  }
};

/// E4M3 without its last multiplication. `kUnit` makes up for it.
struct SmallE4M3 {
  using Bits = uint8_t;
  static HWY_INLINE VF load(const Bits* from) {
    return Float8E4M3::widen_small(hn::LoadU(DByte(), from));
  }
};

template <>
struct Codec<Format::kFloat8E4M3> : FloatCodec<Float8E4M3, SmallE4M3, Float8Tile<true>> {
  static constexpr float kUnit = Float8E4M3::kSmallBy;
};
template <>
struct Codec<Format::kFloat8E5M2> : FloatCodec<Float8E5M2, Float8E5M2, Float8Tile<false>> {};

template <bool kVnni>
struct Int8Tile : IntegerTile<kVnni> {
  static constexpr int64_t kVectorBytes = 2 * kLanes;
  static HWY_INLINE hn::Vec<DWords> load(const std::byte* panel, int half, int /*step*/) {
    return Int8Tile::template widen<int8_t>(panel + half * kVectorBytes);
  }
};

template <>
struct Codec<Format::kInt8> {
  static constexpr float kUnit = 1;
  template <bool kVnni>
  using KeyTile = Int8Tile<kVnni>;
  template <bool kVnni>
  using ValueTile = Int8Tile<kVnni>;

  static void encode(float* from, int64_t dim, std::byte* row) {
    const Affine affine = quantize(from, dim, -128, 255);
    std::memcpy(row, from, dim);
    std::memcpy(row + dim, &affine, sizeof affine);
  }
  static HWY_INLINE void decode(const std::byte* row, const std::byte* affine, int64_t dim,
                                float* to) {
    const Dequantizer value(affine);
    const hn::Rebind<int8_t, DF> bytes;
    const auto* codes = reinterpret_cast<const int8_t*>(row);
    int64_t i = 0;
    for (; i + kLanes <= dim; i += kLanes) {
      hn::StoreU(value(hn::PromoteTo(DI(), hn::LoadU(bytes, codes + i))), DF(), to + i);
    }
    if (i == dim) return;
    const auto left = static_cast<size_t>(dim - i);
    hn::StoreN(value(hn::PromoteTo(DI(), hn::LoadN(bytes, codes + i, left))), DF(), to + i, left);
  }
  static HWY_INLINE void stage(auto... arguments) { decode(arguments...); }
  static void order_query(float* /*row*/, int64_t /*dim*/) {}
};

HWY_INLINE hn::Vec<DWords> nibbles(const std::byte* from, int high) {
  const auto bytes = IntegerTile<false>::widen<uint8_t>(from);
  return high != 0 ? hn::ShiftRight<4>(bytes) : hn::And(bytes, hn::Set(DWords(), 0xF));
}

/// A lane's two bytes hold four channels of one key: two steps, channels 0 and 2 and then 1 and 3.
template <bool kVnni>
struct Int4KeyTile : IntegerTile<kVnni> {
  static constexpr int kStepsPerRow = 2;
  static constexpr int64_t kVectorBytes = kLanes;
  static HWY_INLINE hn::Vec<DWords> load(const std::byte* panel, int half, int step) {
    return nibbles(panel + half * 2 * kLanes, step);
  }
};

/// A lane's two bytes hold two channels of two values, so the halves of a panel are its even and
/// its odd channels. No byte is shared between tokens, which different threads may write.
template <bool kVnni>
struct Int4ValueTile : IntegerTile<kVnni> {
  using Base = IntegerTile<kVnni>;
  static constexpr int64_t kVectorBytes = kLanes;
  static HWY_INLINE hn::Vec<DWords> load(const std::byte* panel, int half, int /*step*/) {
    return nibbles(panel, half);
  }
  static HWY_INLINE VF result(const typename Base::Sum* panel, int half) {
    return interleaved(Base::result(panel, 0), Base::result(panel, 1), half);
  }
};

template <>
struct Codec<Format::kInt4> {
  static constexpr float kUnit = 1;
  template <bool kVnni>
  using KeyTile = Int4KeyTile<kVnni>;
  template <bool kVnni>
  using ValueTile = Int4ValueTile<kVnni>;

  static void encode(float* from, int64_t dim, std::byte* row) {
    const Affine affine = quantize(from, dim, 0, 15);
    const auto* codes = reinterpret_cast<const int8_t*>(from);
    for (int64_t i = 0; i < dim / 2; ++i) {
      row[i] = static_cast<std::byte>(codes[2 * i] | codes[2 * i + 1] << 4);
    }
    if (dim % 2 != 0) row[dim / 2] = static_cast<std::byte>(codes[dim - 1]);
    std::memcpy(row + (dim + 1) / 2, &affine, sizeof affine);
  }
  static HWY_INLINE void decode(const std::byte* row, const std::byte* affine, int64_t dim,
                                float* to) {
    const Dequantizer value(affine);
    const auto decode_panel = [&](const void* codes, float* panel) HWY_ATTR {
      const auto both = hn::PromoteTo(DI(), hn::LoadU(DByte(), static_cast<const uint8_t*>(codes)));
      hn::StoreInterleaved2(value(hn::And(both, hn::Set(DI(), 0xF))),
                            value(hn::ShiftRight<4>(both)), DF(), panel);
    };
    int64_t i = 0;
    for (; i + kPanel <= dim; i += kPanel) decode_panel(row + i / 2, to + i);
    if (i == dim) return;
    uint8_t codes[kLanes] = {};
    float panel[kPanel];
    std::memcpy(codes, row + i / 2, (dim - i + 1) / 2);
    decode_panel(codes, panel);
    std::copy_n(panel, dim - i, to + i);
  }
  static HWY_INLINE void stage(auto... arguments) { decode(arguments...); }
  static void order_query(float* row, int64_t dim) {
    for (int64_t i = 0; i < dim; i += 4) std::swap(row[i + 1], row[i + 2]);
  }
};

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
