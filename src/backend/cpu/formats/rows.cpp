#include "backend/cpu/formats/rows.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/cpu/highway_config.h"
#include "base/format.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/formats/rows.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/formats/codecs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {
namespace {

void load(DType dtype, const void* from, int64_t stride, int64_t count, float* to) {
  with_element(dtype, [&]<class E>(E) HWY_ATTR { load_floats<E>(from, stride, count, to); });
}

void store(const float* from, int64_t count, DType dtype, void* to, int64_t stride) {
  with_element(dtype, [&]<class E>(E) HWY_ATTR { store_floats<E>(from, count, to, stride); });
}

constexpr size_t kSignPeriod = 128;
constexpr auto kSigns = [] {
  std::array<float, kSignPeriod> signs{};
  for (size_t i = 0; i < kSignPeriod; ++i) signs[i] = flips_sign(static_cast<int64_t>(i)) ? -1 : 1;
  return signs;
}();

/// Also scales by 1 / sqrt(block), which makes the transform a rotation.
void apply_signs(const Plane& plane, float* row) {
  const float scale = 1 / std::sqrt(static_cast<float>(plane.mix_block));
  for (int64_t start = 0; start < plane.dim; start += kSignPeriod) {
    const int64_t count = std::min<int64_t>(kSignPeriod, plane.dim - start);
    for (int64_t i = 0; i < count; ++i) row[start + i] *= kSigns[i] * scale;
  }
}

/// The butterflies between the lanes of one vector.
HWY_INLINE VF mix_lanes(VF v) {
  const DF d;
  const auto lanes = hn::Iota(DI(), 0);
#pragma GCC unroll 4
  for (int gap = 1; gap < kLanes; gap *= 2) {
    const auto bit = hn::Set(DI(), gap);
    const VF sign = hn::IfThenElse(hn::RebindMask(d, hn::TestBit(lanes, bit)), hn::Set(d, -1.0F),
                                   hn::Set(d, 1.0F));
    v = hn::MulAdd(v, sign, hn::TableLookupLanes(v, hn::IndicesFromVec(d, hn::Xor(lanes, bit))));
  }
  return v;
}

/// The butterflies for gaps from a whole vector of `D` up.
template <class D>
HWY_INLINE void mix_vectors(D d, int64_t block, int64_t dim, float* row) {
  constexpr int64_t kWidth = hn::MaxLanes(D());
  for (int64_t gap = kWidth; gap < block; gap *= 2) {
    for (int64_t pair = 0; 2 * pair < dim; pair += kWidth) {
      float* first = row + pair + (pair & -gap);
      const auto a = hn::LoadU(d, first);
      const auto b = hn::LoadU(d, first + gap);
      hn::StoreU(hn::Add(a, b), d, first);
      hn::StoreU(hn::Sub(a, b), d, first + gap);
    }
  }
}

void butterflies(const Plane& plane, float* row) {
  const int64_t dim = plane.dim;
  if (plane.mix_block < kLanes)
    return mix_vectors(hn::CappedTag<float, 1>(), plane.mix_block, dim, row);
  for (int64_t i = 0; i < dim; i += kLanes)
    hn::StoreU(mix_lanes(hn::LoadU(DF(), row + i)), DF(), row + i);
  mix_vectors(DF(), plane.mix_block, dim, row);
}

void mix(const Plane& plane, float* row) {
  if (plane.mix_block == 1) return;
  apply_signs(plane, row);
  butterflies(plane, row);
}

void unmix(const Plane& plane, float* row) {
  if (plane.mix_block == 1) return;
  butterflies(plane, row);
  apply_signs(plane, row);
}

void normalize(KeyNormalization head, int64_t dim, float* key) {
  for (int64_t i = 0; i < dim; ++i) key[i] = (key[i] - head.center[i]) / head.spread[i];
}

void denormalize(KeyNormalization head, int64_t dim, float weight, float* row) {
  for (int64_t i = 0; i < dim; ++i) row[i] = row[i] * head.spread[i] + weight * head.center[i];
}

float spread_query(KeyNormalization head, int64_t dim, float* query) {
  const DF d;
  VF sum = hn::Zero(d);
  int64_t i = 0;
  for (; i + kLanes <= dim; i += kLanes) {
    const VF channels = hn::LoadU(d, query + i);
    sum = hn::MulAdd(channels, hn::LoadU(d, head.center + i), sum);
    hn::StoreU(hn::Mul(channels, hn::LoadU(d, head.spread + i)), d, query + i);
  }
  float lacking = hn::ReduceSum(d, sum);
  for (; i < dim; ++i) {
    lacking += query[i] * head.center[i];
    query[i] *= head.spread[i];
  }
  return lacking;
}

void encode(const Plane& plane, float* from, std::byte* row) {
  mix(plane, from);
  if (const float scale = plane.scale; scale != 1) {
    for (int64_t i = 0; i < plane.dim; ++i) from[i] /= scale;
  }
  with_format(plane.format,
              [&](auto format) HWY_ATTR { Codec<format()>::encode(from, plane.dim, row); });
}

void decode(const Plane& plane, const std::byte* row, float* to) {
  with_format(plane.format, [&](auto format) HWY_ATTR {
    Codec<format()>::decode(row, row + code_bytes(format(), plane.dim), plane.dim, to);
  });
  if (const float scale = plane.scale; scale != 1) {
    for (int64_t i = 0; i < plane.dim; ++i) to[i] *= scale;
  }
  unmix(plane, to);
}

}  // namespace

extern constexpr RowKernels kRows{load,  store,     encode,      decode,      mix,
                                  unmix, normalize, denormalize, spread_query};

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
