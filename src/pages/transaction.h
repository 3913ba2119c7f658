// The pages of one step: reserved all at once, then committed or given back.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "pages/page_manager.h"
#include "pages/sequence_pages.h"
#include "plan/plan.h"

namespace pagedkv {

/// The new tokens of one sequence. Token i is stored at position `sequence->length + i`, even in a
/// tree, where that is not its position in the text.
struct PendingAppend {
  SequencePages* sequence = nullptr;
  int64_t count = 0;
  std::vector<Token> tokens;          // Empty without ids.
  std::vector<int64_t> parents;       // Empty for a chain.
  BidirectionalRanges bidirectional;  // Of positions. Empty for a tree.

  std::vector<std::vector<PageRef>> pages;  // [group]: from the page of the first new token on.
  std::vector<PageRef> snapshots;           // One, or one for each token.

  /// The page with that index in the sequence, as the step sees it.
  [[nodiscard]] const Page* page(size_t group, int64_t index, int64_t page_size) const {
    const int64_t first = sequence->length / page_size;
    return index >= first ? pages[group][index - first].get() : sequence->tables[group].find(index);
  }

  [[nodiscard]] Slot slot(size_t group, int64_t token, int64_t page_size) const {
    const int64_t at = sequence->length + token;
    return {page(group, at / page_size, page_size)->address(), at % page_size};
  }
};

/// The new tokens that stay: the first `count`, or those of `path`.
struct Accepted {
  int64_t count = 0;
  std::span<const int64_t> path;

  [[nodiscard]] int64_t token(int64_t i) const { return path.empty() ? i : path[i]; }
};

/// What a batch needs from the pool. It is valid until the cache's lock is released.
struct PageNeeds {
  /// How a sequence gets the page for its first new token.
  enum class Tail : uint8_t {
    kFresh,     // It holds no page there, so it takes a new one.
    kInPlace,   // No other holder sees the slots that it writes.
    kCopy,      // Another holder sees them, so it copies the page.
    kTakeOver,  // Only the index sees them, and loses them, since memory has no room for a copy.
  };

  std::vector<Tail> tails;      // [sequence][group]
  std::vector<int64_t> counts;  // [kind]
};

PageNeeds page_needs(PageManager& manager, std::span<const PendingAppend> batch, bool per_token);

/// Every call that is not const needs the cache's lock. It must end in `commit` or `abort`, after
/// which it holds no page and can be destroyed without the lock.
class Transaction {
 public:
  /// The spill file must be large enough for `needs`. Errors: OutOfPages, with nothing changed.
  Transaction(PageManager& manager, std::vector<PendingAppend> batch, bool per_token,
              const PageNeeds& needs);

  [[nodiscard]] std::span<const PendingAppend> batch() const { return batch_; }

  /// The back end must make these copies before it writes anything.
  [[nodiscard]] std::span<const PageCopy> copies() const { return copies_; }

  /// The back end must make these moves before `commit`, to close the gaps between the accepted
  /// nodes of trees.
  [[nodiscard]] std::vector<SlotMove> moves(std::span<const Accepted> accepted) const;

  /// `accepted` has an item for each sequence of the batch. Half a commit cannot be undone, so its
  /// room in the tables is reserved with the pages. If the heap runs out, only reuse is lost.
  void commit(std::span<const Accepted> accepted) noexcept;
  void abort() noexcept;

 private:
  void roll_back(PendingAppend& append) noexcept;
  void commit_pages(PendingAppend& append, int64_t count);
  void commit_snapshots(PendingAppend& append, const Accepted& accepted);
  void offer(PendingAppend& append, const Accepted& accepted, int64_t before);
  /// Offers the page in which the first `length` tokens end, once it was copied or taken over.
  void offer_tail(SequencePages& sequence, int64_t length);

  PageManager& manager_;
  std::vector<PendingAppend> batch_;
  std::vector<PageCopy> copies_;
};

}  // namespace pagedkv
