// Rounding a row to codes with a scale and a zero point. Compiled once for each target.
#if defined(PAGEDKV_QUANTIZE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_QUANTIZE_INL_H
#undef PAGEDKV_QUANTIZE_INL_H
#else
#define PAGEDKV_QUANTIZE_INL_H
#endif

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#include "backend/cpu/formats/convert-inl.h"
#include "base/format.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// The least and the greatest element; NaN if any is not finite.
inline std::pair<float, float> bounds(const float* row, int64_t dim) {
  const DF d;
  const VF first = hn::Set(d, row[0]);
  VF low = first;
  VF high = first;
  VF poison = hn::Zero(d);
  for (int64_t i = 0; i < dim; i += kLanes) {
    const VF v = hn::LoadNOr(first, d, row + i, static_cast<size_t>(dim - i));
    low = hn::Min(low, v);
    high = hn::Max(high, v);
    poison = hn::Add(poison, hn::Sub(v, v));
  }
  const float nan_or_zero = hn::ReduceSum(d, poison);
  return {hn::ReduceMin(d, low) + nan_or_zero, hn::ReduceMax(d, high) + nan_or_zero};
}

/// Replaces the front of `row` by one int8 for each element: `least_code` for the least, and
/// `steps` more for the greatest.
inline Affine quantize(float* row, int64_t dim, int least_code, float steps) {
  const DF d;
  const auto [low, high] = bounds(row, dim);
  const float range = high - low;
  const float scale = std::isinf(range) ? std::numeric_limits<float>::quiet_NaN() : range / steps;
  auto* codes = reinterpret_cast<int8_t*>(row);  // They trail the floats that they come from.
  for (int64_t i = 0; i < dim; i += kLanes) {
    const auto left = static_cast<size_t>(dim - i);
    VF step = hn::Zero(d);
    if (scale > 0) {
      step = hn::Div(hn::Sub(hn::LoadN(d, row + i, left), hn::Set(d, low)), hn::Set(d, scale));
    }
    const auto code = hn::NearestInt(hn::Clamp(step, hn::Zero(d), hn::Set(d, steps)));
    const hn::Rebind<int8_t, DF> bytes;
    int8_t narrowed[kLanes];
    hn::StoreU(hn::DemoteTo(bytes, hn::Add(code, hn::Set(DI(), least_code))), bytes, narrowed);
    std::memcpy(codes + i, narrowed, kLanes);
  }
  return {scale, static_cast<float>(double{low} - least_code * double{scale})};
}

/// Turns the codes of one row back into floats.
class Dequantizer {
 public:
  explicit Dequantizer(const std::byte* affine) { std::memcpy(&affine_, affine, sizeof affine_); }

  HWY_INLINE VF operator()(hn::Vec<DI> codes) const {
    const DF d;
    return hn::MulAdd(hn::ConvertTo(d, codes), hn::Set(d, affine_.scale), hn::Set(d, affine_.zero));
  }

 private:
  Affine affine_{};
};

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
