// What the attention kernels share: which rows and keys a block has, and how a result is written.
#pragma once

#include <cstdint>
#include <limits>
#include <numbers>

#include "backend/cuda/attention/kernels.h"
#include "backend/cuda/codec.cuh"
#include "plan/mask.h"

namespace pagedkv::cuda {

/// Finite, so that subtracting it from a hidden score gives weight 0 and not NaN.
inline constexpr float kNoMaximum = std::numeric_limits<float>::lowest();
inline constexpr float kHiddenScore = -std::numeric_limits<float>::infinity();

/// One slice of the query heads of one KV head, for the tokens of a job.
struct BlockRows {
  __device__ BlockRows(const AttentionCall& call, unsigned block)
      : job(call.jobs[block / call.shape.blocks_per_job()]) {
    const JobShape& shape = call.shape;
    const int index = static_cast<int>(block % shape.blocks_per_job());
    const int before = index % shape.slices() * shape.slice_heads();
    kv_head = index / shape.slices();
    first_head = kv_head * shape.heads_per_kv + before;
    heads = min(shape.slice_heads(), shape.heads_per_kv - before);
  }

  [[nodiscard]] __device__ int count() const { return job.tokens * heads; }
  [[nodiscard]] __device__ int head(int row) const { return first_head + row % heads; }
  [[nodiscard]] __device__ JobToken entry(const AttentionCall& call, int row) const {
    return call.entries[job.first_entry + row / heads];
  }

  Job job;
  int kv_head;
  int first_head;
  int heads;
};

/// Finds the keys of a job in its spans. Each thread has its own cursor.
class KeyCursor {
 public:
  __device__ explicit KeyCursor(const Job& job) : span_(job.first_span), before_(-job.skipped) {}

  /// `key` counts from the job's first key, and must not decrease between calls.
  __device__ __forceinline__ KeyPlace find(const AttentionCall& call, const BlockRows& rows,
                                           int key) {
    const PlaneLayout& keys = call.layer.keys;
    const PlaneLayout& values = call.layer.values;
    if (key >= rows.job.keys) return {keys.data, values.data, 0, KeyPlace::kAbsent};
    while (key - before_ >= call.spans[span_].count) before_ += call.spans[span_++].count;
    const Span& span = call.spans[span_];
    const int slot = span.first + key - before_;
    return {keys.codes(span.page, rows.kv_head, slot), values.codes(span.page, rows.kv_head, slot),
            slot, span_};
  }

 private:
  int span_;
  int before_;  // The keys of the job that come before that span.
};

__device__ __forceinline__ bool sees(const AttentionCall& call, const Query& query, KeyPlace key) {
  if (key.span == KeyPlace::kAbsent) return false;
  const Span& span = call.spans[key.span];
  return pagedkv::sees(query, span, key.slot - span.first, call.queries);
}

/// The `Scores` of `ScoreTransform::apply`. `for_each(action)` calls `action` on each score that
/// this thread holds of one row.
template <class ForEach>
struct RegisterScores {
  __device__ __forceinline__ void tanh() const {
    for_each([](float& score) { score = tanhf(score); });
  }
  /// `__fmul_rn` keeps the compiler from fusing this product with the subtraction of the maximum,
  /// after which a huge score could exceed its own maximum.
  __device__ __forceinline__ void multiply(float factor) const {
    for_each([&](float& score) { score = __fmul_rn(score, factor); });
  }

  ForEach for_each;
};

template <class ForEach>
__device__ __forceinline__ void transform_scores(const AttentionCall& call, ForEach for_each) {
  RegisterScores<ForEach> scores{for_each};
  call.score.apply(scores);
}

/// Treats a query as the job's keys were treated before they were stored.
__device__ __forceinline__ void rotate_and_mix_query(const AttentionCall& call, const Job& job,
                                                     int token, float* row) {
  if (const RopeLayout& rope = call.layer.rope; rope.pairs > 0) {
    const Query& query = call.queries[token];
    rotate(rope, rope.by_rank ? query.rank(call.spans[job.first_span]) : query.position, row);
  }
  mix(call.layer.keys, row);
}

/// Writes a row's result, or a partial one. `sums` is in shared memory, and is overwritten.
__device__ __forceinline__ void finish_row(const AttentionCall& call, JobToken entry, int head,
                                           float* sums, float maximum, float total) {
  const int dim = call.layer.values.dim;
  if (entry.part != JobToken::kWhole) {
    float* part = call.part(entry.part, head);
    for (int i = lane_id(); i < dim; i += kWarp) part[i] = sums[i];
    if (lane_id() == 0) {
      part[dim] = maximum;
      part[dim + 1] = total;
    }
    return;
  }
  float factor = 1;
  if (const Rows& logits = call.sink_logits; logits.data != nullptr) {
    const float sink = __fmul_rn(load_float(logits.dtype, logits.at(head, 0)), kLog2E);
    const float larger = fmaxf(maximum, sink);
    factor = ptx::exp2(maximum - larger);
    total = total * factor + ptx::exp2(sink - larger);
    maximum = larger;
  }
  unmix(call.layer.values, sums);
  const bool no_keys = sees_nothing(call.queries[entry.token]);
  store_row(sums, dim, no_keys ? 0 : factor / total, call.out, entry.token, head);
  if (call.lse.data != nullptr && lane_id() == 0) {
    *reinterpret_cast<float*>(call.lse.at(entry.token, head)) =
        no_keys ? kHiddenScore : (maximum + log2f(total)) * std::numbers::ln2_v<float>;
  }
}

}  // namespace pagedkv::cuda
