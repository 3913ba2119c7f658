#include "backend/cpu/attention/shares.h"

#include <algorithm>

#include "base/check.h"
#include "base/interrupt.h"

namespace pagedkv::cpu {
namespace {

// Below this cost, the start of one more share loses more than a better balance gains.
constexpr int64_t kSmallShare = 4096;
// A call of this cost ends within milliseconds, so it need not even read the clock.
constexpr int64_t kShortCall = 1 << 20;

}  // namespace

ShareQueue::ShareQueue(const Schedule& schedule, int64_t most_threads)
    : schedule_(schedule),
      most_threads_(most_threads),
      written_(schedule.merges.size() * schedule.kv_heads) {}

Share ShareQueue::claim(const Share& previous) {
  const int64_t kv_heads = schedule_.kv_heads;
  for (int64_t next = next_; next < std::ssize(schedule_.jobs) * kv_heads;) {
    const Job& job = schedule_.jobs[next / kv_heads];
    const int64_t first = next % kv_heads;
    int64_t count = job.least_heads;
    if (job.most_heads > count) {
      const auto fair = [&](int64_t threads) {
        const int64_t left = kv_heads - first + job.later_cost / job.head_cost;
        const int64_t even = ceil_div(schedule_.cost, job.head_cost * threads);
        return std::max(left / threads, std::min(even, kSmallShare / job.head_cost));
      };
      count = std::max(count, fair(most_threads_));
      // A host may use few of a machine's threads. Others may yet wake, so shares only double.
      if (previous.job != nullptr) {
        count = std::max(count, std::min(2 * previous.heads.count, fair(threads_)));
      }
    }
    count = std::min({count, job.most_heads, kv_heads - first});
    if (next_.compare_exchange_weak(next, next + count)) {
      if (previous.job == nullptr) ++threads_;
      return {&job, {first, count}};
    }
  }
  return {};
}

void ShareQueue::check_interrupt() {
  if (schedule_.cost <= kShortCall) return;
  try {
    pagedkv::check_interrupt();
  } catch (...) {
    next_ = std::ssize(schedule_.jobs) * schedule_.kv_heads;
    throw;
  }
}

bool ShareQueue::completes(int64_t merge, int64_t kv_head) {
  return ++written_[merge * schedule_.kv_heads + kv_head] == schedule_.merges[merge].part_count;
}

}  // namespace pagedkv::cpu
