// The pages of a sequence whose tokens come from a record, not from steps.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "pages/page_manager.h"
#include "pages/sequence_pages.h"

namespace pagedkv {

/// What a sequence holds, described without reference to pages.
struct Outline {
  std::string scope;
  std::vector<Token> tokens;  // The ids of the reusable leading part.
  int64_t length = 0;
  Visibility visibility;
  BidirectionalRanges bidirectional;
  std::vector<RangeSet> held;      // [group]
  std::vector<int64_t> snapshots;  // Their positions, in order.
};

Outline outline_of(const SequencePages& sequence);

/// No other sequence sees the new pages before `finish`. Every call but `sequence` and `is_new`
/// needs the cache's lock, and so does the destructor.
class PendingLoad {
 public:
  /// With `share`, it holds whichever pages the index already has for these tokens.
  PendingLoad(PageManager& manager, const Outline& outline, bool share);

  /// The pages of each kind that are still to be taken.
  [[nodiscard]] std::span<const int64_t> missing() const { return missing_; }
  [[nodiscard]] int64_t missing_bytes() const;
  [[nodiscard]] bool fits() const { return manager_.pool().fits(missing_); }
  /// Whether taking them may evict cached pages. The caller should then verify its records first,
  /// so that a damaged one leaves the cache as it was.
  [[nodiscard]] bool may_evict() const;
  /// Takes them, under the conditions of `Pool::take`.
  void reserve();

  [[nodiscard]] const SequencePages& sequence() const { return sequence_; }
  /// Whether `page` is one that the caller must fill.
  [[nodiscard]] bool is_new(const Page* page) const { return new_.contains(page); }

  /// Offers the filled pages to the index, and hands them over. It must be the last call.
  SequencePages finish();

 private:
  PageManager& manager_;
  SequencePages sequence_;
  std::vector<int64_t> missing_;  // [kind]
  std::unordered_set<const Page*> new_;
};

}  // namespace pagedkv
