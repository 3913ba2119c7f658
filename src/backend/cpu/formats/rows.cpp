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

void butterflies(const Plane& plane, float* row) {
  const DF d;
  int64_t gap = 1;
  for (; gap < kLanes && plane.mix_block >= kLanes; gap *= 2) {
    const auto lanes = hn::Iota(DI(), 0);
    const auto bit = hn::Set(DI(), static_cast<int32_t>(gap));
    const auto partner = hn::IndicesFromVec(d, hn::Xor(lanes, bit));
    const VF sign = hn::IfThenElse(hn::RebindMask(d, hn::TestBit(lanes, bit)), hn::Set(d, -1.0F),
                                   hn::Set(d, 1.0F));
    for (int64_t i = 0; i < plane.dim; i += kLanes) {
      const VF v = hn::LoadU(d, row + i);
      hn::StoreU(hn::MulAdd(v, sign, hn::TableLookupLanes(v, partner)), d, row + i);
    }
  }
  for (; gap < plane.mix_block; gap *= 2) {
    const auto pair_up = [&](auto tag) HWY_ATTR {
      for (int64_t i = 0; i < plane.dim; i += hn::MaxLanes(tag)) {
        if ((i & gap) != 0) continue;
        const auto a = hn::LoadU(tag, row + i);
        const auto b = hn::LoadU(tag, row + i + gap);
        hn::StoreU(hn::Add(a, b), tag, row + i);
        hn::StoreU(hn::Sub(a, b), tag, row + i + gap);
      }
    };
    gap >= kLanes ? pair_up(d) : pair_up(hn::CappedTag<float, 1>());
  }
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

extern constexpr RowKernels kRows{load, store, encode, decode, mix, unmix};

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
