#include "pages/page_manager.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/best_effort.h"
#include "base/check.h"
#include "pages/transaction.h"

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

/// Whether the table's last page lies past all that it holds, as it may once `held` is cut.
bool last_page_unused(const GroupTable& table, int64_t page_size) {
  const int64_t end = table.held.empty() ? 0 : table.held.ranges().back().stop;
  return !table.entries.empty() && table.entries.back().index * page_size >= end;
}

}  // namespace

PageManager::PageManager(const Model& model, int64_t memory, int64_t rewind, int64_t spill)
    : model_(model),
      rewind_(std::min(rewind, kEndless)),
      pool_(
          page_sizes(model), memory, spill, [this](Page* page) { index_.remove(page); },
          [this] { return pinned_slabs(); }),
      index_(model, rewind_, pool_) {}

SequencePages PageManager::open(const std::string& scope, std::span<const Token> prompt,
                                bool count) {
  SequencePages sequence = index_.find(scope, prompt, count);
  sequence.link_after(sequences_);
  return sequence;
}

SequencePages PageManager::fork(const SequencePages& parent, int64_t at) {
  SequencePages child;
  child.length = at;
  child.visibility = parent.visibility;
  child.visibility.hidden.cut(at);
  const std::span<const Range> ranges = ranges_before(parent.bidirectional, at);
  child.bidirectional.assign(ranges.begin(), ranges.end());
  child.cursor = parent.cursor.prefix(at);
  for (const GroupTable& from : parent.tables) {
    GroupTable& table = child.tables.emplace_back();
    const std::span shared(from.entries.begin(), from.from(ceil_div(at, model_.page_size)));
    table.entries.reserve(shared.size());
    for (const auto& [index, page] : shared) table.entries.push_back({index, page.share()});
    table.held = from.held;
    table.held.cut(at);
    if (last_page_unused(table, model_.page_size)) table.entries.pop_back();
  }
  const std::span shared(parent.snapshots.begin(),
                         std::ranges::upper_bound(parent.snapshots, at, {}, &Snapshot::position));
  child.snapshots.reserve(shared.size());
  for (const auto& [position, page] : shared) child.snapshots.push_back({position, page.share()});
  child.link_after(sequences_);
  return child;
}

PinnedPages PageManager::new_pins() noexcept {
  PinnedPages pinned;
  pinned.link_after(pins_);
  return pinned;
}

Pool::SlabSet PageManager::pinned_slabs() const {
  Pool::SlabSet slabs;
  const auto add = [&](const PageRef& page) {
    if (page) slabs.insert(&page->slab());  // A pending load may have yet to take it.
  };
  const auto add_entries = [&](const auto& entries) {
    for (const auto& entry : entries) add(entry.page);
  };
  pins_.for_each<PinnedPages>([&](const PinnedPages& pins) { add_entries(pins.table.entries); });
  sequences_.for_each<SequencePages>([&](const SequencePages& sequence) {
    if (sequence.pending == nullptr && !sequence.in_transfer) return;
    for (const GroupTable& table : sequence.tables) add_entries(table.entries);
    add_entries(sequence.snapshots);
    if (sequence.pending == nullptr) return;
    for (const auto& pages : sequence.pending->pages) std::ranges::for_each(pages, add);
    std::ranges::for_each(sequence.pending->snapshots, add);
  });
  return slabs;
}

void PageManager::truncate(SequencePages& sequence, int64_t length) {
  offer_before_release(sequence, length);
  sequence.cursor = sequence.cursor.prefix(length);
  release_from(sequence, length);
}

void PageManager::offer_before_release(SequencePages& sequence, int64_t position) {
  // Offering a full page changes nothing if the index already uses it and another holder keeps it
  // live. Skipping such pages lets a fork close without walking the whole of its prefix.
  const int64_t page_size = model_.page_size;
  int64_t first = sequence.cursor.length() / page_size;
  for (const GroupTable& table : sequence.tables) {
    const auto entry =
        std::find_if(table.from(position / page_size), table.entries.end(), [](const auto& held) {
          return held.page->refs() == 1 || held.page->is_duplicate() || !held.page->is_indexed();
        });
    if (entry != table.entries.end()) first = std::min(first, entry->index);
  }
  index_.offer_pages(sequence, std::max(position, first * page_size));
}

