#pragma once

#include <chrono>
#include <functional>

#include "pagedkv/error.h"
#include "pagedkv/export.h"

namespace pagedkv {

namespace detail {
struct InterruptAccess;
}  // namespace detail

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
  friend struct detail::InterruptAccess;

  std::function<bool()> should_stop_;
  InterruptScope* outer_;
  std::chrono::steady_clock::time_point next_check_{};
  bool stopped_ = false;
};

}  // namespace pagedkv
