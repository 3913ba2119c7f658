// The library's side of `InterruptScope`.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace pagedkv {

using Deadline = std::chrono::steady_clock::time_point;

/// How often the host is asked. Asking Python takes its lock, which can cost 5 ms.
inline constexpr std::chrono::milliseconds kInterruptPeriod{100};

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
