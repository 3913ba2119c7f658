// Turns lists of pages into an `AttentionPlan`. It needs no pool, so the pages may be anyone's.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "plan/plan.h"
#include "plan/query_group.h"
#include "plan/sharing.h"
#include "plan/visibility.h"

namespace pagedkv {

/// Gives the number of the page with an index. Only pages that hold a visible key are asked for.
using PageFinder = std::function<int64_t(int64_t index)>;

/// One sequence of a batch. Its queries are its last tokens.
struct PlanRequest {
  /// The stored tokens, the new ones among them. Token i lies in slot i % page_size of the page
  /// with index i / page_size.
  int64_t length = 0;
  /// Of each query. With more queries than tokens the first ones are negative, and see nothing.
  std::span<const int64_t> positions;
  PageFinder page_at;
  std::span<const int64_t> parents{};      // For a tree: each new token's parent, or -1.
  const Visibility* visibility = nullptr;  // Null if nothing but the window hides keys.
  std::span<const Range> bidirectional{};  // Of positions, in order. Other queries are causal.
};

class PlanBuilder {
 public:
  explicit PlanBuilder(int64_t page_size, Window window = {})
      : page_size_(page_size), window_(window) {}

  void reserve(size_t requests, size_t tokens);

  /// The capacity for that many queries, and for groups that read that many `pages` in all. Only
  /// consecutive groups may read the same page, each in slots of its own.
  [[nodiscard]] PlanCapacity capacity(int64_t queries, int64_t pages) const;

  /// Its queries become the plan's next tokens.
  void add(const PlanRequest& request);
  /// The same for queries whose keys are given, so that the window does not count.
  void add(const QueryGroup& group, const PageFinder& page_at);

  /// Finds the requests that begin with the same pages, and lets them read those once.
  /// `shared_tokens` is that of a `PlanCapacity`.
  [[nodiscard]] AttentionPlan finish(int64_t shared_tokens = INT64_MAX) &&;

 private:
  int64_t page_size_;
  Window window_;
  AttentionPlan plan_;
  std::vector<Reader> readers_;
};

}  // namespace pagedkv
