// Finds the sequences of a batch that begin with the same pages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "plan/plan.h"

namespace pagedkv {

/// The most shared passes of a token. Each costs it one more partial result to merge.
inline constexpr int64_t kMaxSharedLevels = 4;

/// The tokens of one sequence, and the spans of the plan that are in no pass of theirs yet.
struct Reader {
  size_t first_token = 0;
  size_t token_count = 0;
  size_t first_span = 0;
  size_t span_count = 0;
};

/// Adds passes that hold each span of each reader once. Readers that begin with the same spans get
/// one pass for those. The outcome depends on what is shared, never on the numbers of pages.
/// It shares less where that keeps within `PlanCapacity::shared_tokens`.
void add_passes(std::span<const Reader> readers, AttentionPlan& plan, int64_t shared_tokens);

}  // namespace pagedkv
