// Memory that one kind of page has left unused serves the others.
#include <list>
#include <string>

#include "cache/setups.h"

namespace pagedkv::test {
namespace {

constexpr int64_t kSmallPage = 128;  // Of one `small_layer`.
constexpr int64_t kLargeBytes = 8 * kSmallPage;
constexpr int64_t kSlabs = 48;

/// A page of one layer, and a state of eight times its size.
CacheOptions large_state() {
  return {.layers = {small_layer()},
          .memory = kSlabs * kLargeBytes,
          .states = {{.shape = {kLargeBytes / 4}}},
          .page_size = kPageSize};
}

/// A page of one full layer, and one of eight windowed layers.
CacheOptions large_window() {
  CacheOptions options{.memory = kSlabs * kLargeBytes, .page_size = kPageSize};
  options.layers.assign(8, small_layer(2));
  options.layers.push_back(small_layer());
  return options;
}

Batch each_adds(std::list<Twin>& twins, int64_t count = kPageSize) {
  Batch batch;
  for (Twin& twin : twins) batch.push_back({&twin, count});
  return batch;
}

/// Eight sequences grow together until the pool is full, so each slab of small pages has one of
/// each. Returns the first two.
std::list<Twin> survivors(Harness& harness, int64_t count = kPageSize) {
  std::list<Twin> twins;
  for (int i = 0; i < 8; ++i) twins.push_back(harness.sequence());
  while (harness.fits(each_adds(twins, count))) harness.fill(each_adds(twins, count));
  while (twins.size() > 2) twins.pop_back();
  return twins;
}

/// Opens sequences of one token until no more fit. Each takes a small and a large page.
std::list<Twin> admit(Harness& harness) {
  std::list<Twin> twins;
  while (harness.fits({{&twins.emplace_back(harness.sequence()), 1}})) {
    harness.fill({{&twins.back(), 1}});
  }
  twins.pop_back();
  return twins;
}

int64_t admissible(Harness& harness) {
  return harness.cache().stats().free_bytes / (kSmallPage + kLargeBytes);
}

TEST(Compaction, LetsLargePagesUseWhatSmallOnesLeft) {
  for (const CacheOptions& options : {large_state(), large_window()}) {
    Harness harness(options);
    std::list<Twin> old = survivors(harness);
    const int64_t allowed = admissible(harness);
    std::list<Twin> admitted = admit(harness);
    EXPECT_GE(std::ssize(admitted), allowed - 1);
    for (const Twin& twin : admitted) harness.check(twin);
    admitted.clear();
    for (const Twin& twin : old) expect_intact(harness, twin);
  }
}

TEST(Compaction, LetsPagesUseWhatSmallStatesLeft) {
  Harness harness({.layers = std::vector(8, small_layer()),
                   .memory = kSlabs * kLargeBytes,
                   .states = {{.shape = {kSmallPage / 4}}},
                   .page_size = kPageSize,
                   .rewind = 1000});  // So each step leaves a snapshot.
  std::list<Twin> old = survivors(harness, 1);
  const int64_t allowed = admissible(harness);
  EXPECT_GE(std::ssize(admit(harness)), allowed - 1);
  for (const Twin& twin : old) {
    for (int64_t at = 1; at <= twin.length(); ++at) expect_intact(harness, twin.fork(at));
  }
}

TEST(Compaction, KeepsPagesThatAreSharedOrIndexedFindable) {
  Harness harness(large_state());
  std::list<Twin> twins;
  for (int i = 0; i < 8; ++i) twins.push_back(harness.sequence());
  for (Token id = 0; harness.fits(each_adds(twins)); id += kPageSize) {
    Batch batch;
    for (Twin& twin : twins) {
      batch.push_back({&twin, 0, iota(kPageSize, id + 1000 * std::ssize(batch))});
    }
    harness.fill(batch);
  }
  while (twins.size() > 1) twins.pop_back();
  const Twin fork = twins.front().fork();
  EXPECT_GT(std::ssize(admit(harness)), kSlabs * 3 / 4);
  const Twin hit = harness.sequence(iota(fork.length() + 1));
  EXPECT_EQ(hit.length(), fork.length());
  expect_intact(harness, hit);
  expect_intact(harness, fork);
}

TEST(Compaction, LeavesThePagesOfAnOpenStepAndSaysSo) {
  Harness harness(large_state());
  std::list<Twin> old = survivors(harness);
  Forward open = harness.begin(each_adds(old));
  open.attend(0);  // Its plan now has the pages' addresses.
  const std::list<Twin> first = admit(harness);
  ASSERT_GT(admissible(harness), 10);
  Twin refused = harness.sequence();
  try {
    harness.fill({{&refused, 1}});
    ADD_FAILURE() << "the step was not refused";
  } catch (const OutOfPages& error) {
    const std::string message = error.what();
    EXPECT_NE(message.find("tied up in partly used slabs"), std::string::npos) << message;
    EXPECT_NE(message.find("an open step"), std::string::npos) << message;
  }
  open.compute();
  open.commit();
  const int64_t allowed = admissible(harness);
  EXPECT_GE(std::ssize(admit(harness)), allowed - 1);
  for (const Twin& twin : old) expect_intact(harness, twin);
}

TEST(Compaction, MovesThePagesOfTheStepThatNeedsIt) {
  Harness harness(large_state());
  std::list<Twin> old = survivors(harness);
  Twin fork = old.front().fork();
  // A snapshot for each token, in more slabs than are idle.
  harness.run({{&old.front(), 9}, {&old.back(), 9}, {&fork, 9}}, {.per_token = true});
  expect_intact(harness, fork);
  for (const Twin& twin : old) expect_intact(harness, twin);
}

}  // namespace
}  // namespace pagedkv::test
