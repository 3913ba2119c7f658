// The pages of a sequence whose tokens come from a record, not from steps.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_set>
#include <vector>

#include "pages/books.h"
#include "pages/history.h"

namespace pagedkv {

/// What a sequence holds, with no word of pages.
struct Outline {
  std::string scope;
  std::vector<Token> tokens;  // The ids of the reusable leading part.
  int64_t length = 0;
  Visibility visibility;
  std::vector<RangeSet> held;      // [group]
  std::vector<int64_t> snapshots;  // Their positions, in order.
};

Outline outline_of(const History& history);

/// Gives back the pages and the cursor of `history` without offering anything to the index.
void let_go(Books& books, History& history) noexcept;

/// Nobody else sees the new pages before `finish`. Every call that is not const needs the lock on
/// the books; one of `finish` and `abandon` must be the last.
class Arrival {
 public:
  /// With `share`, it holds whichever pages the index already has for these tokens.
  Arrival(Books& books, const Outline& outline, bool share);

  /// The bytes of the pages that are still to be taken.
  [[nodiscard]] int64_t missing_bytes() const;
  [[nodiscard]] bool fits();
  /// Takes them, if it `fits`. Errors: NotBacked, with nothing changed.
  void reserve();

  [[nodiscard]] const History& history() const { return history_; }
  /// Whether `page` is one that the caller must fill.
  [[nodiscard]] bool is_new(const Page* page) const { return new_.contains(page); }

  /// Offers the filled pages to the index.
  History finish();
  void abandon() noexcept { let_go(books_, history_); }

 private:
  void share_resident();

  Books& books_;
  History history_;
  std::vector<int64_t> missing_;  // [kind]
  std::unordered_set<const Page*> new_;
};

}  // namespace pagedkv
