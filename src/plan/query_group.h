#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/plan.h"
#include "plan/range_set.h"

namespace pagedkv {

/// Consecutive queries of one request that can attend together, whatever keys each of them sees.
/// A `Query` has one first and one last key, so each must see all of the group's keys in between.
class QueryGroup {
 public:
  /// Whether a query that sees `keys` can join, and would gain from it.
  [[nodiscard]] bool admits(const RangeSet& keys) const;

  void add(int64_t position, const RangeSet& keys);

  [[nodiscard]] std::span<const Query> queries() const { return queries_; }
  /// Those that any of the queries sees.
  [[nodiscard]] const RangeSet& keys() const { return keys_; }

 private:
  std::vector<Query> queries_;
  RangeSet keys_;
};

}  // namespace pagedkv
