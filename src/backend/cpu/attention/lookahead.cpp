#include "backend/cpu/attention/lookahead.h"

#include <algorithm>

#include "base/check.h"

namespace pagedkv::cpu {

void Runs::add(uintptr_t start, int64_t bytes) {
  constexpr uintptr_t kWithinLine = kCacheLine - 1;
  const Run run{start & ~kWithinLine, (start + bytes + kWithinLine) & ~kWithinLine};
  Run* last = count_ > 0 ? &runs_[count_ - 1] : nullptr;
  if (last != nullptr && last->start <= run.start && run.start <= last->stop) {
    last->stop = std::max(last->stop, run.stop);
  } else if (bytes > 0 && count_ < runs_.size()) {
    runs_[count_++] = run;
  }
}

Lookahead::Lookahead() {
  for (size_t i = 0; i < streams_.size(); ++i) streams_[i].next = &streams_[(i + 1) % kStreams];
  idle_streams_.fill({reinterpret_cast<const std::byte*>(this), idle_streams_.data()});
}

void Lookahead::reset(int64_t pace, int streams) {
  pace_ = pace;
  stream_count_ = streams;
  ring_pace_ = pace * (kStreams / streams);
  band_count_ = 0;
  repeat(0);
}

void Lookahead::add(const Runs& runs) {
  const std::span<const Runs::Run> all = runs.all();
  if (all.empty()) return;
  int64_t total = 0;
  for (const Runs::Run& run : all) total += static_cast<int64_t>(run.stop - run.start);
  const int64_t length = round_up(total / stream_count_, kCacheLine);

  // The last run has no end, since the lines need not divide evenly among the streams.
  struct Place {
    const Runs::Run* run;
    uintptr_t address;
  };
  const auto room = [&](const Place& place) {
    return place.run == &all.back() ? INT64_MAX
                                    : static_cast<int64_t>(place.run->stop - place.address);
  };
  const auto after = [&](Place place, int64_t bytes) {
    for (; bytes >= room(place); place = {place.run + 1, place.run[1].start}) bytes -= room(place);
    return Place{place.run, place.address + bytes};
  };
  std::array<Place, kStreams> places{{{all.data(), all[0].start}}};
  for (int i = 1; i < kStreams; ++i) {
    places[i] = i < stream_count_ ? after(places[i - 1], length) : places[i - stream_count_];
  }

  // Translating the addresses, and starting the hardware's own prefetcher, then overlap with work.
  for (int i = 0; stream_count_ < kStreams && i < stream_count_; ++i) {
    for (int64_t offset = 0; offset < 4 * kCacheLine; offset += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const std::byte*>(places[i].address) + offset, 0, 2);
    }
  }

  for (int64_t left = length; left > 0 && band_count_ < bands_.size();) {
    Band& band = bands_[band_count_++];
    band.bytes = left;
    for (const Place& place : places) band.bytes = std::min(band.bytes, room(place));
    for (int i = 0; i < kStreams; ++i) {
      band.starts[i] = places[i].address;
      places[i] = after(places[i], band.bytes);
    }
    left -= band.bytes;
  }
}

void Lookahead::repeat(int64_t shift) {
  shift_ = shift;
  next_band_ = 0;
  left_ = 0;
}

void Lookahead::fetch(int64_t bytes) {
  constexpr int64_t kRoundBytes = kStreams * kCacheLine;
  const int64_t step = kCacheLine / stream_count_;
  while (bytes > 0 && (left_ > 0 || enter_next_band())) {
    const int64_t rounds = ceil_div(std::min(bytes, left_ * stream_count_), kRoundBytes);
    Cursor cursor = cursor_;
    for (int64_t i = 0; i < rounds; ++i) cursor.prefetch<kStreams>(step);
    cursor_ = cursor;
    left_ -= rounds * kStreams * step;
    bytes -= rounds * kRoundBytes;
  }
}

bool Lookahead::enter_next_band() {
  if (next_band_ == band_count_) return false;
  const Band& band = bands_[next_band_++];
  for (size_t i = 0; i < streams_.size(); ++i) {
    streams_[i].start = reinterpret_cast<const std::byte*>(band.starts[i % kStreams]);
  }
  cursor_ = {streams_.data(), shift_};
  left_ = band.bytes;
  return true;
}

/// Finds a band with `bytes` left in each stream, and fetches the shorter ones on the way. It gives
/// up once those amount to as much. A loop may run past the end of the last band.
bool Lookahead::reach_room(int64_t bytes) {
  for (int64_t fetched = 0; left_ < bytes && next_band_ < band_count_; enter_next_band()) {
    if (left_ <= 0) continue;
    fetched += left_;
    fetch(left_ * stream_count_);
    if (fetched >= bytes) return false;
  }
  return left_ > 0;
}

}  // namespace pagedkv::cpu
