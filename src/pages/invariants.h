// The invariants of the bookkeeping. They hold whenever the cache's lock is free.
//
// States. Every page of a slab is in exactly one:
//   free    no references, not indexed, on its slab's free list
//   cached  no references, indexed, on one eviction queue; never a duplicate, and never spilled
//   live    references, on no list; it may be indexed
//
// References. A page's count is the number of `PageRef`s to it in a `SequencePages` (a sequence, or
// a pending load or save), in the `PendingAppend` of an open step, or in a `PinnedPages` (a read,
// or the write queue). The prefix index holds none.
//
// Pins. A page is pinned while a `PinnedPages` has it, or a sequence that is in an open step or
// `in_transfer`, or that step. Only those use addresses outside the lock, and only pages that are
// not pinned change their address.
//
// Tables. A table has exactly the pages that hold something of its `held` positions, in order.
//
// Slots. Every slot that a sequence or the index sees lies below the page's `filled`, and no held
// slot lies below its `first`. A page is written by at most one open step, which has set `filled`
// to the page size, and writes only slots that no sequence and no node sees.
//
// Index. A node continues its parent, stays within one page, and has no more uses than its parent.
// A leaf has a page, a snapshot or a cursor. An indexed page points to the deepest node whose
// tokens it holds, and is either that node's page or on its list of duplicates; earlier nodes of
// the same page may use it too. A node counts the cursors of sequences and of the write queue.
//
// Ranges. A sequence's bidirectional ranges are in order, and neither it nor a cursor ends inside
// one. Its cursor's path has the same ranges. A node lies wholly inside a range or outside all; the
// first one has the range's ids, and the others are only children. No two children of a node have
// the same first token and the same range.
//
// Eviction. Each queue is in the order in which its pages were cached.
//
// Slabs. A slab is on the empty list if all its pages are free, else on one of its kind's lists if
// some are, else on none. Withheld slabs are empty. The spill file covers every slab of the spill
// region. The counts of each slab, kind and region, and the totals of bytes, are the sums over
// their pages.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "pages/page_manager.h"

namespace pagedkv {

/// Recounts all of the above. It is compiled only into the tests.
class InvariantChecker {
 public:
  /// Needs the cache's lock. `other_cursors` are those that belong to no sequence.
  /// Errors: std::logic_error, which names the first broken invariant.
  static void check(const PageManager& manager, std::span<const Cursor* const> other_cursors);

  /// For tests that break an invariant on purpose.
  static EvictionPolicy& eviction_of(PageManager& manager) { return manager.pool_.eviction_; }

 private:
  /// What was found to point to a page.
  struct Tally {
    int64_t refs = 0;
    int64_t slots_seen = 0;
    int64_t writers = 0;
    int64_t first_written = 0;
    int64_t index_places = 0;  // As its own node's page or snapshot, or as a duplicate there.
    int64_t queue_places = 0;
    int64_t free_places = 0;
  };

  explicit InvariantChecker(const PageManager& manager);

  Tally& tally(const Page& page);
  template <class Item, class Visit>
  static void for_each(const IntrusiveList<Item>& list, const char* name, const Visit& visit);

  void count_sequence(const SequencePages& sequence);
  void count_table(const SequencePages& sequence, size_t group);
  void count_step(const PendingAppend& append);
  void count_cursor(const Cursor& cursor);
  void count_queues();
  void check_index();
  void check_node(const PrefixNode& node);
  static void check_ranges(const SequencePages& sequence);
  static void check_range(const PrefixNode& node);
  void count_node_page(const PrefixNode& node, const Page& page, size_t kind);
  void check_page(const Page& page, bool spilled);
  /// Returns the bytes of its cached pages.
  int64_t check_region(const Region& region);

  const PageManager& manager_;
  const Pool& pool_;
  const int64_t page_size_;
  std::vector<size_t> first_tally_;  // [slab], memory's first: the place of its first page below.
  std::vector<Tally> tallies_;
  std::unordered_map<const PrefixNode*, int64_t> cursors_;
};

}  // namespace pagedkv
