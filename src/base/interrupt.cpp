#include "base/interrupt.h"

#include <utility>

#include "base/check.h"

namespace pagedkv {
namespace {

thread_local InterruptScope* innermost_scope = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<bool()> should_stop)
    : should_stop_(std::move(should_stop)), outer_(innermost_scope) {
  require(should_stop_ != nullptr, "InterruptScope: should_stop is empty; give a function");
  innermost_scope = this;
}

InterruptScope::~InterruptScope() { innermost_scope = outer_; }

void check_interrupt() {
  if (innermost_scope == nullptr) return;
  InterruptScope& scope = *innermost_scope;
  if (!scope.stopped_) {
    const Deadline now = std::chrono::steady_clock::now();
    // The first check only starts the clock, so that a short call never asks.
    if (scope.next_check_ == Deadline()) scope.next_check_ = now + kInterruptPeriod;
    if (now < scope.next_check_) return;
    const InterruptScope asking([] { return false; });  // The host's own calls must not ask again.
    scope.stopped_ = scope.should_stop_();
    scope.next_check_ = std::chrono::steady_clock::now() + kInterruptPeriod;
  }
  if (scope.stopped_) throw Interrupted("the call was interrupted");
}

}  // namespace pagedkv
