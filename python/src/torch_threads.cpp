#include "torch_threads.h"

#include <atomic>

#include "system.h"

namespace pagedkv::python {
namespace {

using StartTeam = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
using CountThreads = int (*)();

/// One call of `parallel_for`.
struct ParallelLoop {
  const std::function<void(size_t)>& task;
  const size_t count;
  std::atomic<size_t> next{0};

  static void run_remaining(void* data) {
    ParallelLoop& loop = *static_cast<ParallelLoop*>(data);
    for (size_t i = loop.next++; i < loop.count; i = loop.next++) loop.task(i);
  }
};

class TorchThreads final : public Executor {
 public:
  TorchThreads(StartTeam start_team, CountThreads count_threads)
      : start_team_(start_team), count_threads_(count_threads) {}

  void parallel_for(size_t count, const std::function<void(size_t)>& task) override {
    ParallelLoop loop{task, count};
    // Use the whole team even for a few tasks: GNU OpenMP ends threads that a region leaves out.
    const int threads = count_threads_();
    if (threads <= 1) return ParallelLoop::run_remaining(&loop);
    start_team_(ParallelLoop::run_remaining, &loop, static_cast<unsigned>(threads), 0);
  }

 private:
  StartTeam start_team_;
  CountThreads count_threads_;
};

}  // namespace

std::shared_ptr<Executor> borrow_torch_threads(const char* library) {
  // A look-up through torch's handle finds the runtime that torch uses, whatever its file's name.
  const auto start_team = reinterpret_cast<StartTeam>(find_loaded_symbol(library, "GOMP_parallel"));
  // at::get_num_threads(), which unlike OpenMP's own count also holds in new Python threads.
  const auto count =
      reinterpret_cast<CountThreads>(find_loaded_symbol(library, "_ZN2at15get_num_threadsEv"));
  if (start_team == nullptr || count == nullptr) return nullptr;
  return std::make_shared<TorchThreads>(start_team, count);
}

}  // namespace pagedkv::python
