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

/// Stores `count` floats, whole panels, as int16 with `largest` becoming `limit`. `to` may be
/// `from`. Returns what one unit is worth.
HWY_INLINE float round_to_words(const float* from, int64_t count, float largest, float limit,
                                float* to) {
  const float unit = std::max(largest, 1e-33F) / limit;  // Its inverse must be finite.
  const VF inverse = hn::Set(DF(), 1 / unit);
  for (int64_t i = 0; i < count; i += kPanel) {
    const auto low = hn::NearestInt(hn::Mul(hn::LoadU(DF(), from + i), inverse));
    const auto high = hn::NearestInt(hn::Mul(hn::LoadU(DF(), from + i + kLanes), inverse));
    hn::StoreU(hn::BitCast(DF(), hn::OrderedDemote2To(DWords(), low, high)), DF(), to + i / 2);
  }
  return unit;
}

/// The `Affine` of each column of a block.
template <int64_t kColumns>
struct ColumnAffines {
  void load(const PlaneView& plane, const KeyBlock& block) {
    if (block.keys != kColumns) {  // Padding has weight 0, which must not meet a NaN.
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
  return {round_to_words(row, padded, hn::ReduceMax(DF(), largest), limit, row),
          hn::ReduceSum(DF(), sum)};
}

/// Turns dot products with codes into scores.
HWY_INLINE void apply_key_affines(float* scores, int64_t start, int64_t stop, RoundedRow query,
                                  const auto& keys) {
  const DF d;
  for (int64_t i = start; i < stop; i += kLanes) {
    const VF scale = hn::Mul(hn::LoadU(d, &keys.scales[i]), hn::Set(d, query.unit));
    const VF offset = hn::Mul(hn::LoadU(d, &keys.zeros[i]), hn::Set(d, query.bias));
    hn::StoreU(hn::MulAdd(hn::LoadU(d, scores + i), scale, offset), d, scores + i);
  }
}

/// Folds each value's scale into its weight, and rounds those in place, to half their columns.
HWY_INLINE RoundedRow round_weights(float* weights, int64_t start, int64_t stop,
                                    const auto& values) {
  const DF d;
  VF largest = hn::Zero(d);
  VF bias = hn::Zero(d);
  for (int64_t i = start; i < stop; i += kLanes) {
    const VF weight = hn::LoadU(d, weights + i);
    const VF scaled = hn::Mul(weight, hn::LoadU(d, &values.scales[i]));
    bias = hn::MulAdd(weight, hn::LoadU(d, &values.zeros[i]), bias);
    largest = hn::Max(largest, scaled);
    hn::StoreU(scaled, d, weights + i);
  }
  return {round_to_words(weights + start, stop - start, hn::ReduceMax(d, largest), 32767,
                         weights + start / 2),
          hn::ReduceSum(d, bias)};
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
