// A cache's stores: when its sequences are written to them, and how they come back.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "pages/sequence_pages.h"
#include "pages/transaction.h"
#include "tiers/prefixes/store_set.h"
#include "tiers/prefixes/write_queue.h"
#include "tiers/transfer.h"

namespace pagedkv {

/// Every call needs the cache's lock. A call that is given the lock may release it for a while.
class PrefixStores {
 public:
  using Lock = WriteQueue::Lock;

  PrefixStores(const TransferContext& context, std::vector<std::shared_ptr<Store>> stores)
      : context_(context), stores_(std::move(stores)), queue_(context, stores_) {}

  /// Replaces `hit` with a longer one, of at most `longest` tokens, if the stores have one.
  void extend_hit(Lock& lock, std::optional<SequencePages>& hit, const std::string& scope,
                  std::span<const Token> prompt, int64_t longest);

  /// `sequence` has come from a look-up or a file. The stores get what they lack of it.
  void opened(SequencePages& sequence);
  void committed(std::span<const PendingAppend> batch, std::span<const Accepted> accepted,
                 bool per_token);
  void closing(SequencePages& sequence);

  /// Call these before taking the pages of a step or a load. See `WriteQueue::make_room`.
  void make_room(Lock& lock, std::span<const PendingAppend> batch, bool per_token);
  void make_room(Lock& lock, PendingLoad& load);

  void flush(Lock& lock);
  /// Flushes for the last time.
  void stop(Lock& lock);

  [[nodiscard]] WriteQueue& queue() { return queue_; }
  [[nodiscard]] int64_t errors() const { return stores_.errors(); }

 private:
  /// What a sequence has committed since its last, partial block was queued.
  struct Unwritten {
    int64_t tokens = 0;
    bool opened = false;  // It came from a look-up or a file, not from a fork.
  };

  void queue_tail(SequencePages& sequence);
  void queue_tails();

  const TransferContext& context_;
  StoreSet stores_;
  WriteQueue queue_;
  std::unordered_map<SequencePages*, Unwritten> unwritten_;
};

}  // namespace pagedkv
