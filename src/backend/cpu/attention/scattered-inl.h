// Converts rows that are cut into units to rows of floats. Compiled once for each target.
#if defined(PAGEDKV_SCATTERED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_SCATTERED_INL_H
#undef PAGEDKV_SCATTERED_INL_H
#else
#define PAGEDKV_SCATTERED_INL_H
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "backend/cpu/attention/transpose-inl.h"
#include "backend/kv_view.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// Takes any units, by joining those of one row first.
template <class Element>
HWY_INLINE void join_units(const PlaneView& plane, const std::byte* row, float* to) {
  using Bits = typename Element::Bits;
  constexpr int64_t kUsualUnit = 16;
  constexpr int64_t kJoined = 256;
  const int64_t width = plane.unit_bytes / int64_t{sizeof(Bits)};
  const int64_t unit_stride = plane.unit_stride;
  if (width == 1) {
    return load_floats<Element>(row, unit_stride / int64_t{sizeof(Bits)}, plane.dim, to);
  }
  const bool usual = plane.unit_bytes == kUsualUnit;
  Bits joined[kJoined];
  for (int64_t done = 0, unit = 0; done < plane.dim;) {
    const int64_t count = usual ? std::min(kJoined, plane.dim - done) : width;
    const void* from = usual ? static_cast<const void*>(joined) : row + unit++ * unit_stride;
    for (int64_t i = 0; usual && i < count; i += width) {
      std::memcpy(joined + i, row + unit++ * unit_stride, kUsualUnit);
    }
    load_floats<Element>(from, 1, count, to + done);
    done += count;
  }
}

/// Converts `count` slots from `codes` on, to rows that are `stride` floats apart.
template <class Element>
HWY_NOINLINE void stage_scattered(const PlaneView& given, const std::byte* codes, int64_t count,
                                  float* to, int64_t stride) {
  using Bits = typename Element::Bits;
  const PlaneView plane = given;  // A copy that stores cannot change stays in registers.
  const int64_t width = plane.unit_bytes / int64_t{sizeof(Bits)};
  const auto unit_at = [&](int64_t slot, int64_t unit) {
    return reinterpret_cast<const Bits*>(codes + slot * plane.slot_stride +
                                         unit * plane.unit_stride);
  };
  if (width % kLanes == 0) {
    for (int64_t unit = 0; unit * width < plane.dim; ++unit) {
      for (int64_t i = 0; i < width; i += kLanes) {
        for (int64_t slot = 0; slot < count; ++slot) {
          Float32::store(Element::load(unit_at(slot, unit) + i),
                         to + slot * stride + unit * width + i);
        }
      }
    }
    return;
  }
  int64_t slot = 0;
  // Where each channel's slots lie side by side, a vector of them is a column of the copy.
  if (width == 1 && plane.slot_stride == plane.unit_bytes && plane.dim >= kBlockLanes) {
    for (; slot + kLanes <= count; slot += kLanes) {
      for (int64_t done = 0; done < plane.dim; done += kBlockLanes) {
        const int64_t first = std::min(done, plane.dim - kBlockLanes);
        store_columns([&](int64_t i) HWY_ATTR { return Element::load(unit_at(slot, first + i)); },
                      to + slot * stride + first, stride);
      }
    }
  }
  for (; slot < count; ++slot) {
    join_units<Element>(plane, codes + slot * plane.slot_stride, to + slot * stride);
  }
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