void PageManager::release_from(SequencePages& sequence, int64_t length) noexcept {
  sequence.visibility.hidden.cut(length);
  sequence.bidirectional.resize(ranges_before(sequence.bidirectional, length).size());
  for (GroupTable& table : sequence.tables) table.held.cut(length);
  sequence.length = length;
  // Pages are released tail first across all kinds, so that a prefix is evicted after the pages
  // that follow it.
  while (true) {
    GroupTable* latest = nullptr;
    for (GroupTable& table : sequence.tables) {
      if (!last_page_unused(table, model_.page_size)) continue;
      if (latest == nullptr || table.entries.back().index > latest->entries.back().index) {
        latest = &table;
      }
    }
    const int64_t reach = latest != nullptr ? latest->entries.back().index * model_.page_size : 0;
    std::vector<Snapshot>& snapshots = sequence.snapshots;
    while (!snapshots.empty() && snapshots.back().position > std::max(reach, length)) {
      snapshots.pop_back();
    }
    if (latest == nullptr) return;
    latest->entries.pop_back();
  }
}

void PageManager::close(SequencePages& sequence) noexcept {
  best_effort([&] {
    index_.offer_snapshot(sequence);
    offer_before_release(sequence, 0);
  });
  release_from(sequence, 0);
}

void PageManager::slide(SequencePages& sequence, int64_t sinks, int64_t recent) {
  sequence.visibility.sinks = sinks;
  sequence.visibility.recent = recent;
  release_passed(sequence);
}

void PageManager::keep(SequencePages& sequence, const RangeSet& ranges) {
  const RangeSet all({0, sequence.length});
  RangeSet hidden = all.without(ranges.without(sequence.visibility.hidden));
  std::vector<RangeSet> rests;  // What can throw comes before the first change.
  rests.reserve(sequence.tables.size());
  for (const GroupTable& table : sequence.tables) rests.push_back(table.held.without(hidden));
  for (size_t group = 0; group < rests.size(); ++group) {
    drop(sequence.tables[group], hidden, std::move(rests[group]));
  }
  sequence.visibility.hidden = std::move(hidden);
}

void PageManager::release_passed(SequencePages& sequence) noexcept {
  const int64_t earliest = sequence.length - rewind_;
  for (size_t group = 0; group < sequence.tables.size(); ++group) {
    best_effort([&] {
      // Go back one query further than rewinding needs, so that `read` can still give every key
      // that the last query saw.
      const RangeSet passed = sequence.visibility.passed(earliest - 1, model_.groups[group].window);
      GroupTable& table = sequence.tables[group];
      if (!passed.empty()) drop(table, passed, table.held.without(passed));
    });
  }
  std::vector<Snapshot>& snapshots = sequence.snapshots;
  const auto kept = std::ranges::lower_bound(snapshots, earliest, {}, &Snapshot::position);
  std::for_each(snapshots.begin(), kept, [](Snapshot& old) { old.page.reset(); });
  snapshots.erase(snapshots.begin(), kept);
}

void PageManager::drop(GroupTable& table, const RangeSet& positions, RangeSet rest) noexcept {
  if (positions.empty()) return;
  table.held = std::move(rest);
  const int64_t page_size = model_.page_size;
  const auto first = table.from(positions.ranges().front().start / page_size);
  const auto last = table.from(ceil_div(positions.ranges().back().stop, page_size));
  const auto begin = table.entries.begin() + (first - table.entries.cbegin());
  const auto end = begin + (last - first);
  for (auto entry = end; entry != begin;) {
    --entry;
    if (!table.held.intersects(page_range(entry->index, page_size))) entry->page.reset();
  }
  const auto released = [](const GroupTable::Entry& entry) { return !entry.page; };
  table.entries.erase(std::remove_if(begin, end, released), end);
}

}  // namespace pagedkv
