// The tasks that `attend` hands to threads: one job for some KV heads, or the merge of split jobs.
#pragma once

#include <cstdint>
#include <span>

#include "backend/cpu/attention/schedule.h"
#include "backend/cpu/attention/shares.h"
#include "backend/cpu/kernel_set.h"
#include "backend/cpu/rope.h"
#include "backend/cpu/write.h"
#include "backend/kv_view.h"
#include "plan/plan.h"

namespace pagedkv::cpu {

struct AttentionCall {
  const KernelSet& kernels;
  const KvView& kv;
  const AttentionPlan& plan;
  std::span<const Merge> merges;
  const AttendArguments& with;
  int64_t heads_per_kv;
  const Rotation* rotation;   // Used only with `angles`.
  const Angles* angles;       // Null if the caller rotates.
  const float* sink_logits;   // [query head], or null.
  const float* alibi_slopes;  // The same.
  float* parts;               // [part][query head][part_floats]
  const NewRows* new_rows;    // Null, or each is written by the job that `ends_with_own_key`.

  /// A partial result: the weighted sum of values, then the largest score and the sum of weights.
  [[nodiscard]] static int64_t part_floats(const KvView& kv) { return kv.values.dim + 2; }
  [[nodiscard]] float* part(int64_t index, int64_t head) const {
    return parts + (index * with.q.shape[1] + head) * part_floats(kv);
  }
};

struct AttentionKernels {
  int64_t panel;  // The keys, or value channels, that a tile takes at once. A power of two.
  JoinedRows (*joined_rows)(const KvView& kv);
  /// Runs shares until none is left, and the merges that they complete.
  void (*work)(const AttentionCall& call, ShareQueue& queue);
  void (*merge)(const AttentionCall& call, const Merge& merge, int64_t kv_head);
};

}  // namespace pagedkv::cpu
