// What the attention kernels share: which rows a block has, and how a result is written.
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

__device__ __forceinline__ float head_scale(const ScaleList& scales, int kv_head) {
  return scales.data != nullptr ? scales.data[kv_head * scales.stride] : 1;
}

/// One slice of the query heads of one KV head, for the tokens of a job.
struct BlockRows {
  __device__ BlockRows(const AttentionCall& call, unsigned block)
      : job(call.jobs[block / call.shape.blocks_per_job()]),
        number(block),
        keys(job.keys),
        unmasked_start(job.unmasked_start),
        unmasked_stop(job.unmasked_stop) {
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

  const Job& job;
  unsigned number;
  // Every tile needs these of the job. The rest stays in memory, which saves registers.
  int keys;
  int unmasked_start;
  int unmasked_stop;
  int kv_head;
  int first_head;
  int heads;
};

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

/// Treats a query as the job's keys were treated before they were stored. Returns the offset that
/// the keys' center adds to each of its scores. Only keys that are codes can have a center.
template <bool kMayBeCodes = true>
__device__ __forceinline__ float transform_query(const AttentionCall& call, const BlockRows& rows,
                                                 int token, float* row) {
  if (const RopeLayout& rope = call.layer.rope; rope.pairs > 0) {
    const Query& query = call.queries[token];
    rotate(rope, rope.by_rank ? query.rank(call.spans[rows.job.first_span]) : query.position, row);
  }
  const float offset =
      kMayBeCodes ? spread_query(call.layer, rows.kv_head, row) * call.score_factor : 0;
  mix(call.layer.keys, row);
  return offset;
}

/// Where a row's channels go, and the factor that they take there.
struct RowTarget {
  /// `leads` is true in one of the threads that hold the row. That one writes the log-sum-exp, or
  /// a partial result's maximum and total.
  __device__ __forceinline__ RowTarget(const AttentionCall& call, JobToken entry, int head,
                                       float maximum, float total, bool leads) {
    if (entry.part != JobToken::kWhole) {
      part = call.part(entry.part, head);
      if (leads) {
        part[call.layer.values.dim] = maximum;
        part[call.layer.values.dim + 1] = total;
      }
      return;
    }
    if (const Rows& logits = call.sink_logits; logits.data != nullptr) {
      const float sink = __fmul_rn(load_float(logits.dtype, logits.at(head, 0)), kLog2E);
      const float larger = fmaxf(maximum, sink);
      factor = ptx::exp2(maximum - larger);
      total = total * factor + ptx::exp2(sink - larger);
      maximum = larger;
    }
    const bool no_keys = sees_nothing(call.queries[entry.token]);
    factor = no_keys ? 0 : factor / total;
    if (const ScaleList& scales = call.from_operator.value_scales; scales.data != nullptr) {
      factor *= head_scale(scales, head / call.shape.heads_per_kv);
    }
    if (call.lse.data != nullptr && leads) {
      *reinterpret_cast<float*>(call.lse.at(entry.token, head)) =
          no_keys ? kHiddenScore : (maximum + log2f(total)) * std::numbers::ln2_v<float>;
    }
  }

  float* part = nullptr;  // If it is null, they go to the call's `out`.
  float factor = 1;
};

/// A warp writes a row's result, or a partial one. `sums` is in shared memory, and is overwritten.
__device__ __forceinline__ void finish_row(const AttentionCall& call, JobToken entry, int head,
                                           float* sums, float maximum, float total) {
  const int dim = call.layer.values.dim;
  const RowTarget target(call, entry, head, maximum, total, lane_id() == 0);
  if (target.part != nullptr) {
    for (int i = lane_id(); i < dim; i += kWarp) target.part[i] = sums[i];
    return;
  }
  unmix(call.layer.values, sums);
  if (call.layer.latent) denormalize(call.layer, head / call.shape.heads_per_kv, dim, total, sums);
  store_row(sums, dim, target.factor, call.out, entry.token, head);
}

/// A barrier for the whole block. Returns whether it leaves its rows to the plain kernel, for the
/// reason that `AttentionCall::redo` gives.
__device__ __forceinline__ bool hands_over(const AttentionCall& call, const BlockRows& rows,
                                           bool finite) {
  const bool redo = __syncthreads_or(!finite && rows.job.hides_keys()) != 0;
  if (call.redo != nullptr && threadIdx.x == 0) call.redo[rows.number] = redo ? 1 : 0;
  return redo;
}

}  // namespace pagedkv::cuda
