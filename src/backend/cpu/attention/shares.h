// Hands the jobs of a schedule to the threads of one call, and tells which of them merges a token.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "backend/cpu/attention/schedule.h"

namespace pagedkv::cpu {

struct HeadRange {
  int64_t first = 0;
  int64_t count = 0;

  [[nodiscard]] int64_t stop() const { return first + count; }
};

/// What a thread takes at once: one job for some KV heads.
struct Share {
  const Job* job = nullptr;  // Null if there is no share.
  HeadRange heads;
};

/// Neighbouring heads are read faster together, and single heads balance better. So shares are as
/// large as the threads at hand allow, and shrink towards the end. No result depends on their size.
/// Threads may share it.
class ShareQueue {
 public:
  /// `schedule` outlives it. No more than `most_threads` are expected to take part.
  ShareQueue(const Schedule& schedule, int64_t most_threads);

  /// `previous` is the caller's last share, if it has had one.
  Share claim(const Share& previous = {});

  /// Call it between two shares. Errors: Interrupted, after which no thread gets another share.
  void check_interrupt();

  /// Records that a partial result is written. Returns true for the last one of its token and head,
  /// and the caller then sees all the others.
  bool completes(int64_t merge, int64_t kv_head);

 private:
  const Schedule& schedule_;
  const int64_t most_threads_;
  std::atomic<int64_t> next_ = 0;  // Counts through [job][KV head].
  std::atomic<int64_t> threads_ = 0;
  std::vector<std::atomic<int32_t>> written_;  // [merge][KV head]
};

}  // namespace pagedkv::cpu
