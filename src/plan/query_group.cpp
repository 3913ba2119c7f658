#include "plan/query_group.h"

#include <algorithm>

namespace pagedkv {
namespace {

Range hull_of(const RangeSet& keys) {
  return {keys.ranges().front().start, keys.ranges().back().stop};
}

/// How many of `keys` lie in `range`.
int64_t count_within(const RangeSet& keys, Range range) {
  int64_t count = 0;
  for (const Range each : keys.ranges()) {
    count +=
        std::max<int64_t>(0, std::min(each.stop, range.stop) - std::max(each.start, range.start));
  }
  return count;
}

}  // namespace

bool QueryGroup::admits(const RangeSet& keys) const {
  if (queries_.empty()) return true;
  if (keys.empty() || keys_.empty()) return keys.empty() == keys_.empty();
  const Range theirs = hull_of(keys_);
  const Range mine = hull_of(keys);
  // Where both reach, they must have the same gaps.
  const int64_t common = count_within(keys, theirs);
  if (keys.without(keys_).intersects(theirs) || common != count_within(keys_, mine)) return false;
  // Kernels multiply each query of a job with each of its keys, which is waste if few are common.
  // One new key is always allowed, so that even a window of one is grouped as in a `Cache`.
  return count_within(keys, mine) - common <= std::max<int64_t>(common, 1);
}

void QueryGroup::add(int64_t position, const RangeSet& keys) {
  const Range hull = keys.empty() ? Range{0, 0} : hull_of(keys);
  queries_.push_back({.position = position,
                      .first_sink = hull.start,
                      .first_recent = hull.start,
                      .last_visible = hull.stop - 1});
  std::vector<Range> both(keys_.ranges().begin(), keys_.ranges().end());
  both.insert(both.end(), keys.ranges().begin(), keys.ranges().end());
  keys_ = RangeSet::from(both);
}

}  // namespace pagedkv
