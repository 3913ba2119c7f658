#include "platform/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "platform/limits.h"
#include "platform/process.h"

namespace pagedkv {
namespace {

// How long an idle thread spins before it sleeps. It covers the gap between the calls of one layer,
// and takes little CPU time from the host's own threads.
constexpr std::chrono::microseconds kSpin{50};
// About 10 microseconds of work, which is what it costs to wake a thread.
constexpr int64_t kMinParallelWork = 200'000;

template <class Predicate>
void spin_until(Predicate done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  while (!done() && std::chrono::steady_clock::now() < deadline) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
}

/// One call of `parallel_for`.
struct ParallelLoop {
  const std::function<void(size_t)>& task;
  const size_t count;
  std::atomic<size_t> next{0};
  std::atomic<int> active_workers{0};  // Workers that may still touch this loop.

  void run_remaining() {
    for (size_t i = next++; i < count; i = next++) task(i);
  }
};

/// The threads that a pool has started in this process. Loops from several callers share them.
class Workers {
 public:
  explicit Workers(int64_t count) : count_(count) {}
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  ~Workers() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    posted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  [[nodiscard]] bool inherited() const { return generation_ != process_generation(); }

  void run(ParallelLoop& loop) {
    std::unique_lock lock(mutex_);
    start_workers();
    loops_.push_back(&loop);
    ++posts_;
    lock.unlock();
    posted_.notify_all();
    loop.run_remaining();
    lock.lock();
    std::erase(loops_, &loop);
    lock.unlock();
    const auto finished = [&] { return loop.active_workers == 0; };
    spin_until(finished);
    if (finished()) return;
    lock.lock();
    worker_done_.wait(lock, finished);
  }

 private:
  void start_workers() {
    try {
      while (std::ssize(threads_) < count_) threads_.emplace_back([this] { work(); });
    } catch (const std::system_error&) {
      count_ = std::ssize(threads_);  // Fewer threads give the same results.
    }
  }

  void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [&] { return stopping_ || !loops_.empty(); });
      if (stopping_) return;
      ParallelLoop* loop = loops_.front();
      ++loop->active_workers;
      lock.unlock();
      loop->run_remaining();
      lock.lock();
      std::erase(loops_, loop);
      --loop->active_workers;
      worker_done_.notify_all();
      if (!loops_.empty()) continue;
      const uint64_t seen = posts_;
      lock.unlock();
      spin_until([&] { return posts_ != seen; });
      lock.lock();
    }
  }

  const uint64_t generation_ = process_generation();
  int64_t count_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable worker_done_;
  std::vector<ParallelLoop*> loops_;
  std::atomic<uint64_t> posts_{0};
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

class ThreadPool final : public Executor {
 public:
  explicit ThreadPool(int64_t threads)
      : worker_count_(threads - 1), workers_(new Workers(worker_count_)) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  // Workers from before a fork() are leaked on purpose: their threads do not exist in the child,
  // and their mutex may be locked.
  ~ThreadPool() override {
    if (!workers_.load()->inherited()) delete workers_.load();
  }

  void parallel_for(size_t count, const std::function<void(size_t)>& task) override {
    Workers* workers = workers_;
    if (workers->inherited()) {
      auto fresh = std::make_unique<Workers>(worker_count_);
      if (workers_.compare_exchange_strong(workers, fresh.get())) workers = fresh.release();
    }
    ParallelLoop loop{task, count};
    workers->run(loop);
  }

 private:
  const int64_t worker_count_;
  std::atomic<Workers*> workers_;
};

}  // namespace

std::shared_ptr<Executor> make_thread_pool(int64_t threads) {
  return std::make_shared<ThreadPool>(threads);
}

std::shared_ptr<Executor> default_executor() {
  static const std::shared_ptr<Executor> pool = make_thread_pool(available_cpus());
  return pool;
}

void run_tasks(Executor& executor, int64_t count, int64_t work,
               const std::function<void(int64_t)>& task) {
  if (count <= 1 || work < kMinParallelWork) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  executor.parallel_for(static_cast<size_t>(count), [&](size_t i) {
    try {
      if (!failed.load(std::memory_order_relaxed)) task(static_cast<int64_t>(i));
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace pagedkv
