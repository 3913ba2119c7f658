// The addresses of the block of keys that comes next, for the tiles to prefetch as they go.
// Hardware cannot do it, since it does not know which page follows.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "backend/cpu/attention/key_blocks.h"
#include "base/cache_line.h"

namespace pagedkv::cpu {

class Lookahead {
 public:
  /// Walks the two halves of a range in turn: a core keeps an eighth more bytes in flight with two
  /// streams than with one. Addresses are integers, since a loop runs a little past its range.
  struct Cursor {
    uintptr_t next;
    uintptr_t other;

    void prefetch(int64_t stride) {
      __builtin_prefetch(reinterpret_cast<const void*>(next));
      next = std::exchange(other, next + stride);
    }
  };

  /// The block arrives just in time if `pace` bytes of it are asked for with each `kFullPace` bytes
  /// that the tiles load.
  static constexpr int64_t kFullPace = 64;

  void reset(int64_t pace) {
    count_ = next_ = 0;
    pace_ = pace;
    left_ = 0;
  }

  void add(const std::byte* start, const std::byte* stop) {
    const Addresses range{reinterpret_cast<uintptr_t>(start), reinterpret_cast<uintptr_t>(stop)};
    if (count_ > 0 && ranges_[count_ - 1].stop == range.start) {
      ranges_[count_ - 1].stop = range.stop;
    } else {
      ranges_[count_++] = range;
    }
  }

  /// Bytes between prefetches, for a loop that issues one with each `bytes` that it loads.
  [[nodiscard]] int64_t stride(int64_t bytes) const {
    return static_cast<int64_t>(static_cast<uint64_t>(pace_ * bytes + kFullPace - 1) / kFullPace);
  }

  /// The cursor for a loop that is about to prefetch `bytes`. Once no range is left, it points at
  /// this object, which is cached already, so that the loop needs no test.
  Cursor& take(int64_t bytes) {
    if (left_ <= 0) {
      const auto idle = reinterpret_cast<uintptr_t>(ranges_.data());
      const Addresses range = next_ < count_ ? ranges_[next_++] : Addresses{idle, idle};
      left_ = static_cast<int64_t>(range.stop - range.start);
      cursor_ = {range.start, range.start + left_ / 2};
    }
    left_ -= bytes;
    return cursor_;
  }

  /// Asks for everything at once, for a block that has none before it.
  void fetch_all() {
    while (next_ < count_) {
      Cursor cursor = take(0);
      for (; left_ > 0; left_ -= kCacheLine) cursor.prefetch(kCacheLine);
    }
  }

 private:
  struct Addresses {
    uintptr_t start;
    uintptr_t stop;
  };

  Cursor cursor_{};
  int64_t left_ = 0;
  std::array<Addresses, 4 * KeyBlock::kMaxPieces> ranges_;
  int64_t count_ = 0;
  int64_t next_ = 0;
  int64_t pace_ = 0;
};

}  // namespace pagedkv::cpu
