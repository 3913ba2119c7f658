// The books of one sequence. `Books` keeps the references to its pages.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "model/model.h"
#include "pages/page.h"
#include "plan/range_set.h"
#include "plan/visibility.h"

namespace pagedkv {

/// The pages of one group. Page `index` holds the positions from index * page_size on.
struct GroupTable {
  struct Entry {
    int64_t index = 0;
    Page* page = nullptr;
  };

  std::vector<Entry> entries;  // In order. Exactly the pages that hold something of `held`.
  // The positions that can be read or attended to. They are counted in tokens, not pages, so that
  // what a sequence can do never depends on the page size.
  RangeSet held;

  [[nodiscard]] std::vector<Entry>::const_iterator from(int64_t index) const {
    if (index < std::ssize(entries) && entries[index].index == index) {
      return entries.begin() + index;  // No page is missing before it.
    }
    return std::ranges::lower_bound(entries, index, {}, &Entry::index);
  }

  [[nodiscard]] Page* find(int64_t index) const {
    const auto entry = from(index);
    return entry != entries.end() && entry->index == index ? entry->page : nullptr;
  }
};

/// The recurrent states after `position` tokens.
struct Snapshot {
  int64_t position = 0;
  Page* page = nullptr;
};

/// A place in the prefix index: the sequence's first `length` tokens lie on the path to `node`.
struct Cursor {
  PrefixNode* node = nullptr;
  int64_t length = 0;
};

struct History {
  int64_t length = 0;
  std::vector<GroupTable> tables;   // [group]
  std::vector<Snapshot> snapshots;  // In order. Position 0 needs none.
  Visibility visibility;
  Cursor cursor;
  bool in_step = false;
};

/// The greatest position up to `at` from which `history` can go on.
int64_t rewind_point(const Model& model, const History& history, int64_t at);

}  // namespace pagedkv
