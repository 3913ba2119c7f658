// Writes committed prefixes to the stores, on a thread of its own.
//
// A waiting request holds no page, so a slow store takes no memory from steps. It has only a cursor
// in the prefix index, and its pages are pinned only while they are copied into records. A caller
// that is about to evict them does that copying first, up to the queue's limit in bytes.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "base/interrupt.h"
#include "pages/sequence_pages.h"
#include "tiers/prefixes/prefix_records.h"
#include "tiers/prefixes/store_set.h"
#include "tiers/transfer.h"

namespace pagedkv {

inline constexpr std::string_view kNoHeapForWrite =
    "a write was dropped: the process is out of memory";

/// Every call needs the cache's lock. A call that is given the lock releases it while it waits or
/// copies.
class WriteQueue {
 public:
  using Lock = std::unique_lock<std::mutex>;

  enum class Mode : uint8_t {
    kReplace,   // Newly computed, so likely absent, or damaged.
    kIfAbsent,  // Likely present.
    kRepair,    // Very likely present. It is no error if the pages are gone.
  };

  WriteQueue(const TransferContext& context, StoreSet& stores)
      : context_(context), stores_(stores) {}

  /// The thread keeps `owner` alive until `stop`.
  void set_owner(std::weak_ptr<void> owner) { owner_ = std::move(owner); }

  /// Queues the blocks of `sequence`'s reusable part that end after `start`. With `tail`, also the
  /// last, partial one and the states at its end.
  void add(SequencePages& sequence, int64_t start, bool tail, Mode mode);

  [[nodiscard]] bool idle() const { return requests_.empty(); }

  /// Call it before taking `bytes` of pages. If they do not `fit`, or may evict pages that are
  /// still to be written, it copies those into records. It never waits for a store, and it
  /// releases each page that it pins.
  void make_room(Lock& lock, double bytes, bool fit);
  /// Returns once the queue holds no page.
  void wait_for_copying(Lock& lock);

  [[nodiscard]] bool is_flushed() const { return written_up_to(tickets_); }
  /// From now on, a store that fails gets no more writes.
  void give_up_on_failure() { closing_ = true; }
  /// Waits for all that has been queued so far. Returns false if `deadline` comes first.
  /// Errors: Interrupted, with the lock released.
  bool flush(Lock& lock, Deadline deadline = Deadline::max());
  /// Flushes, giving each store up at its first failure, and ends the thread.
  void stop(Lock& lock);

 private:
  friend struct WriteQueueChecker;

  struct KeyedPart {
    Part part;
    std::string key;
  };
  struct WriteRequest {
    uint64_t ticket = 0;  // Numbers the requests, so that `flush` knows which ones to wait for.
    Mode mode = Mode::kReplace;
    Cursor cursor;
    int64_t start = 0;
    bool tail = false;
    bool states = false;
    BidirectionalRanges ranges{};                      // Those within the cursor's prefix.
    int64_t bytes = 0;                                 // Its share of `waiting_bytes_`.
    std::optional<std::list<KeyedPart>> parts_left{};  // What is left to copy, once it is known.
    bool reordered = false;  // Copying has requeued cached pages head first.
  };
  struct PackedRecord {
    uint64_t ticket = 0;
    Mode mode = Mode::kReplace;
    std::string key;
    Buffer buffer{};
  };

  [[nodiscard]] std::vector<Part> parts_of(const WriteRequest& request) const;
  [[nodiscard]] bool on_own_thread() const {
    return thread_.get_id() == std::this_thread::get_id();
  }
  [[nodiscard]] bool written_up_to(uint64_t ticket) const;
  void work();
  void list_parts(Lock& lock, WriteRequest& request);
  void copy_out(Lock& lock, int64_t limit, bool repairs);
  void pack_part(Lock& lock, WriteRequest& request, KeyedPart item);
  void send(Lock& lock);
  void send_to(size_t store, const std::list<PackedRecord>& records);
  void note_outcome(size_t store, std::span<const Store::Status> statuses);

  const TransferContext& context_;
  StoreSet& stores_;
  std::weak_ptr<void> owner_;
  std::atomic<bool> closing_ = false;
  std::vector<bool> given_up_ = std::vector<bool>(stores_.size());  // Only the thread uses it.

  // The cache's mutex guards the rest.
  std::condition_variable changed_;
  std::thread thread_;
  std::list<WriteRequest> requests_;
  std::list<PackedRecord> records_;
  std::optional<uint64_t> sending_;  // The oldest ticket among the records that are being sent.
  uint64_t tickets_ = 0;
  int64_t waiting_bytes_ = 0;  // Of the pages that requests have yet to copy.
  int64_t copied_bytes_ = 0;   // Of the records that wait or are being sent.
  bool copying_ = false;       // A thread is in `copy_out`. No other may enter it.
  int64_t waiters_ = 0;        // Threads in `wait_for_copying`. The queue's thread yields to them.
  bool stopped_ = false;
};

}  // namespace pagedkv
