#pragma once

#include <algorithm>
#include <cstdint>

#include "model/window.h"
#include "plan/range_set.h"

namespace pagedkv {

/// What `slide` and `keep` leave in view for a sequence, on top of each layer's `Window`.
/// `PlanBuilder` turns it into the bounds of each `Query`, and the bookkeeping releases the rest.
struct Visibility {
  int64_t sinks = 0;
  int64_t recent = kEndless;
  RangeSet hidden;

  /// The first position after the sinks that a query at `position` sees. Among the sinks, only the
  /// window counts.
  [[nodiscard]] int64_t first_recent(int64_t position, Window window) const {
    return std::max({sinks, position - recent + 1, window.first_key(position)});
  }

  /// The keys that a query at `position`, and every later one, has left behind.
  [[nodiscard]] RangeSet passed(int64_t position, Window window) const {
    RangeSet keys({0, window.first_key(position)});
    keys.append({sinks, first_recent(position, window)});
    return keys;
  }
};

}  // namespace pagedkv
