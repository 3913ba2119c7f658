// Reads ggml's q8_0, which only an engine's own cache has. Compiled once for each target.
#if defined(PAGEDKV_Q8_0_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_Q8_0_INL_H
#undef PAGEDKV_Q8_0_INL_H
#else
#define PAGEDKV_Q8_0_INL_H
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>

#include "backend/cpu/formats/convert-inl.h"
#include "base/format.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// The vector of a row that starts `further` channels after `channel`, in the same group. Calls
/// that differ only in `further` convert the scale once.
HWY_INLINE VF load_q8_0(const std::byte* row, uint64_t channel, int64_t further = 0) {
  const std::byte* group = row + channel / Q8Group::kChannels * Q8Group::kBytes;
  uint16_t scale = 0;
  std::memcpy(&scale, group, sizeof scale);
  const auto* codes = reinterpret_cast<const int8_t*>(group + sizeof scale);
  const auto bytes =
      hn::LoadU(hn::Rebind<int8_t, DF>(), codes + channel % Q8Group::kChannels + further);
  return hn::Mul(hn::ConvertTo(DF(), hn::PromoteTo(DI(), bytes)),
                 Float16::widen(hn::Set(Float16::DBits(), scale)));
}

HWY_INLINE void stage_q8_0(const std::byte* row, int64_t dim, float* to) {
  for (int64_t first = 0; first < dim; first += Q8Group::kChannels) {
    VF vectors[Q8Group::kChannels / kLanes];  // A store in between would have the scale read again.
    for (int64_t i = 0; i < std::ssize(vectors); ++i)
      vectors[i] = load_q8_0(row, first, i * kLanes);
    for (int64_t i = 0; i < std::ssize(vectors); ++i) {
      hn::StoreU(vectors[i], DF(), to + first + i * kLanes);
    }
  }
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
