// Layers whose queries see only their own chunk.
#include <array>

#include "cache/setups.h"

namespace pagedkv::test {
namespace {

CacheOptions chunked(int64_t chunk, int64_t rewind = 0) {
  CacheOptions options = plain();
  options.layers = {chunked_layer(chunk), chunked_layer(chunk)};
  options.rewind = rewind;
  return options;
}

TEST(Chunks, ReleaseThePagesOfEarlierOnes) {
  Harness harness(chunked(8));
  Twin twin = harness.filled(24);
  EXPECT_EQ(readable(harness, twin), (std::vector<Range>{{16, 24}}));
  EXPECT_EQ(used_pages(harness), 2);
  harness.run({{&twin, 1}});
  EXPECT_EQ(readable(harness, twin), (std::vector<Range>{{24, 25}}));
  EXPECT_EQ(used_pages(harness), 1);
}

TEST(Chunks, RewindWithinTheMarginAndToTheStartOfAny) {
  Harness harness(chunked(10, 3));
  Twin twin = harness.filled(32);
  for (const auto& [at, point] : {std::pair{29, 29}, {21, 21}, {19, 10}, {10, 10}, {9, 0}}) {
    EXPECT_EQ(twin.real.rewind_point(at), point) << at;
  }
  EXPECT_THROW(twin.truncate(19), CannotRewind);
  twin.truncate(10);
  expect_intact(harness, twin);
}

TEST(Chunks, NeedOnlyTheLastOneForAHit) {
  Harness harness(chunked(8));
  const Twin first = harness.prefill(iota(21));
  harness.cache().drop_cached();
  EXPECT_EQ(used_pages(harness), 2);
  const Twin hit = harness.sequence(join(iota(19), {-1, -2}));
  EXPECT_EQ(hit.length(), 19);
  expect_intact(harness, hit);
  EXPECT_EQ(harness.sequence(iota(15)).length(), 0);
}

TEST(Chunks, LeaveEarlierPagesOutOfAPageTable) {
  CacheOptions options = chunked(8);
  options.device = "external";
  Cache cache(options);
  Sequence sequence = cache.sequence();
  const auto pages_seen = [&](int64_t count) {
    Step step = cache.step(std::array{Append{&sequence, count}});
    const size_t pages = step.page_table().indices.size();
    step.commit();
    return pages;
  };
  EXPECT_EQ(pages_seen(15), 4);
  EXPECT_EQ(pages_seen(1), 2);
  EXPECT_EQ(pages_seen(1), 1);
}

}  // namespace
}  // namespace pagedkv::test
