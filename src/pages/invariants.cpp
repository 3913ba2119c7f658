#include "pages/invariants.h"

#include <algorithm>
#include <functional>
#include <stdexcept>

#include "base/check.h"
#include "pages/prefix_node.h"
#include "pages/transaction.h"

namespace pagedkv {
namespace {

/// `invariant` is the name of a paragraph in invariants.h.
template <class... Parts>
void expect(bool holds, const char* invariant, const Parts&... parts) {
  if (!holds) fail<std::logic_error>(invariant, ": ", parts...);
}

template <class... Parts>
void expect_of(const Page& page, bool holds, const char* invariant, const Parts&... parts) {
  if (!holds) expect(false, invariant, "the page at ", page.address(), " ", parts...);
}

void expect_count(const char* invariant, const char* what, int64_t recorded, int64_t counted) {
  expect(recorded == counted, invariant, what, " is ", recorded, ", but a recount gives ", counted);
}

}  // namespace

void InvariantChecker::check(const PageManager& manager,
                             std::span<const Cursor* const> other_cursors) {
  InvariantChecker checker(manager);
  manager.sequences_.for_each<SequencePages>(
      [&](const SequencePages& sequence) { checker.count_sequence(sequence); });
  manager.pins_.for_each<PinnedPages>([&](const PinnedPages& pinned) {
    for (const GroupTable::Entry& entry : pinned.table.entries) ++checker.tally(*entry.page).refs;
  });
  for (const Cursor* cursor : other_cursors) checker.count_cursor(*cursor);
  checker.check_index();
  checker.count_queues();
  const Pool& pool = manager.pool_;
  expect_count("Slabs", "cached_bytes", pool.cached_bytes(), checker.check_region(pool.memory_));
  checker.check_region(pool.spill_);
  expect(std::ssize(pool.spill_.slabs_) * pool.slab_bytes_ <= pool.spill_file_bytes_, "Slabs",
         "the spill region has slabs past the end of its file");
}

InvariantChecker::InvariantChecker(const PageManager& manager)
    : manager_(manager), pool_(manager.pool_), page_size_(manager.model().page_size) {
  size_t pages = 0;
  for (const Region* region : {&pool_.memory_, &pool_.spill_}) {
    for (const Slab& slab : region->slabs_) {
      first_tally_.push_back(pages);
      pages += slab.pages.size();
    }
  }
  tallies_.resize(pages);
}

InvariantChecker::Tally& InvariantChecker::tally(const Page& page) {
  const Slab& slab = page.slab();
  const bool spilled = slab.address >= pool_.memory_.capacity();
  const size_t number = spilled ? (slab.address - pool_.spill_.address()) / pool_.slab_bytes_ +
                                      pool_.memory_.slabs_.size()
                                : slab.address / pool_.slab_bytes_;
  const auto place =
      static_cast<size_t>((page.address() - slab.address) / pool_.memory_.page_bytes(slab.kind));
  expect_of(page, place < slab.pages.size() && slab.pages[place] == &page, "Slabs",
            "is not at its place in its slab");
  return tallies_.at(first_tally_.at(number) + place);
}

// Checking each backward link also ends the walk if the list runs in a circle.
template <class Item, class Visit>
void InvariantChecker::for_each(const IntrusiveList<Item>& list, const char* name,
                                const Visit& visit) {
  const Item* previous = nullptr;
  for (const Item* item = list.front_; item != nullptr; item = item->next_) {
    expect(item->previous_ == previous, "States", name, " has a broken link");
    visit(*item);
    previous = item;
  }
  expect(list.back_ == previous, "States", name, " has a broken end");
}

// A null reference is a page that a pending load has yet to take.
void InvariantChecker::count_sequence(const SequencePages& sequence) {
  for (size_t group = 0; group < sequence.tables.size(); ++group) count_table(sequence, group);
  int64_t previous = 0;
  for (const auto& [position, page] : sequence.snapshots) {
    expect(previous < position && position <= sequence.length, "Tables", "the snapshot at ",
           position, " is out of order");
    previous = position;
    if (!page) continue;
    ++tally(*page).refs;
    expect_of(*page, page->slab().kind == manager_.snapshot_kind(), "Tables", "is no snapshot");
    expect_of(*page, !page->is_indexed() || page->node_->stop() == position, "Index",
              "is indexed at another position than a sequence has it");
  }
  expect(sequence.cursor.length() <= sequence.length, "Index", "a cursor is past its sequence");
  count_cursor(sequence.cursor);
  check_ranges(sequence);
  if (sequence.pending == nullptr) return;
  expect(sequence.pending->sequence == &sequence, "References", "a sequence has another's step");
  count_step(*sequence.pending);
}

void InvariantChecker::count_table(const SequencePages& sequence, size_t group) {
  const GroupTable& table = sequence.tables[group];
  auto entry = table.entries.begin();
  int64_t index = 0;
  for (const Range held : table.held.ranges()) {
    expect(held.stop <= sequence.length, "Tables", "a sequence holds positions past its end");
    for (index = std::max(index, held.start / page_size_); index * page_size_ < held.stop;
         ++index) {
      expect(entry != table.entries.end() && entry->index == index, "Tables", "page ", index,
             " is missing or out of order");
      const Page* page = (entry++)->page.get();
      if (page == nullptr) continue;
      const int64_t start = index * page_size_;
      Tally& found = tally(*page);
      ++found.refs;
      found.slots_seen = std::max(found.slots_seen, std::min(page_size_, sequence.length - start));
      expect_of(*page, page->slab().kind == group, "Tables", "is of another group");
      expect_of(*page, page->slots.first <= std::max<int64_t>(held.start - start, 0), "Slots",
                "is held from before its first slot");
      expect_of(*page, !page->is_indexed() || page->node_->start / page_size_ == index, "Index",
                "is indexed at another position than a sequence has it");
    }
  }
  expect(entry == table.entries.end(), "Tables", "a table has a page with no held position");
}

void InvariantChecker::count_step(const PendingAppend& append) {
  for (const std::vector<PageRef>& pages : append.pages) {
    for (const PageRef& page : pages) {
      Tally& found = tally(*page);
      ++found.refs;
      ++found.writers;
      found.first_written = &page == pages.data() ? append.sequence->length % page_size_ : 0;
    }
  }
  for (const PageRef& snapshot : append.snapshots) ++tally(*snapshot).refs;
}

void InvariantChecker::count_cursor(const Cursor& cursor) {
  expect(cursor.node_ != nullptr && cursor.length_ <= cursor.node_->stop(), "Index",
         "a cursor is past its node");
  expect(cursor.length_ >= cursor.last_node()->range_stop(), "Ranges",
         "a cursor is inside a range");
  ++cursors_[cursor.node_];
}

void InvariantChecker::check_ranges(const SequencePages& sequence) {
  expect(are_bidirectional_ranges(sequence.bidirectional, sequence.length), "Ranges",
         "those of a sequence are out of order, or reach past its end");
  std::vector<Range> indexed;
  for (const PrefixNode* node = sequence.cursor.last_node(); node != nullptr; node = node->parent) {
    if (!node->range_tokens().empty())
      indexed.insert(indexed.begin(), {node->start, node->range_stop()});
  }
  expect(
      std::ranges::equal(indexed, ranges_before(sequence.bidirectional, sequence.cursor.length())),
      "Ranges", "those of a sequence differ from those on its cursor's path");
}

void InvariantChecker::check_range(const PrefixNode& node) {
  const PrefixNode& parent = *node.parent;
  const int64_t count = std::ssize(node.range_tokens());
  const bool continues = node.start < parent.range_stop();
  const int64_t stop = continues ? parent.range_stop() : count > 0 ? node.start + count : 0;
  expect(node.range_stop() == stop && (stop == 0 || node.stop() <= stop) &&
             (!continues || (count == 0 && parent.children.size() == 1)),
         "Ranges", "the node at ", node.start, " leaves its range, or branches inside it");
  const auto [first, last] = parent.children.equal_range(node.tokens[0]);
  const auto alike = [&](const auto& other) {
    return std::ranges::equal(other.second->range_tokens(), node.range_tokens());
  };
  expect(std::count_if(first, last, alike) == 1, "Ranges", "the node at ", node.start,
         " cannot be told from a sibling");
}

void InvariantChecker::count_queues() {
  const EvictionPolicy& policy = pool_.eviction_;
  for (size_t queue = 0; queue < policy.queues_.size(); ++queue) {
    int64_t previous = -1;
    for_each(policy.queues_[queue], "an eviction queue", [&](const Page& page) {
      ++tally(page).queue_places;
      const auto cached_at = static_cast<int64_t>(page.cached_at_);
      expect_of(page, page.queue_ == queue && previous < cached_at && cached_at < policy.clock_,
                "Eviction", "is on the wrong queue, or out of order");
      previous = cached_at;
    });
  }
}

void InvariantChecker::check_index() {
  std::vector<const PrefixNode*> unvisited;
  for (const auto& [scope, root] : manager_.index_.roots_) {
    expect(root->scope == &scope && root->parent == nullptr && root->stop() == 0, "Index",
           "the root of scope \"", scope, "\" is malformed");
    unvisited.push_back(root.get());
  }
  while (!unvisited.empty()) {
    const PrefixNode& node = *unvisited.back();
    unvisited.pop_back();
    check_node(node);
    for (const auto& [token, child] : node.children) {
      expect(child->parent == &node && child->start == node.stop() && !child->tokens.empty() &&
                 child->tokens[0] == token,
             "Index", "the node at ", child->start, " does not continue its parent");
      expect(child->start / page_size_ == (child->stop() - 1) / page_size_, "Index", "the node at ",
             child->start, " crosses the end of a page");
      check_range(*child);
      Usage expected = node.usage;
      expected.append(child->tokens);
      expect(child->usage.key == expected.key && child->usage.uses <= expected.uses, "Index",
             "the node at ", child->start, " has a wrong key, or more uses than its parent");
      unvisited.push_back(child.get());
    }
  }
  expect(cursors_.empty(), "Index", "a cursor points to a node that is not in the tree");
}

void InvariantChecker::check_node(const PrefixNode& node) {
  const auto cursors = cursors_.extract(&node);
  expect_count("Index", "a node's count of cursors", node.cursors, cursors ? cursors.mapped() : 0);
  bool needed = node.cursors > 0 || !node.children.empty();
  const auto page_of = [&](size_t kind) {
    return kind < node.pages.size() ? node.pages[kind] : node.snapshot;
  };
  for (size_t kind = 0; kind <= node.pages.size(); ++kind) {
    if (page_of(kind) == nullptr) continue;
    count_node_page(node, *page_of(kind), kind);
    needed = true;
  }
  expect(needed, "Index", "the leaf at ", node.start, " has no page, snapshot or cursor");
  const Page* previous = nullptr;
  for (const Page* page = node.duplicates; page != nullptr; page = page->next_duplicate_) {
    expect_of(*page,
              page->duplicate_ && page->node_ == &node && page->previous_duplicate_ == previous,
              "Index", "is wrongly linked as a duplicate");
    expect_of(*page, page_of(page->slab().kind) != nullptr, "Index", "is a duplicate of nothing");
    ++tally(*page).index_places;
    previous = page;
  }
}

void InvariantChecker::count_node_page(const PrefixNode& node, const Page& page, size_t kind) {
  expect_of(page, page.is_indexed() && page.slab().kind == kind, "Index",
            "is used by a node, but is not indexed or is of another kind");
  if (page.node_ == &node) {
    expect_of(page, !page.duplicate_, "Index", "is marked as a duplicate of itself");
    ++tally(page).index_places;
    return;
  }
  const PrefixNode* at = page.node_;
  while (at != &node && at->start % page_size_ != 0) at = at->parent;
  expect_of(page, at == &node && kind != manager_.snapshot_kind(), "Index",
            "is used by a node whose tokens it does not hold");
}

void InvariantChecker::check_page(const Page& page, bool spilled) {
  const Tally& found = tally(page);
  expect_of(page, page.refs() == found.refs, "References", "counts ", page.refs(),
            ", but its holders have ", found.refs);
  const bool live = found.refs > 0;
  const bool cached = !live && page.is_indexed();
  const char* state = live ? "live" : cached ? "cached" : "free";
  expect_of(page, found.queue_places == (cached ? 1 : 0), "States", "is ", state, ", and is on ",
            found.queue_places, " of the eviction queues");
  expect_of(page, found.free_places == (live || cached ? 0 : 1), "States", "is ", state,
            ", and is on ", found.free_places, " of the free lists");
  expect_of(page, !cached || !spilled, "States", "is cached in the spill region");
  expect_of(page, live || !page.duplicate_, "States", "is a duplicate, but is not live");
  expect_of(page, found.index_places == (page.is_indexed() ? 1 : 0), "Index", "has ",
            found.index_places, " places in the node that it points to");
  if ((!live && !cached) || page.slab().kind == manager_.snapshot_kind()) return;

  int64_t seen = found.slots_seen;
  if (page.is_indexed()) {
    seen = std::max(seen, page.node_->stop() - page.node_->start / page_size_ * page_size_);
    expect_of(page, !page.slots.has_gap, "Index", "has a gap, but is indexed");
  }
  const int64_t filled = page.slots.filled;
  expect_of(page, seen <= filled && filled <= page_size_, "Slots", "is filled to ", filled, " of ",
            page_size_, ", but ", seen, " slots are seen");
  if (found.writers == 0) return;
  expect_of(page, found.writers == 1 && filled == page_size_, "Slots", "is written by ",
            found.writers, " appends, and claimed to slot ", filled);
  expect_of(page, seen <= found.first_written, "Slots", "is written from slot ",
            found.first_written, ", but ", seen, " slots are seen");
}

int64_t InvariantChecker::check_region(const Region& region) {
  int64_t used_bytes = 0;
  int64_t cached_bytes = 0;
  int64_t live_slabs = 0;
  int64_t slabs_with_room = 0;
  int64_t address = region.address();
  std::vector<const Slab*> empty;
  std::vector<int64_t> available(region.kinds_.size());
  std::vector<int64_t> live_of_kind(region.kinds_.size());
  for (const Slab& slab : region.slabs_) {
    const Region::Kind& kind = region.kinds_[slab.kind];
    expect_count("Slabs", "a slab's address", slab.address, address);
    address += pool_.slab_bytes_;
    int64_t free = 0;
    for_each(slab.free, "a free list", [&](const Page& page) {
      expect_of(page, &page.slab() == &slab, "States", "is on another slab's free list");
      ++tally(page).free_places;
      ++free;
    });
    int64_t live = 0;
    for (int64_t place = 0; place < std::ssize(slab.pages); ++place) {
      const Page& page = *slab.pages[place];
      expect_count("Slabs", "a page's address", page.address(),
                   slab.address + place * kind.page_bytes);
      check_page(page, &region == &pool_.spill_);
      live += page.refs() > 0 ? 1 : 0;
    }
    const int64_t occupied = std::ssize(slab.pages) - free;
    expect_count("Slabs", "a slab's count of live pages", slab.live, live);
    expect_count("Slabs", "a slab's count of occupied pages", slab.occupied, occupied);
    const auto* list = live > 0 ? &kind.live_with_room : &kind.idle_with_room;
    const bool has_room = free > 0 && occupied > 0;
    expect(slab.list == (has_room ? list : nullptr), "Slabs", "the slab at ", slab.address,
           " names the wrong list");
    slabs_with_room += has_room ? 1 : 0;
    if (occupied == 0) empty.push_back(&slab);
    used_bytes += live * kind.page_bytes;
    cached_bytes += (occupied - live) * kind.page_bytes;
    live_slabs += live > 0 ? 1 : 0;
    live_of_kind[slab.kind] += live > 0 ? 1 : 0;
    available[slab.kind] += live > 0 ? kind.per_slab - live : 0;
  }
  expect_count("Slabs", "used_bytes", region.used_bytes_, used_bytes);
  expect_count("Slabs", "the count of live slabs", region.live_slabs_, live_slabs);

  int64_t listed = 0;
  for (size_t i = 0; i < region.kinds_.size(); ++i) {
    const Region::Kind& kind = region.kinds_[i];
    expect_count("Slabs", "a kind's count of available pages", kind.available, available[i]);
    expect_count("Slabs", "a kind's count of live slabs", kind.live_slabs, live_of_kind[i]);
    for (const auto* list : {&kind.live_with_room, &kind.idle_with_room}) {
      for_each(*list, "a list of slabs", [&](const Slab& slab) {
        expect(slab.list == list, "Slabs", "the slab at ", slab.address, " is on the wrong list");
        ++listed;
      });
    }
  }
  expect_count("Slabs", "the length of the lists of slabs", listed, slabs_with_room);
  std::vector<const Slab*> recorded(region.empty_.begin(), region.empty_.end());
  expect(region.order_ != Region::Order::kLowest ||
             std::ranges::is_heap(recorded, std::greater(), &Slab::address),
         "Slabs", "the empty slabs are not a heap");
  expect(region.withheld_ <= std::ssize(recorded), "Slabs",
         "more slabs are withheld than are empty");
  std::ranges::sort(recorded, {}, &Slab::address);
  expect(recorded == empty, "Slabs", "the list of empty slabs is not that of the empty slabs");
  return cached_bytes;
}

}  // namespace pagedkv
