#include "pages/books.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/best_effort.h"
#include "base/check.h"

namespace pagedkv {
namespace {

std::vector<int64_t> page_sizes(const Model& model) {
  std::vector<int64_t> bytes;
  bytes.reserve(model.groups.size() + 1);
  for (const GroupSpec& group : model.groups) bytes.push_back(group.page_bytes);
  if (!model.states.empty()) bytes.push_back(model.snapshot_bytes);
  return bytes;
}

Range page_range(int64_t index, int64_t page_size) {
  return {index * page_size, (index + 1) * page_size};
}

/// Whether the table's last page holds nothing any more.
bool last_page_unused(const GroupTable& table, int64_t page_size) {
  return !table.entries.empty() &&
         !table.held.intersects(page_range(table.entries.back().index, page_size));
}

}  // namespace

Books::Books(const Model& model, int64_t memory, int64_t rewind, int64_t spill)
    : model_(model),
      rewind_(std::min(rewind, kEndless)),
      pool_(page_sizes(model), memory, [this](Page* page) { index_.forget(page); }),
      spill_(pool_, spill, [this](Page* page) { index_.forget(page); }),
      index_(model, rewind_, pool_) {}

void Books::acquire(const History& history) {
  for (const GroupTable& table : history.tables) {
    for (const GroupTable::Entry& entry : table.entries) pool_.acquire(entry.page);
  }
  for (const Snapshot& snapshot : history.snapshots) pool_.acquire(snapshot.page);
  PrefixIndex::pin(history.cursor);
}

History Books::open(const std::string& scope, std::span<const Token> prompt) {
  History history = index_.find(scope, prompt);
  acquire(history);
  return history;
}

History Books::fork(const History& parent, int64_t at) {
  History child;
  child.length = at;
  child.visibility = parent.visibility;
  child.visibility.hidden.cut(at);
  child.cursor = parent.cursor;
  for (const GroupTable& from : parent.tables) {
    GroupTable& table = child.tables.emplace_back();
    table.entries.assign(from.entries.begin(), from.from(ceil_div(at, model_.page_size)));
    table.held = from.held;
    table.held.cut(at);
    if (last_page_unused(table, model_.page_size)) table.entries.pop_back();
  }
  child.snapshots.assign(parent.snapshots.begin(),
                         std::ranges::upper_bound(parent.snapshots, at, {}, &Snapshot::position));
  acquire(child);
  index_.move_back(child.cursor, at);
  return child;
}

void Books::truncate(History& history, int64_t length) {
  offer_last_holdings(history, length);
  index_.move_back(history.cursor, length);
  release_from(history, length);
}

void Books::offer_last_holdings(History& history, int64_t position) {
  // Whole pages that the index uses and that others hold too have nothing to tell it. Passing over
  // them saves a fork the walk along its prefix.
  const int64_t page_size = model_.page_size;
  int64_t first = history.cursor.length / page_size;
  for (const GroupTable& table : history.tables) {
    const auto entry =
        std::find_if(table.from(position / page_size), table.entries.end(), [](const auto& held) {
          return held.page->refs == 1 || held.page->spare || held.page->node == nullptr;
        });
    if (entry != table.entries.end()) first = std::min(first, entry->index);
  }
  index_.offer_pages(history, std::max(position, first * page_size));
}

void Books::release_from(History& history, int64_t length) noexcept {
  history.visibility.hidden.cut(length);
  for (GroupTable& table : history.tables) table.held.cut(length);
  history.length = length;
  // Last position first, across all kinds of page, so that a prefix is evicted after its
  // extensions.
  while (true) {
    GroupTable* latest = nullptr;
    for (GroupTable& table : history.tables) {
      if (!last_page_unused(table, model_.page_size)) continue;
      if (latest == nullptr || table.entries.back().index > latest->entries.back().index) {
        latest = &table;
      }
    }
    const int64_t reach = latest != nullptr ? latest->entries.back().index * model_.page_size : 0;
    std::vector<Snapshot>& snapshots = history.snapshots;
    while (!snapshots.empty() && snapshots.back().position > std::max(reach, length)) {
      pool_.release(snapshots.back().page);
      snapshots.pop_back();
    }
    if (latest == nullptr) return;
    pool_.release(latest->entries.back().page);
    latest->entries.pop_back();
  }
}

void Books::close(History& history) noexcept {
  best_effort([&] {
    index_.offer_snapshot(history);
    offer_last_holdings(history, 0);
  });
  release_from(history, 0);
  index_.unpin(history.cursor);
  history = {};
}

void Books::slide(History& history, int64_t sinks, int64_t recent) {
  history.visibility.sinks = sinks;
  history.visibility.recent = recent;
  release_passed(history);
}

void Books::keep(History& history, const RangeSet& ranges) {
  const RangeSet all({0, history.length});
  RangeSet hidden = all.without(ranges.without(history.visibility.hidden));
  std::vector<RangeSet> rests;  // What can throw comes before the first change.
  rests.reserve(history.tables.size());
  for (const GroupTable& table : history.tables) rests.push_back(table.held.without(hidden));
  for (size_t group = 0; group < rests.size(); ++group) {
    drop(history.tables[group], hidden, std::move(rests[group]));
  }
  history.visibility.hidden = std::move(hidden);
}

void Books::release_passed(History& history) noexcept {
  const int64_t earliest = history.length - rewind_;
  for (size_t group = 0; group < history.tables.size(); ++group) {
    best_effort([&] {
      // One query further back than rewinding needs, so that what the last one saw can be read.
      const RangeSet passed = history.visibility.passed(earliest - 1, model_.groups[group].window);
      GroupTable& table = history.tables[group];
      if (!passed.empty()) drop(table, passed, table.held.without(passed));
    });
  }
  std::vector<Snapshot>& snapshots = history.snapshots;
  const auto kept = std::ranges::lower_bound(snapshots, earliest, {}, &Snapshot::position);
  std::for_each(snapshots.begin(), kept, [&](const Snapshot& old) { pool_.release(old.page); });
  snapshots.erase(snapshots.begin(), kept);
}

void Books::drop(GroupTable& table, const RangeSet& positions, RangeSet rest) noexcept {
  if (positions.empty()) return;
  table.held = std::move(rest);
  const int64_t page_size = model_.page_size;
  const auto first = table.from(positions.ranges().front().start / page_size);
  const auto last = table.from(ceil_div(positions.ranges().back().stop, page_size));
  const auto unused = [&](const GroupTable::Entry& entry) {
    return !table.held.intersects(page_range(entry.index, page_size));
  };
  for (auto entry = last; entry != first;) {
    if (unused(*--entry)) pool_.release(entry->page);
  }
  const auto begin = table.entries.begin() + (first - table.entries.cbegin());
  table.entries.erase(std::remove_if(begin, begin + (last - first), unused), last);
}

}  // namespace pagedkv
