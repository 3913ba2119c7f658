// Cuts a plan into tasks. The cuts follow from shapes alone, never from the thread count, so every
// machine with the same kernels adds the same numbers in the same order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "plan/plan.h"

namespace pagedkv::cpu {

/// A share of a pass: some of its tokens over some of its spans.
struct Job {
  std::span<const int32_t> tokens;
  std::span<const Span> spans;
  std::vector<int64_t> parts;  // [token of the job]: where its partial result goes, or kWhole.
  int64_t heads = 1;           // The most KV heads that one of its tasks takes.
  int64_t cost = 0;            // Of such a task, in row-key products.

  static constexpr int64_t kWhole = -1;  // The job sees all of the token's keys.
};

struct HeadRange {
  int64_t first = 0;
  int64_t count = 0;
};

/// What a thread takes at once: one job for some KV heads.
struct Share {
  size_t job = 0;
  HeadRange heads;
};

/// The partial results of a token, which lie side by side. One that sees no key has none.
struct Merge {
  int64_t token = 0;
  int64_t first_part = 0;
  int64_t part_count = 0;
};

struct Schedule {
  /// `plan` outlives it. A job of up to `joined_rows` rows (tokens x `heads_per_kv`) has tasks of
  /// several KV heads. All others have tasks of one.
  Schedule(const AttentionPlan& plan, int64_t kv_heads, int64_t heads_per_kv,
           int64_t joined_rows = 0);

  std::vector<Job> jobs;      // The costliest first.
  std::vector<Share> shares;  // In the order of their jobs.
  std::vector<Merge> merges;
  int64_t part_count = 0;
  int64_t cost = 0;  // Of all tasks.
};

}  // namespace pagedkv::cpu
