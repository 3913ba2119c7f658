// The online softmax, in base 2. Compiled once for each target.
#if defined(PAGEDKV_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_SOFTMAX_INL_H
#undef PAGEDKV_SOFTMAX_INL_H
#else
#define PAGEDKV_SOFTMAX_INL_H
#endif

#include <algorithm>
#include <cstdint>
#include <limits>

#include "backend/cpu/attention/lookahead.h"
#include "backend/cpu/formats/tile_traits-inl.h"

#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// The maximum of a row with no keys yet. It is finite so that a hidden score minus it is not NaN.
inline constexpr float kNoMaximum = std::numeric_limits<float>::lowest();

/// 2^x for x <= 0, within 3e-7. NaN stays NaN. Results below 2^-99.5 are 0: they cannot matter
/// beside the row's largest weight of 1, and their products could be slow subnormals.
/// Each step is done for all the vectors, since the latency of one chain would leave units idle.
template <int kCount>
HWY_INLINE void exp2_of_negative(VF (&x)[kCount]) {
  const DF d;
  // Adding 1.5 * 2^23 rounds to an integer in the low bits. With 100 as the exponent's bias, the
  // least power of two is exactly 0. The polynomial makes up for the other 27.
  const VF magic = hn::Set(d, 12582912.0F + 100.0F);
  const VF least = hn::Set(d, -100.0F);
  constexpr float kRebias = 1 << 27;
  VF whole[kCount];
  VF power[kCount];
  for (int i = 0; i < kCount; ++i) {
    // On x86, a maximum is its second operand if that is NaN.
    const VF clamped =
        HWY_ARCH_X86 ? hn::Max(least, x[i]) : hn::IfThenElse(hn::Lt(x[i], least), least, x[i]);
    const VF shifted = hn::Add(clamped, magic);
    whole[i] = hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(DU(), shifted)));
    x[i] = hn::Sub(clamped, hn::Sub(shifted, magic));
    power[i] = hn::Set(d, 0.00132647272F * kRebias);
  }
#pragma GCC unroll 5
  for (const float term : {0.00967151281F, 0.0555073374F, 0.240222421F, 0.693146978F, 1.0F}) {
    for (int i = 0; i < kCount; ++i)
      power[i] = in_register(hn::MulAdd(power[i], x[i], hn::Set(d, term * kRebias)));
  }
  for (int i = 0; i < kCount; ++i) x[i] = hn::Mul(power[i], whole[i]);
}

HWY_INLINE VF exp2_of_negative(VF x) {
  VF one[] = {x};
  exp2_of_negative(one);
  return one[0];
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

  void add(float offset) const {
    for (int64_t i = 0; i < count; i += kLanes) {
      hn::StoreU(hn::Add(hn::LoadU(DF(), scores + i), hn::Set(DF(), offset)), DF(), scores + i);
    }
  }
  void multiply(float factor) const { scale_row(scores, count, hn::Set(DF(), factor)); }
  void tanh() const {
    for (int64_t i = 0; i < count; i += kLanes) {
      const VF score = hn::LoadU(DF(), scores + i);
      hn::StoreU(hn::IfThenElse(hn::IsNaN(score), score, hn::Tanh(DF(), score)), DF(), scores + i);
    }
  }
};

/// Weighing a vector of scores takes about as long as a tile takes for this many bytes.
inline constexpr int64_t kWeighingBytes = kCacheLine;

/// The attention so far of some rows. A row's output is its sums over the sum of its totals.
struct RowStates {
  float* maxima;
  float* totals;  // One vector for each row.
  float* sums;
  int64_t sum_stride;
};

/// Raises the maxima of at most `kLanes` rows to their scores, and rescales what they have so far.
HWY_INLINE void raise_maxima(const float* scores, int64_t rows, int64_t width, RowStates state) {
  const DF d;
  VF before = hn::Zero(d);
  VF after = hn::Zero(d);
  for (int64_t row = 0; row < rows; ++row, scores += kScoreStride) {
    const VF old = hn::Set(d, state.maxima[row]);
    VF even = old;
    VF odd = old;
    for (int64_t i = 0; i < width; i += kPanel) {
      even = hn::Max(even, hn::LoadU(d, scores + i));
      odd = hn::Max(odd, hn::LoadU(d, scores + i + kLanes));
    }
    const VF maximum = hn::MaxOfLanes(d, hn::Max(even, odd));
    const auto lane =
        hn::RebindMask(d, hn::Eq(hn::Iota(DI(), 0), hn::Set(DI(), static_cast<int32_t>(row))));
    before = hn::IfThenElse(lane, old, before);
    after = hn::IfThenElse(lane, maximum, after);
    state.maxima[row] = hn::GetLane(maximum);
  }
  // A new maximum soon becomes rare, so most blocks need no rescaling.
  if (hn::AllTrue(d, hn::Eq(before, after))) return;
  HWY_ALIGN float factors[kLanes];
  hn::Store(exp2_of_negative(hn::Sub(before, after)), d, factors);
  for (int64_t row = 0; row < rows; ++row) {
    const VF factor = hn::Set(d, factors[row]);
    scale_row(state.totals + row * kLanes, kLanes, factor);
    scale_row(state.sums + row * state.sum_stride, state.sum_stride, factor);
  }
}

/// Turns `kVectors` of scores into weights, and returns their sum.
template <int kVectors>
HWY_INLINE VF weigh_vectors(float* scores, VF maximum) {
  VF weights[kVectors];
  for (int v = 0; v < kVectors; ++v)
    weights[v] = hn::Sub(hn::LoadU(DF(), scores + v * kLanes), maximum);
  exp2_of_negative(weights);
  for (int v = 0; v < kVectors; ++v) hn::StoreU(weights[v], DF(), scores + v * kLanes);
  for (int v = 1; v < kVectors; ++v) weights[0] = hn::Add(weights[0], weights[v]);
  return weights[0];
}

/// Turns rows of scores, in whole panels, into weights relative to each row's running maximum. All
/// the maxima come first, so that no row waits for its own.
HWY_NOINLINE inline void weigh_scores(float* scores, int64_t rows, int64_t width, RowStates state,
                                      Lookahead& lookahead) {
  const DF d;
  for (int64_t row = 0; row < rows; row += kLanes) {
    raise_maxima(scores + row * kScoreStride, std::min(kLanes, rows - row), width,
                 {state.maxima + row, state.totals + row * kLanes,
                  state.sums + row * state.sum_stride, state.sum_stride});
  }
  Prefetcher<4 * kWeighingBytes> ahead(lookahead, rows * (width / (4 * kLanes)));
  for (int64_t row = 0; row < rows; ++row, scores += kScoreStride) {
    const VF maximum = hn::Set(d, state.maxima[row]);
    VF added = hn::Zero(d);
    int64_t done = 0;
    for (; done + 4 * kLanes <= width; done += 4 * kLanes) {
      added = hn::Add(added, weigh_vectors<4>(scores + done, maximum));
      ahead.end_round();
    }
    if (done < width) added = hn::Add(added, weigh_vectors<2>(scores + done, maximum));
    float* totals = state.totals + row * kLanes;
    hn::StoreU(hn::Add(hn::LoadU(d, totals), added), d, totals);
  }
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
