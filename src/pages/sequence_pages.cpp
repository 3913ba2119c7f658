#include "pages/sequence_pages.h"

#include <iterator>

namespace pagedkv {
namespace {

template <class Entry>
void release_tail_first(std::vector<Entry>& entries) {
  while (!entries.empty()) entries.pop_back();
}

/// `at`, or an earlier position if a query at `at` would see a key that is gone. No position
/// between the two works either: a key stays in view from its own position on.
int64_t before_lost_keys(const SequencePages& sequence, const GroupTable& table, Window window,
                         int64_t at) {
  if (table.held.contains({0, at})) return at;  // The usual case needs none of the sets below.
  const Visibility& visibility = sequence.visibility;
  const RangeSet lost = RangeSet({0, at}).without(visibility.hidden).without(table.held);
  const RangeSet needed = lost.without(visibility.passed(at, window));
  if (needed.empty()) return at;
  // The query just after a lost key needs it, so the whole of that lost range is ruled out,
  // except where a chunk starts.
  const int64_t key = needed.ranges().front().start;
  return std::max(std::ranges::upper_bound(lost.ranges(), key, {}, &Range::stop)->start,
                  window.chunk_start(at));
}

int64_t latest_snapshot(const SequencePages& sequence, int64_t at) {
  const auto later = std::ranges::upper_bound(sequence.snapshots, at, {}, &Snapshot::position);
  return later == sequence.snapshots.begin() ? 0 : std::prev(later)->position;
}

}  // namespace

Range GroupTable::first_held_slots(int64_t index, int64_t page_size) const {
  const int64_t start = index * page_size;
  const Range range = *std::ranges::upper_bound(held.ranges(), start, {}, &Range::stop);
  return {std::max<int64_t>(range.start - start, 0), std::min(range.stop - start, page_size)};
}

SequencePages::~SequencePages() {
  release_tail_first(snapshots);
  for (GroupTable& table : tables) release_tail_first(table.entries);
}

PinnedPages::~PinnedPages() { release_tail_first(table.entries); }

int64_t rewind_point(const Model& model, const SequencePages& sequence, int64_t at) {
  while (true) {
    int64_t point = model.states.empty() ? at : latest_snapshot(sequence, at);
    for (size_t group = 0; group < model.groups.size(); ++group) {
      point = before_lost_keys(sequence, sequence.tables[group], model.groups[group].window, point);
    }
    point = whole_length(sequence.bidirectional, point);
    if (point == at) return at;
    at = point;
  }
}

}  // namespace pagedkv
