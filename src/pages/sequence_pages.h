// The page tables of one sequence. The cache's mutex guards them. While the sequence is in an open
// step its length, tables and visibility do not change, so that step reads them without the lock.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "model/model.h"
#include "pages/cursor.h"
#include "pages/holder.h"
#include "pages/page.h"
#include "plan/bidirectional.h"
#include "plan/plan.h"
#include "plan/range_set.h"
#include "plan/visibility.h"

namespace pagedkv {

struct PendingAppend;

/// The pages of one group. Page `index` holds the positions from index * page_size on.
struct GroupTable {
  struct Entry {
    int64_t index = 0;
    PageRef page{};
  };

  std::vector<Entry> entries;  // In order. Exactly the pages that hold something of `held`.
  // The positions that can be read or attended to. They are counted in tokens, not pages, so that
  // what a sequence can do never depends on the page size.
  RangeSet held;

  /// The first entry at or after page `index`.
  [[nodiscard]] std::vector<Entry>::const_iterator from(int64_t index) const {
    if (index < std::ssize(entries) && entries[index].index == index) {
      return entries.begin() + index;  // No page is missing before it.
    }
    return std::ranges::lower_bound(entries, index, {}, &Entry::index);
  }

  [[nodiscard]] Page* find(int64_t index) const {
    const auto entry = from(index);
    return entry != entries.end() && entry->index == index ? entry->page.get() : nullptr;
  }

  /// The first of `positions`, and those after it that lie in the same page.
  [[nodiscard]] Span first_span(Range positions, int64_t page_size) const {
    const int64_t slot = positions.start % page_size;
    const int64_t count = std::min(positions.stop - positions.start, page_size - slot);
    return {.page = find(positions.start / page_size)->address(),
            .position = positions.start,
            .first = static_cast<int32_t>(slot),
            .count = static_cast<int32_t>(count)};
  }

  /// The first range of `held` that reaches into page `index`, as slots of that page.
  [[nodiscard]] Range first_held_slots(int64_t index, int64_t page_size) const;
};

/// The recurrent states after `position` tokens.
struct Snapshot {
  int64_t position = 0;
  PageRef page{};
};

struct SequencePages : HolderLink {
  SequencePages() = default;
  SequencePages(SequencePages&&) = default;
  /// Releases the pages tail first, and offers nothing to the prefix index.
  ~SequencePages();

  int64_t length = 0;
  std::vector<GroupTable> tables;   // [group]
  std::vector<Snapshot> snapshots;  // In order. Position 0 needs none.
  Visibility visibility;
  BidirectionalRanges bidirectional;
  Cursor cursor;                           // At the end of the tokens that can be reused.
  const PendingAppend* pending = nullptr;  // Set while the sequence is in an open step.
  bool in_transfer = false;  // Set while a record is written from its pages, or read into them.
};

/// Pages that must keep their contents while they are read outside the cache's lock.
struct PinnedPages : HolderLink {
  PinnedPages() = default;
  PinnedPages(PinnedPages&&) = default;
  /// Releases the pages tail first.
  ~PinnedPages();

  GroupTable table;  // Only its entries are used.
};

/// The greatest position up to `at` from which `sequence` can go on.
int64_t rewind_point(const Model& model, const SequencePages& sequence, int64_t at);

}  // namespace pagedkv
