#include "backend/cpu/attention/row_runs.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "base/cache_line.h"

namespace pagedkv::cpu {
namespace {

/// Stretches of memory in the order in which they are wanted. Those that do not fit are left to the
/// hardware.
class Runs {
 public:
  void add(uintptr_t start, int64_t bytes) {
    if (count_ > 0 && runs_[count_ - 1].start + runs_[count_ - 1].bytes == start) {
      runs_[count_ - 1].bytes += bytes;
    } else if (count_ < runs_.size()) {
      runs_[count_++] = {start, bytes};
    } else {
      return;
    }
    total_ += bytes;
  }

  /// Makes one stream of the first half of the bytes, and one of the second. The hardware follows
  /// two long streams better than the halves of each short run.
  void pair_up(Lookahead& lookahead) const {
    if (count_ == 0) return;
    Place first{runs_.data(), 0};
    Place second = first;
    second.advance(total_ / 2);
    for (int64_t left = total_ / 2; left > 0;) {
      const int64_t bytes = std::min({left, first.left(), second.left()});
      lookahead.add_pair(first.address(), second.address(), bytes);
      left -= bytes;
      if (left == 0) break;
      first.advance(bytes);
      second.advance(bytes);
    }
  }

  /// Asks for the first lines of each run now, if the runs are few. Translating its address and
  /// starting the hardware's own prefetcher then overlap with other work.
  [[gnu::always_inline]] void warm_up() const {
    constexpr size_t kMaxRuns = 4;
    constexpr int64_t kLines = 4;
    for (size_t run = 0; count_ <= kMaxRuns && run < count_; ++run) {
      for (int64_t line = 0; line < kLines; ++line) {
        __builtin_prefetch(reinterpret_cast<const void*>(runs_[run].start + line * kCacheLine), 0,
                           Lookahead::kToSecondLevel);
      }
    }
  }

 private:
  struct Run {
    uintptr_t start;
    int64_t bytes;
  };

  struct Place {
    const Run* run;
    int64_t done;

    [[nodiscard]] uintptr_t address() const { return run->start + done; }
    [[nodiscard]] int64_t left() const { return run->bytes - done; }
    void advance(int64_t bytes) {
      for (done += bytes; done >= run->bytes; ++run) done -= run->bytes;
    }
  };

  // There are no more pairs than runs, and a lookahead has room for those of both planes.
  std::array<Run, Lookahead::kMaxRanges / 2> runs_;
  size_t count_ = 0;
  int64_t total_ = 0;
};

/// The slots, or the heads, of a piece.
struct Axis {
  int64_t count;
  int64_t stride;
};

void add_rows(const PlaneView& plane, int64_t row_bytes, int64_t heads, const KeyBlock& block,
              Lookahead& lookahead) {
  Runs runs;
  for (const Piece& piece : block.pieces()) {
    auto start = reinterpret_cast<uintptr_t>(piece.in(plane) + piece.slot * plane.slot_stride);
    std::array<Axis, 2> axes{{{piece.count, plane.slot_stride}, {heads, plane.head_stride}}};
    for (Axis& axis : axes) {
      if (axis.stride < 0) start += (axis.count - 1) * axis.stride;
      axis.stride = std::abs(axis.stride);
    }
    if (axes[0].stride > axes[1].stride) std::swap(axes[0], axes[1]);
    int64_t bytes = row_bytes;
    for (Axis& axis : axes) {
      if (axis.stride > bytes + bytes / 8) continue;  // A small gap costs less than a new run.
      bytes += (axis.count - 1) * axis.stride;
      axis.count = 1;
    }
    for (int64_t outer = 0; outer < axes[1].count; ++outer) {
      for (int64_t inner = 0; inner < axes[0].count; ++inner) {
        runs.add(start + outer * axes[1].stride + inner * axes[0].stride, bytes);
      }
    }
  }
  runs.warm_up();
  runs.pair_up(lookahead);
}

/// If each value starts within its key or right after it, the bytes that the two take; else 0.
int64_t joint_bytes(const KvView& kv) {
  const PlaneView& keys = kv.keys;
  const PlaneView& values = kv.values;
  const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(values.data) -
                                           reinterpret_cast<uintptr_t>(keys.data));
  const bool alike = keys.page_stride == values.page_stride &&
                     keys.head_stride == values.head_stride &&
                     keys.slot_stride == values.slot_stride;
  if (!alike || offset < 0 || offset > keys.row_code_bytes()) return 0;
  return std::max(keys.row_code_bytes(), offset + values.row_code_bytes());
}

}  // namespace

void look_ahead_to_keys(const KvView& kv, const KeyBlock& block, Lookahead& lookahead) {
  add_rows(kv.keys, std::max(kv.keys.row_code_bytes(), joint_bytes(kv)), kv.kv_heads, block,
           lookahead);
}

void look_ahead_to_values(const KvView& kv, const KeyBlock& block, Lookahead& lookahead) {
  if (joint_bytes(kv) == 0)
    add_rows(kv.values, kv.values.row_code_bytes(), kv.kv_heads, block, lookahead);
}

}  // namespace pagedkv::cpu
