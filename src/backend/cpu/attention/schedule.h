// Cuts a plan into tasks. The cuts follow from shapes alone, never from the thread count, so every
// machine with the same kernels adds the same numbers in the same order.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/plan.h"

namespace pagedkv::cpu {

/// A share of a pass: some of its tokens over some of its spans. It is one task for each KV head.
struct Job {
  std::span<const int32_t> tokens;
  std::span<const Span> spans;
  std::vector<int64_t> parts;  // [token of the job]: where its partial result goes, or kWhole.
  int64_t cost = 0;            // Of one head, in row-key products.

  static constexpr int64_t kWhole = -1;  // The job sees all of the token's keys.
};

/// The partial results of a token, which lie side by side. One that sees no key has none.
struct Merge {
  int64_t token = 0;
  int64_t first_part = 0;
  int64_t part_count = 0;
};

struct Schedule {
  /// `plan` outlives it.
  Schedule(const AttentionPlan& plan, int64_t kv_heads, int64_t heads_per_kv);

  std::vector<Job> jobs;  // The costliest first.
  std::vector<Merge> merges;
  int64_t part_count = 0;
  int64_t cost = 0;  // Of all tasks.
};

}  // namespace pagedkv::cpu
