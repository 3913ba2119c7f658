// Where the keys of a job lie, and which of them a query sees.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cuda/attention/block.cuh"

namespace pagedkv::cuda {

struct KeyPlace {
  /// The codes of slot 0. Factors without a sign save half of the multiplications, here and below.
  [[nodiscard]] __device__ const std::byte* head(const PlaneLayout& plane, int kv_head) const {
    return plane.codes(page, static_cast<uint32_t>(ptx::unhoisted(kv_head)), 0);
  }
  [[nodiscard]] __device__ const std::byte* codes(const PlaneLayout& plane,
                                                  const std::byte* head) const {
    return head + static_cast<uint32_t>(slot) * plane.slot_stride;
  }
  [[nodiscard]] __device__ const std::byte* codes(const PlaneLayout& plane, int kv_head) const {
    return codes(plane, head(plane, kv_head));
  }

  SpanKey key;
  int64_t page;
  int32_t slot;
};

/// Finds keys for a whole warp. Each lane holds one of 32 consecutive spans, so most calls need no
/// load from memory, which would take as long as the work on a tile.
class KeyFinder {
 public:
  __device__ KeyFinder(const AttentionCall& call, const BlockRows& rows)
      : call_(call), rows_(rows), first_(rows.job.first_span) {
    load(0);
  }

  /// `key` counts from the job's first key. It is at most 31 more than that of lane 0, which is the
  /// least and must not decrease between calls. A key past the end stands for the last one.
  __device__ __forceinline__ KeyPlace find(int key) {
    key = min(key, rows_.keys - 1);
    const int least = from_lane(key, 0);
    const auto count_passed = [&] { return __popc(__ballot_sync(kAllLanes, stop_ <= least)); };
    while (__any_sync(kAllLanes, key >= from_lane(stop_, kWarp - 1)) != 0) {
      const int passed = count_passed();
      first_ += passed;
      load(from_lane(stop_, passed - 1));
    }
    // Bit i says that a span ends with key `least` + i. A job has no empty span, so no two spans
    // share a bit.
    const auto last = static_cast<uint32_t>(stop_ - 1 - least);
    const uint32_t ends = __reduce_or_sync(kAllLanes, last < kWarp ? 1U << last : 0);
    const int lane = count_passed() + __popc(ends & ~(~0U << (key - least)));
    const int index = key - from_lane(origin_, lane);
    return {{first_ + lane, index}, from_lane(page_, lane), from_lane(slot_, lane) + index};
  }

 private:
  /// `start` keys of the job come before span `first_`.
  __device__ __forceinline__ void load(int start) {
    const Job& job = rows_.job;
    const int lane = ptx::unhoisted(lane_id());
    const int mine = first_ - job.first_span + lane;
    const Span& span = call_.spans[job.first_span + min(mine, job.spans - 1)];
    const int skipped = mine == 0 ? job.skipped : 0;
    // The last span may reach far past the job, and must not make the sum overflow.
    const int count = mine < job.spans ? min(span.count - skipped, rows_.keys) : 0;
    page_ = span.page;
    slot_ = span.first;
    int through = count;
#pragma unroll
    for (int gap = 1; gap < kWarp; gap *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, through, gap);
      if (lane >= gap) through += earlier;
    }
    stop_ = start + through;
    origin_ = stop_ - count - skipped;
  }

  const AttentionCall& call_;
  const BlockRows& rows_;
  int first_;  // The span of lane 0.
  // These describe this lane's span. It holds the job's keys from `origin_` to `stop_`.
  int64_t page_ = 0;
  int slot_ = 0;
  int origin_ = 0;
  int stop_ = 0;
};

/// A bit for each of the `count` keys from `key` on, at most 32, that says whether `query` sees it.
__device__ __forceinline__ uint32_t visible_keys(const AttentionCall& call, const Query& query,
                                                 SpanKey key, int count) {
  uint32_t bits = 0;
#pragma unroll 1
  for (int done = 0; done < count; key = {key.span + 1, 0}) {
    const Span& span = call.spans[key.span];
    const int here = min(span.count - key.index, count - done);
    if (span.in_tree()) {
#pragma unroll 1
      for (int i = 0; i < here; ++i) {
        if (sees(query, span, key.index + i, call.queries)) bits |= 1U << (done + i);
      }
    } else {
      const auto before = [&](int64_t index) {
        const int64_t keys = min(max(index - key.index, int64_t{0}), int64_t{here});
        return static_cast<uint32_t>((uint64_t{1} << keys) - 1);
      };
      const KeyRange seen = keys_in_view(query, span);
      bits |= (before(seen.stop) & ~before(seen.start)) << done;
    }
    done += here;
  }
  return bits;
}

}  // namespace pagedkv::cuda
