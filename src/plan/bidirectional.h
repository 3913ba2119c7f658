#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "pagedkv/sequence.h"

namespace pagedkv {

/// The ranges of a sequence's positions whose tokens all see one another. They are in order, have
/// at least two tokens each, and may touch but not overlap. What is stored for such a token depends
/// on the rest of its range, so a sequence can never end inside one.
using BidirectionalRanges = std::vector<Range>;

/// The ranges that end after `position`.
inline std::span<const Range> ranges_after(std::span<const Range> ranges, int64_t position) {
  return {std::ranges::upper_bound(ranges, position, {}, &Range::stop), ranges.end()};
}

/// The ranges that start before `position`.
inline std::span<const Range> ranges_before(std::span<const Range> ranges, int64_t position) {
  return {ranges.begin(), std::ranges::lower_bound(ranges, position, {}, &Range::start)};
}

/// The greatest length up to `length` that does not end inside a range.
inline int64_t whole_length(std::span<const Range> ranges, int64_t length) {
  const std::span<const Range> later = ranges_after(ranges, length);
  return later.empty() ? length : std::min(length, later.front().start);
}

/// Whether `ranges` follow the rules above, within the first `length` positions.
inline bool are_bidirectional_ranges(std::span<const Range> ranges, int64_t length) {
  int64_t least = 0;
  for (const Range range : ranges) {
    if (range.start < least || range.start >= length || range.stop <= range.start + 1) return false;
    least = range.stop;
  }
  return least <= length;
}

}  // namespace pagedkv
