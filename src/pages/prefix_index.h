// Finds the pages of a prompt's longest known prefix. A radix tree over token ids, which are
// compared and never hashed. It holds no references: the pool tells it when a page must go.
// The cache's mutex guards it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "model/model.h"
#include "pagedkv/sequence.h"
#include "pages/cursor.h"
#include "pages/pool.h"
#include "pages/sequence_pages.h"

namespace pagedkv {

class PrefixIndex {
 public:
  PrefixIndex(const Model& model, int64_t rewind, Pool& pool);
  PrefixIndex(const PrefixIndex&) = delete;
  PrefixIndex& operator=(const PrefixIndex&) = delete;
  ~PrefixIndex();

  /// A sequence that holds the longest prefix of `prompt` from which every layer and state can go
  /// on. With `count`, this counts as a use of that prefix.
  SequencePages find(const std::string& scope, std::span<const Token> prompt, bool count);
  /// The length of that prefix.
  [[nodiscard]] int64_t match(const std::string& scope, std::span<const Token> prompt) const;

  /// The pages of `group` for `positions` of the cursor's prefix. Empty if any of them is gone.
  [[nodiscard]] GroupTable find_pages(const Cursor& cursor, size_t group, Range positions) const;
  /// The states at the end of the cursor's prefix, or null.
  [[nodiscard]] static PageRef find_snapshot(const Cursor& cursor);

  /// For a sequence that is being loaded: fills its null references with whichever pages and
  /// snapshots the index has for the same tokens.
  void share_pages(SequencePages& sequence) const noexcept;

  /// Moves the cursor over `tokens`, which `sequence` now holds, and offers their pages. They must
  /// not end inside one of its bidirectional ranges.
  void extend(SequencePages& sequence, std::span<const Token> tokens);

  /// Offers the states at the end of `sequence`, if its cursor is there.
  void offer_snapshot(SequencePages& sequence);

  /// Offers the pages between `position` and the cursor. Call it when `sequence` has a new copy of
  /// one, and before it releases them. Otherwise the index might keep an older cached copy, and
  /// evict it before the pages that follow it.
  void offer_pages(SequencePages& sequence, int64_t position);

  /// Takes a page or a snapshot out of the index. If it is cached, the pool must free it next.
  void remove(Page* page) noexcept;

  /// Queues the cached pages of the cursor's prefix for eviction again, tail first. Call it after
  /// releasing those from `start` on in another order, which would evict a prefix before the pages
  /// that follow it.
  void requeue(const Cursor& cursor, int64_t start) noexcept;

  /// The first position that a hit of `length` needs in `group`, for its window and the rewind.
  /// This needs no lock.
  [[nodiscard]] int64_t first_needed(size_t group, int64_t length) const;

  /// The number of leading slots of `page` that the index uses.
  [[nodiscard]] int64_t indexed_slots(const Page& page) const;

 private:
  friend class Cursor;
  friend class InvariantChecker;

  struct Match {
    PrefixNode* node;  // It holds the last token.
    int64_t length = 0;
    BidirectionalRanges ranges{};
  };

  PrefixNode* root_of(const std::string& scope);
  [[nodiscard]] Match longest_match(PrefixNode* root, std::span<const Token> prompt) const;
  [[nodiscard]] bool ends_page(const PrefixNode& node) const;
  [[nodiscard]] PrefixNode* earlier_in_page(const PrefixNode& node) const;
  [[nodiscard]] Page* reusable_page(const SequencePages& sequence, size_t group,
                                    const PrefixNode& node) const;
  SequencePages sequence_at(PrefixNode* node, int64_t length);
  [[nodiscard]] bool can_grow(const PrefixNode& node, const SequencePages& sequence) const;
  void pass_causal(SequencePages& sequence, std::span<const Token> tokens);
  void pass_range(SequencePages& sequence, std::span<const Token> tokens);
  PrefixNode* add_child(PrefixNode* parent, std::span<const Token> tokens);
  /// Accounts for `tokens`, which have just been put at the end of `node`.
  void count_new(PrefixNode* node, std::span<const Token> tokens);
  PrefixNode* append(PrefixNode* node, const SequencePages& sequence,
                     std::span<const Token> tokens);
  PrefixNode* split(PrefixNode* node, int64_t position);

  /// Offers `node` the page that `sequence` has for it in each group. The sequence's cursor must
  /// have passed the end of `node`.
  ///
  /// The node keeps its own page if that starts at an earlier slot, or starts at the same slot and
  /// is live; the offered page is then a duplicate. Otherwise the offered page replaces it, also in
  /// the earlier nodes of the same page, and a page that no node uses any more is demoted.
  void adopt(PrefixNode* node, const SequencePages& sequence) noexcept;
  /// Makes a replaced page a duplicate if it is live, and frees it if it is cached.
  void demote(Page* page) noexcept;
  static void add_duplicate(Page* page) noexcept;
  static void remove_duplicate(Page* page) noexcept;
  /// Removes and returns a duplicate of that kind, or null.
  static Page* take_duplicate(const PrefixNode& node, size_t kind) noexcept;
  /// Deletes `node` and then its ancestors, for as long as nothing needs them.
  void prune(PrefixNode* node) noexcept;

  const Model& model_;
  const int64_t rewind_;
  Pool& pool_;
  std::map<std::string, std::unique_ptr<PrefixNode>> roots_;  // By scope.
};

}  // namespace pagedkv
