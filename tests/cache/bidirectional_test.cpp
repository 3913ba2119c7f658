// Nothing ends inside a bidirectional range, and nothing of one range serves another.
#include <array>

#include "cache/setups.h"
#include "records/fixtures.h"

namespace pagedkv::test {
namespace {

using Tokens = std::vector<Token>;

/// Five tokens, an image, and three more.
Tokens around(const Tokens& contents) { return join(join(iota(5), image(contents)), iota(3)); }

void expect_no_point_inside(const Twin& twin, Range range) {
  for (int64_t at = range.start; at <= range.stop; ++at) {
    EXPECT_EQ(twin.real.rewind_point(at), at < range.stop ? range.start : at);
  }
  EXPECT_THROW((void)twin.fork(range.stop - 1), CannotRewind);
}

TEST(Bidirectional, RangesHoldNoRewindPointInForksHitsOrRecords) {
  Harness harness(plain());
  const Twin twin = harness.prefill(around(iota(8)));
  expect_no_point_inside(twin, {5, 15});
  expect_no_point_inside(twin.fork(16), {5, 15});
  expect_no_point_inside(harness.sequence(around(iota(8))), {5, 15});
  const Scratch scratch;
  twin.real.save(scratch / "record");
  Harness other(plain());
  expect_no_point_inside({other.cache().load(scratch / "record"), twin.model}, {5, 15});
  EXPECT_EQ(other.sequence(around(iota(8)), {.limit = 14}).length(), 5);
}

TEST(Bidirectional, RangesThatTouchCanBePartedAndGoWithTheirTokens) {
  Harness harness(plain());
  Twin twin = harness.prefill(join(image({1}), image({2, 3})));
  expect_no_point_inside(twin, {0, 3});
  expect_no_point_inside(twin, {3, 7});
  twin.truncate(3);
  harness.run({{&twin, 4}});
  EXPECT_EQ(twin.real.rewind_point(5), 5);
}

TEST(Bidirectional, AHitTakesAWholeRangeOrNoneOfIt) {
  Harness harness(plain());
  const Tokens prompt = around(iota(8));
  (void)harness.prefill(prompt);
  EXPECT_EQ(harness.sequence(prompt).length(), 17);
  EXPECT_EQ(harness.sequence(prompt, {.limit = 15}).length(), 15);
  EXPECT_EQ(harness.sequence(prompt, {.limit = 14}).length(), 5);
  EXPECT_EQ(harness.sequence({prompt.begin(), prompt.begin() + 15}).length(), 5);
}

TEST(Bidirectional, RangesThatBeginAlikeKeepTheirOwnPages) {
  Harness harness(plain());
  const std::vector<Tokens> prompts = {around(iota(12)), around(join(iota(11), {-1})),
                                       around(iota(9)), around(iota(14))};
  int64_t hit = 0;
  for (const Tokens& prompt : prompts) {
    (void)harness.prefill(prompt, &hit);
    EXPECT_EQ(hit, &prompt == prompts.data() ? 0 : 5);
  }
  for (const Tokens& prompt : prompts) {
    harness.check(harness.prefill(prompt, &hit));
    EXPECT_EQ(hit, std::ssize(prompt) - 1);
  }
}

TEST(Bidirectional, ARangeIsNotReusableIfASlideHidKeysFromItsEnd) {
  Harness harness(plain());
  Twin twin = harness.sequence();
  twin.slide(9);
  harness.run({with_images(twin, around(iota(8)))});
  EXPECT_EQ(twin.real.tokens(), iota(5));
}

TEST(Bidirectional, AnAcceptedPathEndsOutsideTheRanges) {
  Harness harness(recurrent(8));
  Twin twin = harness.filled(2);
  Forward forward = harness.begin(
      {{.twin = &twin, .count = 8, .accept = iota(4), .bidirectional = {{1, 4}, {5, 8}}}},
      {.per_token = true});
  forward.compute();
  const Indexes inside = iota(6);
  EXPECT_THROW(forward.real().commit(std::array{Accept{&twin.real, inside}}), CannotRewind);
  forward.commit();
  expect_no_point_inside(twin, {3, 6});
  harness.run({{&twin, 4}}, {.per_token = true});
  EXPECT_EQ(twin.real.rewind_point(8), 8);
}

}  // namespace
}  // namespace pagedkv::test
