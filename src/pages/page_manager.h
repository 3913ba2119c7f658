// The pool, the prefix index, and every change to a sequence outside a step. Callers check their
// arguments first. Every call needs the cache's lock, except the accessors.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "model/model.h"
#include "pages/holder.h"
#include "pages/pool.h"
#include "pages/prefix_index.h"
#include "pages/sequence_pages.h"

namespace pagedkv {

class PageManager {
 public:
  PageManager(const Model& model, int64_t memory, int64_t rewind, int64_t spill);

  /// A sequence that starts with the longest reusable prefix of `prompt`. With `count`, this is a
  /// use of the prefix, which eviction then keeps longer.
  SequencePages open(const std::string& scope, std::span<const Token> prompt, bool count = true);
  SequencePages fork(const SequencePages& parent, int64_t at);
  void truncate(SequencePages& sequence, int64_t length);
  void slide(SequencePages& sequence, int64_t sinks, int64_t recent);
  void keep(SequencePages& sequence, const RangeSet& ranges);
  /// Leaves the pages of `sequence` cached for reuse. The caller then destroys it.
  void close(SequencePages& sequence) noexcept;

  /// An empty holder, for the caller to fill.
  PinnedPages new_pins() noexcept;

  /// Releases what no query within the rewind margin can see. If the heap has run out, that is left
  /// to the next call.
  void release_passed(SequencePages& sequence) noexcept;

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] Pool& pool() { return pool_; }
  [[nodiscard]] PrefixIndex& index() { return index_; }

  /// The pool's kinds of page are the groups, and then the snapshots.
  [[nodiscard]] size_t snapshot_kind() const { return model_.groups.size(); }

 private:
  friend class InvariantChecker;

  [[nodiscard]] Pool::SlabSet pinned_slabs() const;
  void offer_before_release(SequencePages& sequence, int64_t position);
  void release_from(SequencePages& sequence, int64_t length) noexcept;
  /// `rest` is what `table` holds without `positions`.
  void drop(GroupTable& table, const RangeSet& positions, RangeSet rest) noexcept;

  const Model& model_;
  int64_t rewind_;
  Pool pool_;
  PrefixIndex index_;
  HolderLink sequences_;  // The head of a list of every `SequencePages`.
  HolderLink pins_;       // The head of a list of every `PinnedPages`.
};

}  // namespace pagedkv
