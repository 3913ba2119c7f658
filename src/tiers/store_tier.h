// What a cache asks of its stores. A build of the core alone has no implementation of it.
#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/interrupt.h"
#include "pagedkv/store.h"
#include "pages/sequence_pages.h"
#include "pages/transaction.h"
#include "tiers/transfer.h"

namespace pagedkv {

/// Every call needs the cache's lock. A call that is given the lock may release it for a while.
class StoreTier {
 public:
  using Lock = std::unique_lock<std::mutex>;

  virtual ~StoreTier() = default;

  /// The threads keep `owner` alive until `stop`.
  virtual void set_owner(const std::weak_ptr<void>& owner) = 0;

  /// Replaces `hit` with a longer one, of at most `longest` tokens, if the stores have one.
  virtual void extend_hit(Lock& lock, std::optional<SequencePages>& hit, const std::string& scope,
                          std::span<const Token> prompt, int64_t longest) = 0;
  /// The same in the background, into cached pages.
  virtual void prefetch(const std::string& scope, std::span<const Token> prompt, int64_t longest,
                        std::promise<void> done) = 0;

  /// `sequence` has come from a look-up or a file. The stores get what they lack of it.
  virtual void opened(SequencePages& sequence) = 0;
  virtual void committed(std::span<const PendingAppend> batch, std::span<const Accepted> accepted,
                         bool per_token) = 0;
  virtual void closing(SequencePages& sequence) = 0;

  /// Whether no write and no prefetch can be in the way of a step.
  [[nodiscard]] virtual bool idle() const = 0;

  /// `Pool::fits`, where the pages of prefetches count as available.
  [[nodiscard]] virtual bool fits(std::span<const int64_t> counts) const = 0;

  /// Call it before taking `counts` pages of each kind for that many sequences. It never waits for
  /// a store: see `WriteQueue::make_room` and `Prefetcher`. Returns true if it must be called
  /// again, with counts that are found anew. If the caller is `only_asking`, prefetches go on.
  virtual bool make_room(Lock& lock, std::span<const int64_t> counts, int64_t sequences,
                         bool only_asking) = 0;
  /// Copies the pages that are still to be written into records, so that they can be dropped.
  virtual void release_pages(Lock& lock) = 0;
  /// See `WriteQueue::wait_for_copying`.
  virtual void wait_for_copying(Lock& lock) = 0;

  [[nodiscard]] virtual bool is_flushed() const = 0;
  virtual void flush(Lock& lock) = 0;
  /// See `drain` in cache/shutdown.h.
  virtual bool drain(Lock& lock, Deadline deadline) = 0;
  /// Flushes for the last time.
  virtual void stop(Lock& lock) = 0;

  /// These two need no lock.
  [[nodiscard]] virtual int64_t errors() const = 0;
  [[nodiscard]] virtual std::optional<std::string> last_error() const = 0;
};

std::unique_ptr<StoreTier> make_store_tier(const TransferContext& context,
                                           const std::vector<std::shared_ptr<Store>>& stores);

}  // namespace pagedkv
