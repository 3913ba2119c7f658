#include "pages/history.h"

#include <iterator>

namespace pagedkv {
namespace {

/// `at`, or an earlier position if a query at `at` would see a key that is gone. No position
/// between the two works either: a key stays in view from its own position on.
int64_t before_lost_keys(const History& history, const GroupTable& table, int64_t window,
                         int64_t at) {
  const Visibility& visibility = history.visibility;
  const RangeSet lost = RangeSet({0, at}).without(visibility.hidden).without(table.held);
  const RangeSet needed = lost.without(visibility.passed(at, window));
  if (needed.empty()) return at;
  // The query just after a lost key needs it, so the whole of that lost range is ruled out.
  const int64_t key = needed.ranges().front().start;
  return std::ranges::upper_bound(lost.ranges(), key, {}, &Range::stop)->start;
}

int64_t latest_snapshot(const History& history, int64_t at) {
  const auto later = std::ranges::upper_bound(history.snapshots, at, {}, &Snapshot::position);
  return later == history.snapshots.begin() ? 0 : std::prev(later)->position;
}

}  // namespace

int64_t rewind_point(const Model& model, const History& history, int64_t at) {
  while (true) {
    int64_t point = model.states.empty() ? at : latest_snapshot(history, at);
    for (size_t group = 0; group < model.groups.size(); ++group) {
      point = before_lost_keys(history, history.tables[group], model.groups[group].window, point);
    }
    if (point == at) return at;
    at = point;
  }
}

}  // namespace pagedkv
