#pragma once

#include <cstdint>
#include <span>

#include "plan/plan.h"

namespace pagedkv {

/// The keys that any of some queries sees, and those that all of them see.
class QueryBounds {
 public:
  QueryBounds(const AttentionPlan& plan, std::span<const int32_t> tokens);

  /// The keys of `span`, counted from its first, that at least one query may see.
  [[nodiscard]] int64_t start(const Span& span) const;
  [[nodiscard]] int64_t stop(const Span& span) const;

  /// Whether every query sees those keys of `span`.
  [[nodiscard]] bool all_see(const Span& span, int64_t start, int64_t stop) const;

 private:
  Query any_;  // The widest of their bounds.
  Query all_;  // The narrowest.
  int64_t last_token_ = 0;
};

}  // namespace pagedkv
