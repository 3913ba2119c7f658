// The addresses of the keys and values that come next, for the kernels to prefetch as they go.
// Hardware cannot do it, since it does not know which page follows.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "backend/cpu/attention/key_blocks.h"
#include "base/cache_line.h"

namespace pagedkv::cpu {

/// Stretches of whole cache lines, in the order in which they are wanted. Addresses are integers,
/// since a prefetch may lie outside any object.
class Runs {
 public:
  struct Run {
    uintptr_t start;
    uintptr_t stop;
  };

  /// What does not fit is left to the hardware.
  void add(uintptr_t start, int64_t bytes);

  [[nodiscard]] std::span<const Run> all() const { return {runs_.data(), count_}; }

 private:
  std::array<Run, 2 * (KeyBlock::kMaxColumns + KeyBlock::kMaxPieces)> runs_;
  size_t count_ = 0;
};

/// Cuts runs into a few streams of equal length, and takes a line from each in turn. The hardware
/// reads ahead in every stream that it sees, so several keep more bytes in flight than one.
class Lookahead {
 public:
  /// In a cache's pages, two are slower for a single query head, and eight for a group.
  static constexpr int kStreams = 4;
  /// Keys in rows are fetched in shorter runs, where starting more streams costs more than it
  /// gains.
  static constexpr int kRowStreams = 2;
  /// The bytes arrive just in time if `pace` of them are asked for with each `kFullPace` bytes that
  /// the micro-kernels load.
  static constexpr int64_t kFullPace = kCacheLine;

  /// The streams form a ring, so that a loop needs only one register for them all. Each is also
  /// followed in memory by the next three, so that the loop seldom waits for a link.
  struct Stream {
    const std::byte* start;
    const Stream* next;
  };

  struct Cursor {
    const Stream* stream;
    int64_t offset;

    /// To the second level, since a block may be larger than the first.
    template <int kLines = 1>
    [[gnu::always_inline]] void prefetch(int64_t step) {
      constexpr int kNow = std::min(kLines, kStreams);
      for (int i = 0; i < kNow; ++i, offset += step)
        __builtin_prefetch(stream[i].start + offset, 0, 2);
      stream = stream[kNow - 1].next;
      if constexpr (kLines > kNow) prefetch<kLines - kNow>(step);
    }
  };

  Lookahead();
  Lookahead(const Lookahead&) = delete;
  Lookahead& operator=(const Lookahead&) = delete;

  /// Forgets all runs. `pace` is at most `kFullPace`, and `streams` divides `kStreams`.
  void reset(int64_t pace, int streams = kStreams);
  /// These are fetched after all that were added before.
  void add(const Runs& runs);
  /// Starts over with the same runs, `shift` bytes from where they were added.
  void repeat(int64_t shift);

  /// The `Cursor::step` of a loop that prefetches once for each `bytes` that it loads.
  [[nodiscard]] int64_t step(int64_t bytes) const {
    constexpr int64_t kDivisor = kFullPace * kStreams;
    return static_cast<int64_t>(static_cast<uint64_t>(ring_pace_ * bytes + kDivisor - 1) /
                                kDivisor);
  }

  /// The cursor for a loop whose steps add up to `bytes`, which copies it and stores it back. The
  /// loop needs no test: when nothing is left, the cursor stays near memory that is cached.
  Cursor& take(int64_t bytes) {
    if (left_ < bytes && !reach_room(bytes)) [[unlikely]] {
      return idle_ = {idle_streams_.data(), 0};
    }
    left_ -= bytes;
    return cursor_;
  }

  /// Asks at once for what a loop that loads `bytes` would ask for.
  void keep_pace(int64_t bytes) { fetch(pace_ * bytes / kFullPace); }
  /// Asks for `bytes` at once.
  void fetch(int64_t bytes);
  void fetch_all() { fetch(INT64_MAX); }

 private:
  /// Within a band, no stream passes from one run to the next.
  struct Band {
    int64_t bytes;  // Of each stream.
    std::array<uintptr_t, kStreams> starts;
  };

  bool enter_next_band();
  bool reach_room(int64_t bytes);

  std::array<Band, 2 * KeyBlock::kMaxColumns> bands_;
  size_t band_count_ = 0;
  size_t next_band_ = 0;
  int64_t shift_ = 0;
  int64_t pace_ = 0;
  int64_t stream_count_ = kStreams;
  int64_t ring_pace_ = 0;  // Fewer streams stand in the ring repeatedly, and so advance faster.

  std::array<Stream, 2 * kStreams - 1> streams_;
  Cursor cursor_{};
  std::array<Stream, kStreams> idle_streams_;
  Cursor idle_{};
  int64_t left_ = 0;  // Bytes of each stream, in the current band.
};

/// Prefetches in step with a loop that loads `kBytes` in each of its rounds, or takes as long.
template <int64_t kBytes>
class Prefetcher {
 public:
  [[gnu::always_inline]] Prefetcher(Lookahead& lookahead, int64_t rounds)
      : step_(lookahead.step(kBytes / kLines)),
        shared_(lookahead.take(rounds * kLines * step_)),
        cursor_(shared_) {}
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  [[gnu::always_inline]] ~Prefetcher() { shared_ = cursor_; }

  /// A prefetch can stall on memory, so it goes after the round's loads, which it would hold up.
  /// The empty statement keeps GCC from moving it before them.
  [[gnu::always_inline]] void end_round() {
    asm volatile("");
    cursor_.prefetch<kLines>(step_);
  }

 private:
  static constexpr int kLines = (kBytes + kCacheLine - 1) / kCacheLine;

  int64_t step_;
  Lookahead::Cursor& shared_;
  Lookahead::Cursor cursor_;
};

/// The same for a `Lookahead` of two streams. It holds them in registers, for loops that already
/// wait for their loads. Exactly `rounds` rounds must follow.
template <int64_t kBytes>
class RowPrefetcher {
 public:
  [[gnu::always_inline]] RowPrefetcher(Lookahead& lookahead, int64_t rounds) {
    static_assert(Lookahead::kRowStreams == 2);
    const int64_t step = lookahead.step(kBytes / kLines);
    const int64_t count = rounds * kLines;
    Lookahead::Cursor& cursor = lookahead.take(count * step);
    next_ = cursor.stream[0].start + cursor.offset;
    other_ = cursor.stream[1].start + cursor.offset + step;
    stride_ = 2 * step;
    cursor = {count % 2 == 0 ? cursor.stream : cursor.stream->next, cursor.offset + count * step};
  }

  [[gnu::always_inline]] void end_round() {
    asm volatile("");
    for (int i = 0; i < kLines; ++i) {
      __builtin_prefetch(next_, 0, 2);
      next_ = std::exchange(other_, next_ + stride_);
    }
  }

 private:
  static constexpr int kLines = (kBytes + kCacheLine - 1) / kCacheLine;

  const std::byte* next_;
  const std::byte* other_;
  int64_t stride_;
};

/// For a loop that does not prefetch.
template <>
class Prefetcher<0> {
 public:
  Prefetcher(Lookahead& /*lookahead*/, int64_t /*rounds*/) {}
  void end_round() {}
};

}  // namespace pagedkv::cpu
