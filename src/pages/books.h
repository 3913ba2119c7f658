// The pool, the prefix index, and every change to a sequence outside a step. Not thread-safe.
// Callers check their arguments first.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "model/model.h"
#include "pages/history.h"
#include "pages/pool.h"
#include "pages/prefix_index.h"
#include "pages/spill_pool.h"

namespace pagedkv {

class Books {
 public:
  Books(const Model& model, int64_t memory, int64_t rewind, int64_t spill = 0);

  /// A history that starts with the longest reusable prefix of `prompt`.
  History open(const std::string& scope, std::span<const Token> prompt);
  History fork(const History& parent, int64_t at);
  void truncate(History& history, int64_t length);
  void slide(History& history, int64_t sinks, int64_t recent);
  void keep(History& history, const RangeSet& ranges);
  void close(History& history) noexcept;

  /// Lets go of what no query within the rewind margin can see. If the heap has run out, the next
  /// call does.
  void release_passed(History& history) noexcept;

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] int64_t rewind() const { return rewind_; }
  [[nodiscard]] Pool& pool() { return pool_; }
  /// Takes pages for sequences: from `pool`, and past it if the cache spills.
  [[nodiscard]] SpillPool& spill() { return spill_; }
  [[nodiscard]] PrefixIndex& index() { return index_; }

  /// The pool's kinds of page are the groups, and then the snapshots.
  [[nodiscard]] size_t snapshot_kind() const { return model_.groups.size(); }

 private:
  void acquire(const History& history);
  void offer_last_holdings(History& history, int64_t position);
  void release_from(History& history, int64_t length) noexcept;
  /// `rest` is what `table` holds without `positions`.
  void drop(GroupTable& table, const RangeSet& positions, RangeSet rest) noexcept;

  const Model& model_;
  int64_t rewind_;
  Pool pool_;
  SpillPool spill_;
  PrefixIndex index_;
};

}  // namespace pagedkv
