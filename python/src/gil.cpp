#include "gil.h"

#include <atomic>
#include <chrono>
#include <thread>

namespace pagedkv::python {
namespace {

std::atomic<bool> exiting = false;
std::atomic<int> calls_under_way = 0;
thread_local int calls_on_this_thread = 0;
uint64_t signal_thread = 0;  // The GIL guards it.

}  // namespace

void wait_for_exit() {
  while (true) std::this_thread::sleep_for(std::chrono::hours(1));
}

ReleasedGil::ReleasedGil(bool interruptible) {
  if (interruptible && PyThread_get_thread_ident() == signal_thread) {
    signals_.emplace([this] {
      take_back();
      const bool raised = PyErr_CheckSignals() != 0;
      PyEval_SaveThread();
      return raised;
    });
  }
  state_ = PyEval_SaveThread();
}

ReleasedGil::~ReleasedGil() { take_back(); }

void ReleasedGil::take_back() noexcept {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    wait_for_exit();
  }
}

bool with_gil(const std::function<void()>& work) {
  struct Count {
    Count() { ++calls_under_way, ++calls_on_this_thread; }
    ~Count() { --calls_under_way, --calls_on_this_thread; }
  } const count;
  if (exiting) return false;
  const nanobind::gil_scoped_acquire gil;
  work();
  return true;
}

bool inside_with_gil() { return calls_on_this_thread > 0; }
bool any_inside_with_gil() { return calls_under_way > 0; }

void stop_calling_python() { exiting = true; }

void reset_threads(uint64_t main_thread) {
  calls_under_way = calls_on_this_thread;
  signal_thread = main_thread;
}

}  // namespace pagedkv::python
