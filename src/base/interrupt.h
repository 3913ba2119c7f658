// Stops long calls from outside. This is not public: the Python module uses it for Ctrl-C, and a
// shared library exports the two classes for that module alone.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "pagedkv/error.h"
#include "pagedkv/export.h"

namespace pagedkv {

using Deadline = std::chrono::steady_clock::time_point;

/// How often the host is asked. Asking Python takes its lock, which can cost 5 ms.
inline constexpr std::chrono::milliseconds kInterruptPeriod{100};

/// A call was stopped by an `InterruptScope`. Its outputs may hold anything, and all else is as it
/// was: a step is still open, and can attend again or be aborted. A `Store` may throw it too, to
/// end the look-up that called it.
class PAGEDKV_API Interrupted : public Error {
 public:
  using Error::Error;
};

/// While it lives, the long calls of this thread ask `should_stop` about ten times a second, and
/// throw Interrupted once it returns true. They are attention on the CPU, `save`, `load`, look-ups,
/// the built-in stores and the calls that wait. The innermost scope counts.
///
/// `should_stop` runs on this thread, between two tasks or during a wait. It may use the
/// library; of the step that is attending, only `abort` and `is_open`.
class PAGEDKV_API InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> should_stop);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  friend void check_interrupt();

  std::function<bool()> should_stop_;
  InterruptScope* outer_;
  Deadline next_check_{};
  bool stopped_ = false;
};

/// Throws Interrupted if this thread's scope says so. The host's code may run here and call the
/// library, so hold neither a cache's lock nor scratch memory.
void check_interrupt();

/// Waits until `done()`, and returns false if `deadline` comes first.
/// Errors: Interrupted, with `lock` released.
template <class Done>
bool wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        const Done& done, Deadline deadline = Deadline::max()) {
  while (!done()) {
    const Deadline now = std::chrono::steady_clock::now();
    if (now >= deadline) return false;
    if (changed.wait_until(lock, std::min(deadline, now + kInterruptPeriod), done)) break;
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
  return true;
}

}  // namespace pagedkv
