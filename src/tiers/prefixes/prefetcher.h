// Brings prefixes from the stores into cached pages, on threads of its own.
//
// A prefetch holds pages while it waits for a store. A step that needs them takes them back, and
// the prefetch starts again with the memory that is left. So it costs a step neither a wait for a
// store nor an OutOfPages.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <future>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/interrupt.h"
#include "pages/pending_load.h"
#include "tiers/prefixes/store_set.h"
#include "tiers/prefixes/write_queue.h"
#include "tiers/transfer.h"

namespace pagedkv {

/// Every call needs the cache's lock. A call that is given the lock releases it while it waits.
class Prefetcher {
 public:
  using Lock = WriteQueue::Lock;

  Prefetcher(const TransferContext& context, StoreSet& stores, WriteQueue& writes);

  /// The threads keep `owner` alive until `stop`.
  void set_owner(std::weak_ptr<void> owner) { owner_ = std::move(owner); }

  /// Fetches up to `longest` tokens of `prompt`. `done` is set at the end, whatever the outcome.
  void add(std::string scope, std::vector<Token> prompt, int64_t longest, std::promise<void> done);

  [[nodiscard]] bool idle() const { return running_.empty() && waiting_.empty(); }
  [[nodiscard]] bool holds_pages() const;
  /// The pages that only prefetches hold.
  [[nodiscard]] std::vector<const Page*> own_pages() const;
  /// Takes their pages back. It never waits for a store.
  void take_pages_back(Lock& lock);

  /// Cancels all prefetches, those to come too. Returns whether they ended before `deadline`.
  bool cancel(Lock& lock, Deadline deadline);
  /// Cancels them, and ends the threads.
  void stop(Lock& lock);

 private:
  struct Job {
    std::string scope;
    std::vector<Token> prompt;
    int64_t longest = 0;
    std::promise<void> done;
    std::optional<SequencePages> hit{};
    std::optional<PendingLoad> load{};
    bool in_store = false;  // Its thread waits for a store, so others may release its pages.
    bool revoked = false;   // It must give its pages up.
  };

  /// A prefetch leaves the cache's threads to the steps.
  struct OneThread final : Executor {
    void parallel_for(size_t count, const std::function<void(size_t)>& task) override {
      for (size_t i = 0; i < count; ++i) task(i);
    }
  };

  /// How many references prefetches have to each page.
  [[nodiscard]] std::unordered_map<const Page*, int64_t> references() const;
  bool start_thread();
  void work();
  void attempt(Lock& lock, Job& job);
  void call_store(Job& job, const std::function<void()>& call);
  bool reserve(PendingLoad& load);
  void release(Job& job) noexcept;
  void cancel_all();

  OneThread executor_;
  const TransferContext context_;  // The cache's, but for its executor and how it reserves.
  StoreSet& stores_;
  WriteQueue& writes_;
  std::weak_ptr<void> owner_;

  // The cache's mutex guards the rest.
  std::condition_variable changed_;
  std::vector<std::thread> threads_;
  std::list<Job> waiting_;
  std::list<Job> running_;
  int64_t takers_ = 0;  // Threads in `take_pages_back`. No attempt starts while there is one.
  bool cancelled_ = false;
};

}  // namespace pagedkv
