#pragma once

#include <algorithm>
#include <cstdint>

#include "model/model.h"
#include "plan/range_set.h"

namespace pagedkv {

/// What `slide` and `keep` leave in view for a sequence, on top of each layer's window.
/// `PlanBuilder` turns it into the bounds of each `Query`, and the bookkeeping releases the rest.
struct Visibility {
  int64_t sinks = 0;
  int64_t recent = kEndless;
  RangeSet hidden;

  /// The first position that a query at `position` sees among the sinks, and among the others.
  [[nodiscard]] static int64_t first_sink(int64_t position, int64_t window) {
    return std::max<int64_t>(0, position - window + 1);
  }
  [[nodiscard]] int64_t first_recent(int64_t position, int64_t window) const {
    return std::max(sinks, position - std::min(window, recent) + 1);
  }

  /// The keys that a query at `position`, and every later one, has left behind.
  [[nodiscard]] RangeSet passed(int64_t position, int64_t window) const {
    RangeSet keys({0, first_sink(position, window)});
    keys.append({sinks, first_recent(position, window)});
    return keys;
  }
};

}  // namespace pagedkv
