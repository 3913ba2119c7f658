// Leaving Python for the library, and coming back.
//
// The library calls back into Python for stores written in Python and for signal handlers, and
// never with a cache's mutex held. So a short call may keep the GIL while it waits for that mutex.
// A call that can take long, or that waits for a store or for a step, must release the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <optional>

#include "base/interrupt.h"

namespace pagedkv::python {

/// Python ends a thread that takes the GIL during its shutdown by unwinding it, which would abort
/// the process. Such a thread calls this from a `catch`, as Python itself waits from 3.14 on.
[[noreturn]] void wait_for_exit();

/// Releases the GIL for as long as it lives.
class ReleasedGil {
 public:
  /// With `interruptible`, long calls on the main thread run Python's signal handlers. One that
  /// raises ends the call with Interrupted, and leaves Python's error set.
  explicit ReleasedGil(bool interruptible = false);
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil();

 private:
  void take_back() noexcept;

  std::optional<InterruptScope> signals_;
  PyThreadState* state_ = nullptr;
};

/// Calls `work`, which must not touch a Python object, with the GIL released.
template <class Work>
auto without_gil(Work work) {
  try {
    const ReleasedGil released(true);
    return work();
  } catch (const std::exception&) {
    if (PyErr_Occurred() != nullptr) throw nanobind::python_error();
    throw;
  }
}

/// Runs `work` with the GIL, from any thread. Returns false, having done nothing, at exit.
bool with_gil(const std::function<void()>& work);

/// Whether this thread is inside `with_gil`, and whether any is.
bool inside_with_gil();
bool any_inside_with_gil();

/// From now on `with_gil` does nothing.
void stop_calling_python();

/// Call it in a forked child, and at import. Only the thread `main_thread` handles signals.
void reset_threads(uint64_t main_thread);

}  // namespace pagedkv::python
