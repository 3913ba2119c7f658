// What the public handles point to.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "backend/backend.h"
#include "model/model.h"
#include "pagedkv/cache.h"
#include "pages/books.h"
#include "pages/transaction.h"
#include "plan/plan.h"
#include "platform/process.h"
#include "platform/spill_file.h"
#include "tiers/tiers.h"

namespace pagedkv::detail {

struct CacheImpl {
  explicit CacheImpl(const CacheOptions& options);

  /// Whether it was made before this process forked. Its lock may then be held for ever.
  [[nodiscard]] bool inherited() const { return generation != process_generation(); }

  /// Errors: InvalidArgument if it is inherited.
  void check_process(std::string_view call) const;
  [[nodiscard]] std::unique_lock<std::mutex> lock(std::string_view call);

  /// Runs `take` under the lock, and again if the spill file first had to grow for it. So it must
  /// change nothing before it has its pages. Errors: IoError if the file cannot grow.
  template <class Take>
  void with_room(std::string_view call, const Take& take) {
    std::unique_lock resizing(spill_mutex, std::defer_lock);
    while (true) {
      try {
        auto locked = lock(call);
        return take(locked);
      } catch (const NotBacked& needed) {
        if (!resizing) resizing.lock();  // And kept, so that nobody shrinks the file meanwhile.
        grow_spill(needed.bytes);
      }
    }
  }
  /// Needs `spill_mutex`.
  void grow_spill(int64_t bytes);
  void shrink_spill();

  /// See `Site::reserve`.
  bool reserve(Arrival& arrival);
  /// Needs the lock.
  void close(History& history);

  /// Errors: InvalidArgument for device "external".
  [[nodiscard]] Backend& storage(std::string_view call) const;

  /// Errors: InvalidArgument for a stream on any device but CUDA.
  void check_stream(std::string_view call, Stream stream) const;

  /// Errors: InvalidArgument for an index out of range.
  [[nodiscard]] const LayerSpec& layer(std::string_view call, int64_t index) const;

  const uint64_t generation = process_generation();
  const Device device;  // Of the tensors that steps take.
  const Model model;
  std::mutex mutex;  // Guards the books, the counters and every history.
  Books books;
  std::mutex spill_mutex;  // Guards the file's size. Taken before `mutex`.
  std::optional<SpillFile> spill_file;
  const Metadata identity;
  std::shared_ptr<Executor> executor;
  std::unique_ptr<Backend> backend;  // Null for device "external".
  std::optional<Site> site;          // With the back end.
  std::optional<Tiers> tiers;        // With stores.
  int64_t lookup_tokens = 0;
  int64_t hit_tokens = 0;
};

/// Errors: InvalidArgument for a handle that was moved from.
CacheImpl& present(std::string_view call, const std::shared_ptr<CacheImpl>& impl);

/// Shared by the handle and an open step, so a sequence that is dropped in a step closes after it.
struct SequenceImpl {
  explicit SequenceImpl(std::shared_ptr<CacheImpl> owner) : cache(std::move(owner)) {}
  SequenceImpl(const SequenceImpl&) = delete;
  SequenceImpl& operator=(const SequenceImpl&) = delete;
  ~SequenceImpl();

  const std::shared_ptr<CacheImpl> cache;
  std::optional<History> history;  // Empty once closed.
};

struct StepImpl {
  StepImpl() = default;
  StepImpl(const StepImpl&) = delete;
  StepImpl& operator=(const StepImpl&) = delete;
  ~StepImpl() { abort(); }

  /// Plans the writes and copies shared pages, once `transaction` holds the pages.
  void start(Stream stream);
  void abort() noexcept;
  void end() noexcept;

  std::shared_ptr<CacheImpl> cache;
  std::mutex mutex;  // Taken before the cache's.
  std::vector<std::shared_ptr<SequenceImpl>> sequences;
  bool per_token = false;
  std::optional<Transaction> transaction;  // Empty once the step has ended.
  WritePlan writes;
  std::vector<std::optional<AttentionPlan>> plans;  // [group], made on first use.
  std::unique_ptr<StepRunner> runner;
  std::vector<bool> layers_written;
  std::vector<bool> states_written;
};

/// The door between the handles and this file.
struct Access {
  static Sequence wrap(std::shared_ptr<SequenceImpl> impl) { return Sequence(std::move(impl)); }
  static Step wrap(std::unique_ptr<StepImpl> impl) { return Step(std::move(impl)); }
  static const std::shared_ptr<SequenceImpl>& impl(const Sequence& handle) { return handle.impl_; }
};

}  // namespace pagedkv::detail

namespace pagedkv {

// Inline, so that a shared library does not export them with the rest of their classes.
inline Sequence::Sequence(std::shared_ptr<detail::SequenceImpl> impl) : impl_(std::move(impl)) {}
inline Step::Step(std::unique_ptr<detail::StepImpl> impl) : impl_(std::move(impl)) {}

}  // namespace pagedkv
