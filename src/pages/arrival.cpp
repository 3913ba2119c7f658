#include "pages/arrival.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace pagedkv {
namespace {

/// The first range of `held` that reaches into page `index`, as slots of that page.
Range first_run(const RangeSet& held, int64_t index, int64_t page_size) {
  const int64_t start = index * page_size;
  const Range run = *std::ranges::upper_bound(held.ranges(), start, {}, &Range::stop);
  return {std::max<int64_t>(run.start - start, 0), std::min(run.stop - start, page_size)};
}

}  // namespace

Outline outline_of(const History& history) {
  Outline outline;
  outline.scope = PrefixIndex::scope(history.cursor);
  outline.tokens = PrefixIndex::tokens(history.cursor);
  outline.length = history.length;
  outline.visibility = history.visibility;
  for (const GroupTable& table : history.tables) outline.held.push_back(table.held);
  for (const Snapshot& snapshot : history.snapshots) outline.snapshots.push_back(snapshot.position);
  return outline;
}

void let_go(Books& books, History& history) noexcept {
  const auto release = [&](const auto& holders) {
    for (auto holder = holders.rbegin(); holder != holders.rend(); ++holder) {
      if (holder->page != nullptr) books.pool().release(holder->page);
    }
  };
  release(history.snapshots);
  for (const GroupTable& table : history.tables) release(table.entries);
  if (history.cursor.node != nullptr) books.index().unpin(history.cursor);
  history = {};
}

Arrival::Arrival(Books& books, const Outline& outline, bool share)
    : books_(books), history_(books.open(outline.scope, {})) {
  try {
    const int64_t page_size = books.model().page_size;
    books.index().extend(history_, outline.tokens);  // It has no page to offer yet.
    history_.length = outline.length;
    history_.visibility = outline.visibility;
    for (size_t group = 0; group < outline.held.size(); ++group) {
      GroupTable& table = history_.tables[group];
      table.held = outline.held[group];
      int64_t index = 0;
      for (const Range range : table.held.ranges()) {
        index = std::max(index, range.start / page_size);
        while (index * page_size < range.stop) table.entries.push_back({index++});
      }
      missing_.push_back(std::ssize(table.entries));
    }
    for (const int64_t position : outline.snapshots) history_.snapshots.push_back({position});
    if (!books.model().states.empty()) missing_.push_back(std::ssize(outline.snapshots));
    if (share) share_resident();
  } catch (...) {
    abandon();
    throw;
  }
}

void Arrival::share_resident() {
  const int64_t page_size = books_.model().page_size;
  const auto hold = [&](Page*& place, Page* page, size_t kind) {
    books_.pool().acquire(place = page);
    --missing_[kind];
  };
  const Cursor& cursor = history_.cursor;
  for (const PrefixNode* node = cursor.node; node->parent != nullptr; node = node->parent) {
    if (node->start >= cursor.length) continue;
    const int64_t stop = std::min(node->stop(), cursor.length);
    const auto snapshot =
        std::ranges::lower_bound(history_.snapshots, stop, {}, &Snapshot::position);
    if (node->snapshot != nullptr && node->stop() == stop && snapshot != history_.snapshots.end() &&
        snapshot->position == stop) {
      hold(snapshot->page, node->snapshot, books_.snapshot_kind());
    }
    if (stop % page_size != 0 && stop != history_.length) continue;
    const int64_t index = node->start / page_size;
    for (size_t group = 0; group < history_.tables.size(); ++group) {
      GroupTable& table = history_.tables[group];
      const auto entry = table.entries.begin() + (table.from(index) - table.entries.cbegin());
      Page* page = node->pages[group];
      if (page != nullptr && entry != table.entries.end() && entry->index == index &&
          page->first <= first_run(table.held, index, page_size).start) {
        hold(entry->page, page, group);
      }
    }
  }
}

int64_t Arrival::missing_bytes() const {
  int64_t bytes = 0;
  for (size_t kind = 0; kind < missing_.size(); ++kind) {
    const int64_t more = checked_mul(missing_[kind], books_.pool().page_bytes(kind), "load: size");
    bytes = checked_add(bytes, more, "load: size");
  }
  return bytes;
}

bool Arrival::fits() { return books_.spill().fits(missing_); }

void Arrival::reserve() {
  const int64_t page_size = books_.model().page_size;
  const std::vector<std::vector<Page*>> taken = books_.spill().take(missing_);
  for (size_t group = 0; group < history_.tables.size(); ++group) {
    GroupTable& table = history_.tables[group];
    auto next = taken[group].begin();
    for (auto& [index, page] : table.entries) {
      if (page != nullptr) continue;
      const Range run = first_run(table.held, index, page_size);
      page = *next++;
      page->filled = static_cast<int32_t>(std::min(page_size, history_.length - index * page_size));
      page->first = static_cast<int32_t>(run.start);
      page->holed = run.stop < page->filled;
    }
  }
  size_t next = 0;
  for (Snapshot& snapshot : history_.snapshots) {
    if (snapshot.page == nullptr) snapshot.page = taken.back()[next++];
  }
  for (const auto& pages : taken) new_.insert(pages.begin(), pages.end());
}

History Arrival::finish() {
  books_.index().offer_pages(history_, 0);
  books_.index().offer_snapshot(history_);
  books_.release_passed(history_);
  return std::exchange(history_, {});
}

}  // namespace pagedkv
