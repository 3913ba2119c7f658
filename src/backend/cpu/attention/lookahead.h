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
  /// How close a prefetch brings its line. A block that is larger than L1 would only sweep it.
  static constexpr int kToFirstLevel = 3;
  static constexpr int kToSecondLevel = 2;

  /// Walks the two halves of a range in turn: a core keeps an eighth more bytes in flight with two
  /// streams than with one. Addresses are integers, since a loop runs a little past its range.
  struct Cursor {
    uintptr_t next;
    uintptr_t other;

    template <int kLocality = kToFirstLevel>
    void prefetch(int64_t stride) {
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, kLocality);
      next = std::exchange(other, next + stride);
    }
  };

  /// The block arrives just in time if `pace` bytes of it are asked for with each `kFullPace` bytes
  /// that the tiles load.
  static constexpr int64_t kFullPace = 64;

  /// Each key and each value may be a range, and so may the `Affine`s of each of their pieces.
  static constexpr size_t kMaxRanges = 2 * (KeyBlock::kMaxColumns + KeyBlock::kMaxPieces);

  void reset(int64_t pace) {
    count_ = next_ = 0;
    pace_ = pace;
    left_ = 0;
  }

  void add(const std::byte* start, const std::byte* stop) {
    const Addresses range{reinterpret_cast<uintptr_t>(start), reinterpret_cast<uintptr_t>(stop), 0};
    if (count_ > 0 && ranges_[count_ - 1].stop == range.start) {
      ranges_[count_ - 1].stop = range.stop;
    } else {
      ranges_[count_++] = range;
    }
  }

  /// Two streams of `bytes` each that lie apart. A block has either ranges or pairs.
  void add_pair(uintptr_t first, uintptr_t second, int64_t bytes) {
    ranges_[count_++] = {first, first + 2 * bytes, second - first - bytes};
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
      const Addresses range = next_ < count_ ? ranges_[next_++] : Addresses{idle, idle, 0};
      left_ = static_cast<int64_t>(range.stop - range.start);
      cursor_ = {range.start, range.start + left_ / 2 + range.shift};
    }
    left_ -= bytes;
    return cursor_;
  }

  /// The same, for loops that are long beside the ranges. One that would run past its range has its
  /// bytes asked for at once, and gets a cursor that does nothing.
  Cursor& take_exactly(int64_t bytes) {
    if (left_ < bytes) [[unlikely]] {
      if (Cursor* idle = cross_ranges(bytes)) return *idle;
    }
    left_ -= bytes;
    return cursor_;
  }

  /// Asks for `bytes` at once, from as many ranges as that takes.
  void fetch(int64_t bytes) {
    for (; bytes > 0 && (left_ > 0 || next_ < count_); bytes -= kCacheLine) {
      take(kCacheLine).prefetch(kCacheLine);
    }
  }

  /// Asks for everything, for a block that has none before it.
  void fetch_all() { fetch(INT64_MAX); }

 private:
  struct Addresses {
    uintptr_t start;
    uintptr_t stop;
    uintptr_t shift;  // Moves the second half.
  };

  /// Returns null if the next range has room for `bytes`, and otherwise the idle cursor.
  Cursor* cross_ranges(int64_t bytes) {
    take(0);
    if (left_ >= bytes) return nullptr;
    fetch(bytes);
    idle_.next = idle_.other = reinterpret_cast<uintptr_t>(ranges_.data());
    return &idle_;
  }

  Cursor cursor_{};
  Cursor idle_{};
  int64_t left_ = 0;
  std::array<Addresses, kMaxRanges> ranges_;
  int64_t count_ = 0;
  int64_t next_ = 0;
  int64_t pace_ = 0;
};

}  // namespace pagedkv::cpu
