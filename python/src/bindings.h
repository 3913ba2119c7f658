// Each file's part of the module.
//
// The library calls back into Python only for stores written in Python, and never with a cache's
// mutex held. So a short call may keep the GIL while it waits for that mutex. A call that can take
// long, or that waits for a store, must release the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <thread>

namespace pagedkv::python {

void bind_attention(nanobind::module_& ops);
void bind_cache(nanobind::module_& module);
void bind_merge(nanobind::module_& module);
void bind_ops(nanobind::module_& module);
void bind_options(nanobind::module_& module);
void bind_sequence(nanobind::module_& module);
void bind_step(nanobind::module_& module);
void bind_stores(nanobind::module_& module);

/// A parameter that accepts any object, even None, so that our conversion words the error.
inline auto any(const char* name) { return nanobind::arg(name).none(); }

/// Releases the GIL for as long as it lives.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Python is shutting down and ends this daemon thread by unwinding it, which would abort the
      // process. Wait for the exit instead, as Python itself does from 3.14 on.
      while (true) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

/// Calls `work`, which must not touch a Python object, with the GIL released.
template <class Work>
auto without_gil(Work work) {
  const ReleasedGil released;
  return work();
}

}  // namespace pagedkv::python
