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
#include "tiers/prefixes/prefetcher.h"
#include "tiers/prefixes/store_set.h"
#include "tiers/prefixes/write_queue.h"
#include "tiers/transfer.h"

namespace pagedkv {

/// Every call needs the cache's lock. A call that is given the lock may release it for a while.
class PrefixStores {
 public:
  using Lock = WriteQueue::Lock;

  PrefixStores(const TransferContext& context, std::vector<std::shared_ptr<Store>> stores)
      : context_(context),
        stores_(std::move(stores)),
        queue_(context, stores_),
        prefetcher_(context, stores_, queue_) {}

  /// The threads keep `owner` alive until `stop`.
  void set_owner(const std::weak_ptr<void>& owner);

  /// Replaces `hit` with a longer one, of at most `longest` tokens, if the stores have one.
  void extend_hit(Lock& lock, std::optional<SequencePages>& hit, const std::string& scope,
                  std::span<const Token> prompt, int64_t longest);

  /// `sequence` has come from a look-up or a file. The stores get what they lack of it.
  void opened(SequencePages& sequence);
  void committed(std::span<const PendingAppend> batch, std::span<const Accepted> accepted,
                 bool per_token);
  void closing(SequencePages& sequence);

  /// Whether no write and no prefetch can be in the way of a step.
  [[nodiscard]] bool idle() const { return queue_.idle() && prefetcher_.idle(); }

  /// `Pool::fits`, where the pages of prefetches count as available.
  [[nodiscard]] bool fits(std::span<const int64_t> counts) const;

  /// Call it before taking `counts` pages of each kind for that many sequences. It never waits for
  /// a store: see `WriteQueue::make_room` and `Prefetcher`. Returns true if it must be called
  /// again, with counts that are found anew. If the caller is `only_asking`, prefetches go on.
  bool make_room(Lock& lock, std::span<const int64_t> counts, int64_t sequences, bool only_asking);

  [[nodiscard]] bool is_flushed() const;
  void flush(Lock& lock);
  /// See `drain` in cache/shutdown.h.
  bool drain(Lock& lock, Deadline deadline);
  /// Flushes for the last time.
  void stop(Lock& lock);

  [[nodiscard]] WriteQueue& queue() { return queue_; }
  [[nodiscard]] Prefetcher& prefetcher() { return prefetcher_; }
  [[nodiscard]] const StoreSet& stores() const { return stores_; }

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
  Prefetcher prefetcher_;
  std::unordered_map<SequencePages*, Unwritten> unwritten_;
};

}  // namespace pagedkv
