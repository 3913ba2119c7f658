// The tasks that `attend` hands to threads: one job for some KV heads, or the merge of split jobs.
#pragma once

#include <cstdint>

#include "backend/cpu/attention/schedule.h"
#include "backend/cpu/kernel_set.h"
#include "backend/cpu/rope.h"
#include "backend/kv_view.h"
#include "plan/plan.h"

namespace pagedkv::cpu {

struct AttentionCall {
  const KernelSet& kernels;
  const KvView& kv;
  const AttentionPlan& plan;
  const AttendArguments& with;
  int64_t heads_per_kv;
  const Rotation* rotation;   // Used only with `angles`.
  const Angles* angles;       // Null if the caller rotates.
  const float* sink_logits;   // [query head], or null.
  const float* alibi_slopes;  // The same.
  float* parts;               // [part][query head][part_floats]

  /// A partial result: the weighted sum of values, then the largest score and the sum of weights.
  [[nodiscard]] static int64_t part_floats(const KvView& kv) { return kv.values.dim + 2; }
  [[nodiscard]] float* part(int64_t index, int64_t head) const {
    return parts + (index * with.q.shape[1] + head) * part_floats(kv);
  }
};

struct AttentionKernels {
  int64_t panel;  // The keys, or value channels, that a tile takes at once. A power of two.
  /// A task may take several KV heads if each has at most this many rows.
  int64_t (*streamed_rows)(const KvView& kv);
  void (*run)(const AttentionCall& call, const Job& job, HeadRange heads);
  void (*merge)(const AttentionCall& call, const Merge& merge, int64_t kv_head);
};

}  // namespace pagedkv::cpu
