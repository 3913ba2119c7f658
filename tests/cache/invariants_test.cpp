// The invariant checker notices bookkeeping that was corrupted on purpose. Each test undoes its
// damage, so that the cache can be destroyed.
#include "pages/invariants.h"

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "cache/impl.h"
#include "cache/setups.h"

namespace pagedkv::test {
namespace {

/// A sequence of six tokens in two pages of four, and a fork that shares both.
class TheChecker : public testing::Test {
 protected:
  void TearDown() override { EXPECT_EQ(invariants.broken(), ""); }

  static PageRef& last_page(const Twin& of) {
    return detail::Access::impl(of.real)->pages->tables[0].entries.back().page;
  }

  Harness harness{plain()};
  Twin twin = harness.prefill(iota(6));
  Twin fork = twin.fork();
  Invariants invariants{twin.real};
};

TEST_F(TheChecker, NoticesAReferenceThatWasNeverReleased) {
  const PageRef lost = last_page(twin).share();
  EXPECT_EQ(invariants.broken(), "References: the page at 256 counts 3, but its holders have 2");
}

TEST_F(TheChecker, NoticesAReferenceThatWasNeverCounted) {
  PageRef& held = last_page(fork);
  Page* page = held.get();
  // The reference is released, but its bytes are put back, so the fork still points to the page.
  const auto bytes = std::as_writable_bytes(std::span(&held, 1));
  const std::vector<std::byte> before(bytes.begin(), bytes.end());
  held.reset();
  std::ranges::copy(before, bytes.begin());
  EXPECT_EQ(invariants.broken(), "References: the page at 256 counts 1, but its holders have 2");
  std::construct_at(&held, page);
}

TEST_F(TheChecker, NoticesAWrongFillCount) {
  int32_t& filled = last_page(twin)->slots.filled;
  --filled;
  EXPECT_EQ(invariants.broken(),
            "Slots: the page at 256 is filled to 1 of 4, but 2 slots are seen");
  ++filled;
}

TEST_F(TheChecker, NoticesAPageThatAnOpenStepHasNotClaimed) {
  const Forward open = harness.begin({{&twin, 1}});
  last_page(twin)->slots.filled = 2;  // The fork could now append to the same slots.
  EXPECT_EQ(invariants.broken(),
            "Slots: the page at 256 is written by 1 appends, and claimed to slot 2");
}

TEST_F(TheChecker, NoticesARangeThatTheIndexDoesNotHave) {
  BidirectionalRanges& ranges = detail::Access::impl(twin.real)->pages->bidirectional;
  ranges = {{1, 4}};
  EXPECT_EQ(invariants.broken(),
            "Ranges: those of a sequence differ from those on its cursor's path");
  ranges.clear();
}

TEST_F(TheChecker, NoticesALivePageOnAnEvictionQueue) {
  PageManager& manager = detail::Access::impl(twin.real)->cache->manager;
  EvictionPolicy& eviction = InvariantChecker::eviction_of(manager);
  eviction.add(last_page(twin).get());
  EXPECT_EQ(invariants.broken(),
            "States: the page at 256 is live, and is on 1 of the eviction queues");
  eviction.remove(last_page(twin).get());
}

}  // namespace
}  // namespace pagedkv::test
