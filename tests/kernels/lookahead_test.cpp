// A prefetch leaves no trace in any result, so these tests follow the cursors themselves.
#include "backend/cpu/attention/lookahead.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <set>
#include <utility>
#include <vector>

namespace pagedkv::cpu {
namespace {

constexpr int64_t kPage = 16384;
constexpr int64_t kLoop = 16;  // Prefetches in one loop.

/// The lines that `loops` loops at full pace ask for, in their order.
std::vector<uintptr_t> follow(Lookahead& lookahead, int64_t loops) {
  std::vector<uintptr_t> lines;
  const int64_t step = lookahead.step(kCacheLine);
  for (int64_t loop = 0; loop < loops; ++loop) {
    Lookahead::Cursor& cursor = lookahead.take(kLoop * step);
    for (int64_t i = 0; i < kLoop; ++i) {
      const auto start = reinterpret_cast<uintptr_t>(cursor.stream->start);
      lines.push_back((start + cursor.offset) / kCacheLine);
      cursor.prefetch(step);
    }
  }
  return lines;
}

TEST(Lookahead, AsksForEachLineOnceAndForAPageOfEachStreamInTurn) {
  for (const auto& [streams, pages] :
       {std::pair(4, 1), {4, 2}, {4, 4}, {4, 8}, {2, 1}, {2, 2}, {2, 4}}) {
    SCOPED_TRACE(testing::Message() << pages << " pages in " << streams << " streams");
    const auto start_of = [](int64_t page) { return (100 - 7 * page) * kPage; };
    Runs runs;
    for (int64_t page = 0; page < pages; ++page) runs.add(start_of(page), kPage);
    Lookahead lookahead;
    lookahead.reset(Lookahead::kFullPace, streams);
    lookahead.add(runs);
    for (const int64_t shift : {int64_t{0}, kPage}) {
      lookahead.repeat(shift);
      std::multiset<uintptr_t> expected;
      for (int64_t page = 0; page < pages; ++page) {
        for (int64_t i = 0; i < kPage; i += kCacheLine) {
          expected.insert((start_of(page) + shift + i) / kCacheLine);
        }
      }
      const std::vector<uintptr_t> lines = follow(lookahead, std::ssize(expected) / kLoop);
      EXPECT_EQ(std::multiset(lines.begin(), lines.end()), expected);
      for (int64_t page = 0; pages == streams && page < pages; ++page) {
        EXPECT_EQ(lines[page], (start_of(page) + shift) / kCacheLine);
      }
    }
  }
}

}  // namespace
}  // namespace pagedkv::cpu
