// What the public handles point to.
#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <vector>

#include "backend/backend.h"
#include "model/model.h"
#include "pagedkv/cache.h"
#include "pages/page_manager.h"
#include "pages/transaction.h"
#include "plan/plan.h"
#include "platform/process.h"
#include "platform/spill_file.h"
#include "tiers/store_tier.h"

namespace pagedkv::detail {

struct CacheImpl {
  explicit CacheImpl(const CacheOptions& options);

  /// Whether it was made before this process forked. Its lock may then be held for ever.
  [[nodiscard]] bool inherited() const { return generation != process_generation(); }

  /// Whether the device is "external": the caller keeps the tensors, and there is no back end.
  [[nodiscard]] bool is_external() const { return backend == nullptr; }

  /// Errors: InvalidArgument if it is inherited.
  void check_process(std::string_view call) const;
  [[nodiscard]] std::unique_lock<std::mutex> lock(std::string_view call);

  /// Returns the lock once the pool can hand out the pages of each kind that `count(lock)` asks
  /// for, if they fit. Outside the lock it grows the spill file, or waits for slabs that are being
  /// discarded, and then calls `count` again.
  /// Errors: IoError if the file cannot grow.
  template <class Count>
  [[nodiscard]] std::unique_lock<std::mutex> lock_for_pages(std::string_view call,
                                                            const Count& count) {
    std::unique_lock resizing(resize_mutex, std::defer_lock);
    auto locked = lock(call);
    while (true) {
      const std::span<const int64_t> counts = count(locked);
      const int64_t bytes = manager.pool().spill_file_needed(counts);
      if (bytes == 0 && !manager.pool().needs_withheld(counts)) return locked;
      locked.unlock();
      if (!resizing) resizing.lock();  // It stays locked, so that nothing is given back again.
      if (bytes > 0) grow_spill(bytes);
      locked.lock();
    }
  }
  /// Needs `resize_mutex`.
  void grow_spill(int64_t bytes);
  void shrink_spill();
  /// Gives the memory of empty slabs back to the system. Call it without the lock.
  void discard_empty_slabs();

  /// See `TransferContext::reserve`.
  bool reserve(PendingLoad& load);

  /// Errors: InvalidArgument for device "external".
  [[nodiscard]] Backend& storage(std::string_view call) const;

  /// Errors: InvalidArgument for a stream on any device but CUDA.
  void check_stream(std::string_view call, Stream stream) const;

  /// Errors: InvalidArgument for an index out of range.
  [[nodiscard]] const LayerSpec& layer(std::string_view call, int64_t index) const;

  const uint64_t generation = process_generation();
  const Device device;  // Of the tensors that steps take.
  const Model model;
  // The cache's lock. It guards `manager`, `stores`, the counters and every `SequencePages`. It
  // is never held during a step's kernels or I/O. The other members do not change after
  // construction.
  std::mutex mutex;
  PageManager manager;
  // Held while `spill_file` changes size or slabs are discarded. Taken before `mutex`.
  std::mutex resize_mutex;
  std::optional<SpillFile> spill_file;
  const Metadata identity;
  std::shared_ptr<Executor> executor;
  std::unique_ptr<Backend> backend;        // Null for device "external".
  std::optional<TransferContext> context;  // Empty for device "external".
  std::unique_ptr<StoreTier> stores;       // Null if no stores were given.
  int64_t lookup_tokens = 0;
  int64_t hit_tokens = 0;
  uint64_t batches = 0;  // Numbers the batches of `step` and `fits`.
};

/// Errors: InvalidArgument for a handle that was moved from.
CacheImpl& impl_of(std::string_view call, const std::shared_ptr<CacheImpl>& impl);

/// Empties `holder` without running its destructor. This is for an inherited cache, whose page
/// tables may have been copied in the middle of a change and must not be touched.
template <class Holder>
void leak(std::optional<Holder>& holder) noexcept {
  std::construct_at(&holder);
}

/// Shared by the handle and an open step, so a sequence that is dropped in a step closes after it.
struct SequenceImpl {
  explicit SequenceImpl(std::shared_ptr<CacheImpl> owner) : cache(std::move(owner)) {}
  SequenceImpl(const SequenceImpl&) = delete;
  SequenceImpl& operator=(const SequenceImpl&) = delete;
  ~SequenceImpl();

  /// Needs the cache's lock.
  void close();

  const std::shared_ptr<CacheImpl> cache;
  std::optional<SequencePages> pages;  // Empty once closed.
  uint64_t last_batch = 0;  // The number of the last batch that named it. It finds repeats.
};

struct StepImpl {
  StepImpl() = default;
  StepImpl(const StepImpl&) = delete;
  StepImpl& operator=(const StepImpl&) = delete;
  ~StepImpl();

  /// Plans the writes and copies shared pages, once `transaction` holds the pages.
  void start(Stream stream);
  /// The plan of a group, made on first use. With `causal` it ignores bidirectional ranges.
  const AttentionPlan& plan(size_t group, bool causal);
  [[nodiscard]] bool reentered() const { return attending == std::this_thread::get_id(); }
  void abort() noexcept;
  void end() noexcept;

  std::shared_ptr<CacheImpl> cache;
  // The thread that is in `attend`. An interrupt check lets it call again while it holds `mutex`.
  std::atomic<std::thread::id> attending;
  std::mutex mutex;           // Guards the members below. Taken before the cache's.
  bool abort_wanted = false;  // An interrupt check called `abort`, which must wait for `attend`.
  std::vector<std::shared_ptr<SequenceImpl>> sequences;
  bool per_token = false;
  std::optional<Transaction> transaction;  // Empty once the step has ended.
  WritePlan writes;
  std::vector<std::optional<AttentionPlan>> plans;  // [group]
  // The same without the batch's bidirectional ranges. Empty if it has none.
  std::vector<std::optional<AttentionPlan>> causal_plans;
  std::unique_ptr<StepRunner> runner;
  std::vector<bool> layers_written;
  std::vector<bool> states_written;
};

struct PrefetchImpl {
  const uint64_t generation = process_generation();
  std::shared_future<void> done;
};

/// Reaches the private members of the public handles.
struct Access {
  static Sequence wrap(std::shared_ptr<SequenceImpl> impl) { return Sequence(std::move(impl)); }
  static Step wrap(std::unique_ptr<StepImpl> impl) { return Step(std::move(impl)); }
  static Prefetch wrap(std::unique_ptr<PrefetchImpl> impl) { return Prefetch(std::move(impl)); }
  static const std::shared_ptr<CacheImpl>& impl(const Cache& handle) { return handle.impl_; }
  static const std::shared_ptr<SequenceImpl>& impl(const Sequence& handle) { return handle.impl_; }
};

}  // namespace pagedkv::detail

namespace pagedkv {

// Inline, so that a shared library does not export them with the rest of their classes.
inline Sequence::Sequence(std::shared_ptr<detail::SequenceImpl> impl) : impl_(std::move(impl)) {}
inline Prefetch::Prefetch(std::unique_ptr<detail::PrefetchImpl> impl) : impl_(std::move(impl)) {}
inline Step::Step(std::unique_ptr<detail::StepImpl> impl) : impl_(std::move(impl)) {}

}  // namespace pagedkv
