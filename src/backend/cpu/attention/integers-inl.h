// Rounding queries and weights to the int16 that meet the codes of an integer format in a dot
// product. Compiled once for each target.
#if defined(PAGEDKV_INTEGERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_INTEGERS_INL_H
#undef PAGEDKV_INTEGERS_INL_H
#else
#define PAGEDKV_INTEGERS_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cpu/attention/key_blocks.h"
#include "backend/cpu/attention/tiles.h"
#include "backend/cpu/formats/codecs-inl.h"
#include "backend/kv_view.h"
#include "base/format.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// What one unit is worth if `largest` is to become `limit`. Its inverse is finite.
HWY_INLINE float unit_for(float largest, float limit) { return std::max(largest, 1e-33F) / limit; }

/// Stores `count` floats, whole panels, as int16 counts of `unit`. `to` may be `from`.
HWY_INLINE void round_to_words(const float* from, int64_t count, float unit, float* to,
                               const auto& end_panel) {
  const VF inverse = hn::Set(DF(), 1 / unit);
  const VF magic = hn::Set(DF(), 12582912.0F);  // Adding 1.5 * 2^23 rounds to an integer.
  const auto round = [&](const float* floats) HWY_ATTR {
    const VF shifted = hn::MulAdd(hn::LoadU(DF(), floats), inverse, magic);
    return hn::Sub(hn::BitCast(DI(), shifted), hn::BitCast(DI(), magic));
  };
  for (int64_t i = 0; i < count; i += kPanel, to += kLanes) {
    const auto words = hn::OrderedDemote2To(DWords(), round(from + i), round(from + i + kLanes));
    hn::StoreU(hn::BitCast(DF(), words), DF(), to);
    end_panel();
  }
}

/// The `Affine` of each column of a block.
template <int64_t kColumns>
struct ColumnAffines {
  void load(const PlaneView& plane, const KeyBlock& block) {
    // Padding has weight 0, which must not meet a NaN.
    if (block.keys != block.columns || block.columns % kPanel != 0) {
      scales.fill(0);
      zeros.fill(0);
    }
    for (const Piece& piece : block.pieces()) {
      const auto* pairs =
          reinterpret_cast<const float*>(piece.in(plane) + plane.affine_at(piece.slot));
      int64_t i = 0;
      for (; i + kLanes <= piece.count; i += kLanes) {
        VF scale;
        VF zero;
        hn::LoadInterleaved2(DF(), pairs + 2 * i, scale, zero);
        hn::StoreU(scale, DF(), &scales[piece.column + i]);
        hn::StoreU(zero, DF(), &zeros[piece.column + i]);
      }
      for (; i < piece.count; ++i) {
        scales[piece.column + i] = pairs[2 * i];
        zeros[piece.column + i] = pairs[2 * i + 1];
      }
    }
  }

  HWY_ALIGN std::array<float, kColumns> scales;
  HWY_ALIGN std::array<float, kColumns> zeros;
};

/// Rounds a query in place. The bias is its sum, which each key's zero multiplies.
HWY_INLINE RoundedRow round_query(float* row, int64_t dim, Format format) {
  const int64_t padded = (dim + kPanel - 1) & -kPanel;
  std::fill(row + dim, row + padded, 0.0F);
  with_format(format, [&](auto constant) HWY_ATTR { Codec<constant()>::order_query(row, dim); });
  VF largest = hn::Zero(DF());
  VF sum = hn::Zero(DF());
  for (int64_t i = 0; i < padded; i += kLanes) {
    largest = hn::Max(largest, hn::Abs(hn::LoadU(DF(), row + i)));
    sum = hn::Add(sum, hn::LoadU(DF(), row + i));
  }
  // A dot product with codes of up to 128 must fit in 31 bits.
  const auto limit = static_cast<float>(std::min<int64_t>(32767, (1 << 24) / dim - 1));
  const float unit = unit_for(hn::ReduceMax(DF(), largest), limit);
  round_to_words(row, padded, unit, row, [] {});
  return {unit, hn::ReduceSum(DF(), sum)};
}

/// A pass over a panel of scores takes about as long as a tile takes for this many bytes.
inline constexpr int64_t kPassBytes = kCacheLine;

/// Turns dot products with codes into scores.
HWY_INLINE void apply_key_affines(float* scores, int64_t start, int64_t stop, RoundedRow query,
                                  const auto& keys, Prefetcher<kPassBytes>& ahead) {
  const DF d;
  for (int64_t panel = start; panel < stop; panel += kPanel) {
    for (const int64_t i : {panel, panel + kLanes}) {
      const VF scale = hn::Mul(hn::LoadU(d, &keys.scales[i]), hn::Set(d, query.unit));
      const VF offset = hn::Mul(hn::LoadU(d, &keys.zeros[i]), hn::Set(d, query.bias));
      hn::StoreU(hn::MulAdd(hn::LoadU(d, scores + i), scale, offset), d, scores + i);
    }
    ahead.end_round();
  }
}

/// Folds each value's scale into its weight, and finds the unit to round those to.
HWY_INLINE RoundedRow scale_weights(float* weights, int64_t start, int64_t stop, const auto& values,
                                    Prefetcher<kPassBytes>& ahead) {
  const DF d;
  VF largest[] = {hn::Zero(d), hn::Zero(d)};
  VF bias[] = {hn::Zero(d), hn::Zero(d)};
  for (int64_t panel = start; panel < stop; panel += kPanel) {
    for (int half = 0; half < 2; ++half) {
      const int64_t i = panel + half * kLanes;
      const VF weight = hn::LoadU(d, weights + i);
      const VF scaled = hn::Mul(weight, hn::LoadU(d, &values.scales[i]));
      bias[half] = hn::MulAdd(weight, hn::LoadU(d, &values.zeros[i]), bias[half]);
      largest[half] = hn::Max(largest[half], scaled);
      hn::StoreU(scaled, d, weights + i);
    }
    ahead.end_round();
  }
  return {unit_for(hn::ReduceMax(d, hn::Max(largest[0], largest[1])), 32767),
          hn::ReduceSum(d, hn::Add(bias[0], bias[1]))};
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
