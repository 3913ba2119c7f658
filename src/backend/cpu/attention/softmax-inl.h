// The online softmax, in base 2. Compiled once for each target.
#if defined(PAGEDKV_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_SOFTMAX_INL_H
#undef PAGEDKV_SOFTMAX_INL_H
#else
#define PAGEDKV_SOFTMAX_INL_H
#endif

#include <cstdint>
#include <limits>

#include "backend/cpu/formats/convert-inl.h"

#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// The maximum of a row with no keys yet. It is finite so that a hidden score minus it is not NaN.
inline constexpr float kNoMaximum = std::numeric_limits<float>::lowest();

/// 2^x for x <= 0, within 3e-7. NaN stays NaN. Results below 2^-100 are 0: they cannot matter
/// beside the row's largest weight of 1, and their products could be slow subnormals.
HWY_INLINE VF exp2_of_negative(VF x) {
  const DF d;
  // Adding 1.5 * 2^23 rounds to an integer in the low bits; 127 more is the exponent's bias.
  const VF magic = hn::Set(d, 12582912.0F + 127.0F);
  const VF shifted = hn::Add(x, magic);
  const VF fraction = hn::Sub(x, hn::Sub(shifted, magic));
  VF power = hn::MulAdd(hn::Set(d, 0.00132647272F), fraction, hn::Set(d, 0.00967151281F));
  power = hn::MulAdd(power, fraction, hn::Set(d, 0.0555073374F));
  power = hn::MulAdd(power, fraction, hn::Set(d, 0.240222421F));
  power = hn::MulAdd(power, fraction, hn::Set(d, 0.693146978F));
  power = hn::MulAdd(power, fraction, hn::Set(d, 1.0F));
  const VF whole = hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(DU(), shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(d, -100.0F)), hn::Mul(power, whole));
}

// Rows below are padded to whole vectors.

HWY_INLINE void scale_row(float* row, int64_t count, VF factor) {
  for (int64_t i = 0; i < count; i += kLanes) {
    hn::StoreU(hn::Mul(hn::LoadU(DF(), row + i), factor), DF(), row + i);
  }
}

/// The scores of one query head for one block, as `ScoreTransform` changes them.
struct ScoreRow {
  float* scores;
  int64_t count;

  void multiply(float factor) const { scale_row(scores, count, hn::Set(DF(), factor)); }
  void tanh() const {
    for (int64_t i = 0; i < count; i += kLanes) {
      const VF score = hn::LoadU(DF(), scores + i);
      hn::StoreU(hn::IfThenElse(hn::IsNaN(score), score, hn::Tanh(DF(), score)), DF(), scores + i);
    }
  }
};

/// One row's attention so far. Its output is `sums` over the sum of the lanes of `totals`.
struct RowState {
  float* maximum;
  float* totals;  // One vector.
  float* sums;
  int64_t dim;
};

/// Turns scores, in whole panels, into weights relative to the row's running maximum.
HWY_INLINE void weigh_scores(float* scores, int64_t count, const RowState& row) {
  const DF d;
  const VF before = hn::Set(d, *row.maximum);
  VF even = before;
  VF odd = before;
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    even = hn::Max(even, hn::LoadU(d, scores + i));
    odd = hn::Max(odd, hn::LoadU(d, scores + i + kLanes));
  }
  VF maximum = before;
  VF totals = hn::LoadU(d, row.totals);
  // A new maximum soon becomes rare, so most blocks need neither a reduction nor a rescaling.
  if (!hn::AllTrue(d, hn::Le(hn::Max(even, odd), before))) {
    maximum = hn::MaxOfLanes(d, hn::Max(before, hn::Max(even, odd)));
    const VF factor = exp2_of_negative(hn::Sub(before, maximum));
    totals = hn::Mul(totals, factor);
    scale_row(row.sums, row.dim, factor);
    *row.maximum = hn::GetLane(maximum);
  }
  VF added = hn::Zero(d);
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    even = exp2_of_negative(hn::Sub(hn::LoadU(d, scores + i), maximum));
    odd = exp2_of_negative(hn::Sub(hn::LoadU(d, scores + i + kLanes), maximum));
    hn::StoreU(even, d, scores + i);
    hn::StoreU(odd, d, scores + i + kLanes);
    added = hn::Add(added, hn::Add(even, odd));
  }
  hn::StoreU(hn::Add(totals, added), d, row.totals);
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
