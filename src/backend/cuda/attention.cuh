// What the attention kernels share: which rows and keys a block has, and how a row ends.
#pragma once

#include <cstdint>
#include <limits>
#include <numbers>

#include "backend/cuda/attention.h"
#include "backend/cuda/rows.cuh"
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
  [[nodiscard]] __device__ Entry entry(const AttentionCall& call, int row) const {
    return call.entries[job.first_entry + row / heads];
  }

  Job job;
  int kv_head;
  int first_head;
  int heads;
};

/// Follows every so-manieth key of a job through its spans.
class KeyCursor {
 public:
  __device__ explicit KeyCursor(const Job& job) : span_(job.first_span), before_(-job.skipped) {}

  /// `key` counts from the job's first, and never goes back.
  __device__ __forceinline__ KeyPlace find(const AttentionCall& call, const BlockRows& rows,
                                           int key) {
    if (key >= rows.job.keys) return {call.layer.heads, 0, KeyPlace::kAbsent};
    while (key - before_ >= call.spans[span_].count) before_ += call.spans[span_++].count;
    const Span& span = call.spans[span_];
    return {call.layer.head(span.page, rows.kv_head), span.first + key - before_, span_};
  }

 private:
  int span_;
  int before_;  // The number of the span's first key.
};

__device__ __forceinline__ bool sees(const AttentionCall& call, const Query& query, KeyPlace key) {
  if (key.span == KeyPlace::kAbsent) return false;
  const Span& span = call.spans[key.span];
  return pagedkv::sees(query, span, key.slot - span.first, call.queries);
}

/// Rotates and mixes a query as the job's keys were.
__device__ __forceinline__ void turn_query(const AttentionCall& call, const Job& job, int token,
                                           float* row) {
  if (const RopeLayout& rope = call.layer.rope; rope.pairs > 0) {
    const Query& query = call.queries[token];
    rotate(rope, rope.by_rank ? query.rank(call.spans[job.first_span]) : query.position, row);
  }
  mix(call.layer.keys, row);
}

/// Writes a row's result, or its share of one. `sums` is in shared memory, and is spent.
__device__ __forceinline__ void finish_row(const AttentionCall& call, Entry entry, int head,
                                           float* sums, float maximum, float total) {
  const int dim = call.layer.values.dim;
  if (entry.part != Entry::kWhole) {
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
    const float sink =
        __fmul_rn(load_float(logits.dtype, logits.at(head, 0)), std::numbers::log2e_v<float>);
    const float larger = fmaxf(maximum, sink);
    factor = ptx::exp2(maximum - larger);
    total = total * factor + ptx::exp2(sink - larger);
    maximum = larger;
  }
  unmix(call.layer.values, sums);
  store_row(sums, dim, factor / total, call.out, entry.token, head);
  if (call.lse.data != nullptr && lane_id() == 0) {
    *reinterpret_cast<float*>(call.lse.at(entry.token, head)) =
        (maximum + log2f(total)) * std::numbers::ln2_v<float>;
  }
}

}  // namespace pagedkv::cuda
