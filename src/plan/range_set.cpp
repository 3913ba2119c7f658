#include "plan/range_set.h"

#include <algorithm>

namespace pagedkv {

RangeSet RangeSet::from(std::span<const Range> ranges) {
  std::vector<Range> sorted(ranges.begin(), ranges.end());
  std::ranges::sort(sorted, {}, &Range::start);
  RangeSet set;
  for (const Range range : sorted) set.append(range);
  return set;
}

void RangeSet::append(Range range) {
  if (range.start >= range.stop) return;
  if (ranges_.empty() || ranges_.back().stop < range.start) {
    ranges_.push_back(range);
  } else {
    ranges_.back().stop = std::max(ranges_.back().stop, range.stop);
  }
}

void RangeSet::reserve_one() { ranges_.reserve(ranges_.size() + 1); }

void RangeSet::cut(int64_t stop) noexcept {
  while (!ranges_.empty() && ranges_.back().start >= stop) ranges_.pop_back();
  if (!ranges_.empty()) ranges_.back().stop = std::min(ranges_.back().stop, stop);
}

RangeSet RangeSet::without(const RangeSet& other) const {
  RangeSet rest;
  for (Range range : ranges_) {
    auto cut = other.reaching(range.start);
    for (; cut != other.ranges_.end() && cut->start < range.stop; ++cut) {
      rest.append({range.start, cut->start});
      range.start = cut->stop;
    }
    rest.append(range);
  }
  return rest;
}

bool RangeSet::contains(Range range) const {
  if (range.start >= range.stop) return true;
  const auto found = reaching(range.start);
  return found != ranges_.end() && found->start <= range.start && found->stop >= range.stop;
}

bool RangeSet::intersects(Range range) const {
  const auto found = reaching(range.start);
  return range.start < range.stop && found != ranges_.end() && found->start < range.stop;
}

std::vector<Range>::const_iterator RangeSet::reaching(int64_t position) const {
  return std::ranges::upper_bound(ranges_, position, {}, &Range::stop);
}

}  // namespace pagedkv
