// Turns the state of a softmax, whole or in parts, into an output. Compiled once for each target.
#if defined(PAGEDKV_RESULTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_RESULTS_INL_H
#undef PAGEDKV_RESULTS_INL_H
#else
#define PAGEDKV_RESULTS_INL_H
#endif

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "backend/cpu/attention/softmax-inl.h"
#include "backend/cpu/attention/staging-inl.h"
#include "backend/cpu/attention/task.h"
#include "backend/cpu/formats/rows.h"
#include "backend/cpu/scratch.h"
#include "base/views.h"
#include "plan/mask.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// Writes the result of one query head from its whole state. `sums` is padded, and is overwritten.
inline void emit(const AttentionCall& call, int64_t token, int64_t head, float* sums, float maximum,
                 float total) {
  const bool empty = sees_nothing(call.plan.queries[token]);
  const float total_of_keys = total;
  float factor = 1;
  if (call.sink_logits != nullptr && !empty) {
    const float sink = call.sink_logits[head] * kLog2E;
    const float larger = std::max(maximum, sink);
    factor = std::exp2(maximum - larger);
    total = total * factor + std::exp2(sink - larger);
    maximum = larger;
  }
  const int64_t dim = call.kv.values.dim;
  const MutableTensorView& out = call.with.out;
  const int64_t kv_head = head / call.heads_per_kv;
  const float unit = unit_of(call.kv.values) * call.kv.values.head_scale(kv_head);
  scale_row(sums, dim, hn::Set(DF(), empty ? 0 : factor / total * unit));
  call.kernels.rows.unmix(call.kv.values, sums);
  if (call.kv.latent && call.kv.normalization.is_set() && !empty) {
    call.kernels.rows.denormalize(call.kv.normalization.head(kv_head, call.kv.keys.dim), dim,
                                  total_of_keys * factor / total, sums);
  }
  call.kernels.rows.store(sums, dim, out.dtype, address(out, token, head), out.strides[2]);
  if (call.with.lse) {
    *reinterpret_cast<float*>(address(*call.with.lse, token, head)) =
        (maximum + std::log2(total)) * std::numbers::ln2_v<float>;
  }
}

inline void merge(const AttentionCall& call, const Merge& merge, int64_t kv_head) {
  const int64_t dim = call.kv.values.dim;
  const int64_t group = call.heads_per_kv;
  float* sums = nullptr;
  borrow_scratch({{&sums, round_up(dim, kLanes)}});
  for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    float maximum = kNoMaximum;
    for (int64_t i = 0; i < merge.part_count; ++i) {
      maximum = std::max(maximum, call.part(merge.first_part + i, head)[dim]);
    }
    float total = 0;
    std::fill_n(sums, round_up(dim, kLanes), 0.0F);
    for (int64_t i = 0; i < merge.part_count; ++i) {
      const float* part = call.part(merge.first_part + i, head);
      const float factor = hn::GetLane(exp2_of_negative(hn::Set(DF(), part[dim] - maximum)));
      total += factor * part[dim + 1];
      for (int64_t j = 0; j < dim; ++j) sums[j] += factor * part[j];
    }
    emit(call, merge.token, head, sums, maximum, total);
  }
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
