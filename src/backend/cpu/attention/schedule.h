// Cuts a plan into jobs. The cuts follow from shapes alone, never from the thread count, so every
// machine with the same kernels adds the same numbers in the same order.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "plan/plan.h"

namespace pagedkv::cpu {

/// Where a job leaves its result for one token.
struct Part {
  int64_t merge = kWhole;
  int64_t index = 0;  // Among all partial results.

  static constexpr int64_t kWhole = -1;  // The job sees all of the token's keys.
};

/// A share of a pass: some of its tokens over some of its spans.
struct Job {
  std::span<const int32_t> tokens;
  std::span<const Span> spans;
  std::vector<Part> parts;  // [token of the job]
  int64_t least_heads = 1;  // The KV heads that one of its tasks takes, if as many are left.
  int64_t most_heads = 1;
  int64_t keys = 0;
  int64_t head_cost = 0;           // For one KV head, in row-key products.
  int64_t later_cost = 0;          // Of all the jobs after it.
  bool ends_with_own_key = false;  // It has one token, whose key is its last.
};

/// The most rows of each KV head (tokens x query heads) for which a task takes several heads.
struct JoinedRows {
  int64_t together = 0;  // It takes each block through all of them at once.
  int64_t in_turn = 0;   // It takes each block through one after the other.

  auto operator<=>(const JoinedRows&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// The partial results of a token, which lie side by side. One that sees no key has none.
struct Merge {
  int64_t token = 0;
  int64_t first_part = 0;
  int64_t part_count = 0;
};

struct Schedule {
  /// `plan` outlives it.
  Schedule(const AttentionPlan& plan, int64_t kv_head_count, int64_t heads_per_kv,
           JoinedRows joined = {});

  int64_t kv_heads;
  std::vector<Job> jobs;  // Those with the costliest tasks first.
  std::vector<Merge> merges;
  int64_t part_count = 0;
  bool decodes = false;  // Each token's key is read by one job alone, which `ends_with_own_key`.
  int64_t most_tasks = 0;
  int64_t cost = 0;  // Of all tasks.
};

}  // namespace pagedkv::cpu
