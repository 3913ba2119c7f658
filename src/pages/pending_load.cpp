#include "pages/pending_load.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace pagedkv {

Outline outline_of(const SequencePages& sequence) {
  Outline outline;
  outline.scope = sequence.cursor.scope();
  outline.tokens = sequence.cursor.tokens();
  outline.length = sequence.length;
  outline.visibility = sequence.visibility;
  outline.bidirectional = sequence.bidirectional;
  for (const GroupTable& table : sequence.tables) outline.held.push_back(table.held);
  for (const Snapshot& snapshot : sequence.snapshots)
    outline.snapshots.push_back(snapshot.position);
  return outline;
}

PendingLoad::PendingLoad(PageManager& manager, const Outline& outline, bool share)
    : manager_(manager), sequence_(manager.open(outline.scope, {})) {
  const int64_t page_size = manager.model().page_size;
  sequence_.in_transfer = true;
  sequence_.bidirectional = outline.bidirectional;
  manager.index().extend(sequence_, outline.tokens);  // This adds only the ids, as it has no pages.
  sequence_.length = outline.length;
  sequence_.visibility = outline.visibility;
  for (size_t group = 0; group < outline.held.size(); ++group) {
    GroupTable& table = sequence_.tables[group];
    table.held = outline.held[group];
    int64_t index = 0;
    for (const Range range : table.held.ranges()) {
      index = std::max(index, range.start / page_size);
      while (index * page_size < range.stop) table.entries.push_back({index++});
    }
  }
  for (const int64_t position : outline.snapshots) sequence_.snapshots.push_back({position});
  missing_.reserve(sequence_.tables.size() + 1);
  if (share) manager.index().share_pages(sequence_);
  const auto count_missing = [&](const auto& entries) {
    missing_.push_back(std::ranges::count_if(entries, [](const auto& at) { return !at.page; }));
  };
  for (const GroupTable& table : sequence_.tables) count_missing(table.entries);
  if (!manager.model().states.empty()) count_missing(sequence_.snapshots);
}

int64_t PendingLoad::missing_bytes() const {
  int64_t bytes = 0;
  for (size_t kind = 0; kind < missing_.size(); ++kind) {
    const int64_t more =
        checked_mul(missing_[kind], manager_.pool().memory().page_bytes(kind), "load: size");
    bytes = checked_add(bytes, more, "load: size");
  }
  return bytes;
}

bool PendingLoad::may_evict() const {
  const Pool& pool = manager_.pool();
  return pool.cached_bytes() > 0 && pool.may_evict(static_cast<double>(missing_bytes())) && fits();
}

void PendingLoad::reserve() {
  const int64_t page_size = manager_.model().page_size;
  std::vector<std::vector<PageRef>> taken = manager_.pool().take(missing_);
  for (const auto& pages : taken) {
    for (const PageRef& page : pages) new_.insert(page.get());
  }
  for (size_t group = 0; group < sequence_.tables.size(); ++group) {
    GroupTable& table = sequence_.tables[group];
    auto next = taken[group].begin();
    for (auto& [index, page] : table.entries) {
      if (page) continue;
      const Range held = table.first_held_slots(index, page_size);
      const int64_t filled = std::min(page_size, sequence_.length - index * page_size);
      page = std::move(*next++);
      page->slots = {.filled = static_cast<int32_t>(filled),
                     .first = static_cast<int32_t>(held.start),
                     .has_gap = held.stop < filled};
    }
  }
  size_t next = 0;
  for (Snapshot& snapshot : sequence_.snapshots) {
    if (!snapshot.page) snapshot.page = std::move(taken.back()[next++]);
  }
}

SequencePages PendingLoad::finish() {
  manager_.index().offer_pages(sequence_, 0);
  manager_.index().offer_snapshot(sequence_);
  manager_.release_passed(sequence_);
  sequence_.in_transfer = false;
  return std::move(sequence_);
}

}  // namespace pagedkv
