// The eviction policy on generated traffic, and the bookkeeping at sizes that need no tensors.
#include <algorithm>
#include <cmath>
#include <list>
#include <random>
#include <unordered_map>

#include "cache/setups.h"

namespace pagedkv::test {
namespace {

using Tokens = std::vector<Token>;
using Trace = std::vector<Tokens>;

Cache external_cache(int64_t pages, int64_t page_size = 1) {
  CacheOptions options = plain(pages * page_size);
  options.memory /= kPageSize;
  options.page_size = page_size;
  options.device = "external";
  return Cache(options);
}

void append(Cache& cache, Sequence& sequence, std::span<const Token> tokens) {
  const Append append{.sequence = &sequence, .tokens = tokens};
  cache.step({&append, 1}).commit();
}

/// Returns the hit.
int64_t serve(Cache& cache, const Tokens& prompt, int64_t chunk = 1000) {
  Sequence sequence = cache.sequence(join(prompt, {-1}));
  const int64_t hit = sequence.length();
  for (int64_t at = hit; at < std::ssize(prompt); at += chunk) {
    append(cache, sequence,
           std::span(prompt).subspan(at, std::min(chunk, std::ssize(prompt) - at)));
  }
  return hit;
}

int64_t hits(const Trace& trace, int64_t pages) {
  Cache cache = external_cache(pages);
  int64_t total = 0;
  for (const Tokens& prompt : trace) total += serve(cache, prompt);
  return total;
}

/// Each id of the trace stands for its whole prefix.
int64_t lru_hits(const Trace& trace, int64_t pages) {
  std::list<Token> order;
  std::unordered_map<Token, std::list<Token>::iterator> places;
  int64_t total = 0;
  for (const Tokens& prompt : trace) {
    for (size_t i = 0; i < prompt.size() && places.contains(prompt[i]); ++i) ++total;
    for (size_t i = prompt.size(); i-- > 0;) {
      if (places.contains(prompt[i])) order.erase(places[prompt[i]]);
      places[prompt[i]] = order.insert(order.begin(), prompt[i]);
    }
    for (; std::ssize(order) > pages; order.pop_back()) places.erase(order.back());
  }
  return total;
}

Tokens document(int64_t number) { return iota(10, number * 100); }

/// `pick` names the document of each request, from its number and a random one in [0, 1).
template <class Pick>
Trace documents(Pick pick) {
  std::mt19937 random(1);
  Trace trace(3000);
  for (int64_t i = 0; i < std::ssize(trace); ++i) {
    trace[i] = document(static_cast<int64_t>(pick(i, static_cast<double>(random()) / 0x1p32)));
  }
  return trace;
}

TEST(Policy, BeatsLruWhenSomeDocumentsArePopular) {
  const Trace trace = documents([](int64_t, double x) { return std::pow(1000, x); });
  for (const int64_t pages : {100, 400, 1600})
    EXPECT_GT(hits(trace, pages), lru_hits(trace, pages));
}

TEST(Policy, KeepsAWorkingSetThroughAScan) {
  const Trace trace = documents([](int64_t i, double) { return i % 3 == 0 ? i / 3 % 10 : 10 + i; });
  EXPECT_EQ(lru_hits(trace, 200), 0);
  EXPECT_GE(hits(trace, 200), 9500);  // Of 9,900.
}

TEST(Policy, GivesUpAWorkingSetThatHasMovedOn) {
  Cache cache = external_cache(200);  // Just enough for one set.
  for (int64_t first = 0; first < 200; first += 20) {
    for (int round = 0; round < 12; ++round) {
      int64_t hit = 0;
      for (int64_t i = 0; i < 20; ++i) hit += serve(cache, document(first + i));
      if (round < 4) continue;
      ASSERT_EQ(hit, 200) << "round " << round << " of set " << first;
    }
  }
}

TEST(Policy, CountsAPromptThatReturnsAfterEvictionAsReused) {
  for (const int64_t chunk : {1, 3, 8}) {
    Cache cache = external_cache(8, 4);
    const auto others = [&](Token first, int64_t count) {
      for (int64_t i = 0; i < count; ++i) serve(cache, iota(8, first + 10 * i));
    };
    serve(cache, iota(8));
    others(100, 4);
    ASSERT_EQ(serve(cache, iota(8), chunk), 0);
    others(200, 5);
    EXPECT_EQ(serve(cache, iota(8)), 8);
    others(300, 40);
    EXPECT_EQ(serve(cache, iota(8)), 0);
  }
}

TEST(Policy, NeverEvictsAPrefixBeforeItsExtensions) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    Cache cache = external_cache(40);
    Trace served = {{}};
    for (int i = 0; i < 150 + static_cast<int>(seed); ++i) {
      Tokens prompt = served[random() % served.size()];
      prompt.resize(std::min<size_t>(prompt.size(), random() % 12));
      Sequence sequence = cache.sequence(prompt, {.limit = random() % 12});
      const int64_t hit = sequence.length();
      prompt.push_back(static_cast<Token>(random() % 4));
      append(cache, sequence, std::span(prompt).subspan(hit));
      for (auto forks = random() % 5; forks > 0; --forks) {
        Sequence fork = sequence.fork(sequence.length() - 1);
        append(cache, fork, std::span(prompt).last(1));
      }
      served.push_back(prompt);
    }
    // A page whose prefix had gone would stay cached, out of any prompt's reach.
    std::vector<Sequence> reached;
    for (const Tokens& prompt : served) reached.push_back(cache.sequence(join(prompt, {-1})));
    EXPECT_GT(cache.stats().evicted_pages, 0);
    EXPECT_EQ(cache.stats().cached_bytes, 0) << "seed " << seed;
  }
}

TEST(Scale, AChainOfForksClosesInAnyOrder) {
  Cache cache = external_cache(6000, 32);
  std::vector<Sequence> chain;
  chain.push_back(cache.sequence());
  for (Token id = 0; id < 5000; ++id) {
    chain.push_back(chain.back().fork());
    append(cache, chain.back(), {&id, 1});
  }
  const Sequence last = chain.back().fork();
  std::ranges::shuffle(chain, std::mt19937(1));
  chain.clear();
  EXPECT_EQ(last.tokens(), iota(5000));
  EXPECT_EQ(cache.stats().used_bytes, 157 * 32 * kPageBytes / kPageSize);
}

TEST(Scale, AMillionStepsMakeAPathThatIsFoundAndFreed) {
  constexpr int64_t kSteps = 1'000'000;
  Cache cache = external_cache(kSteps / 8, 8);
  Sequence sequence = cache.sequence();
  for (Token id = 0; id < kSteps; ++id) append(cache, sequence, {&id, 1});
  sequence.close();
  EXPECT_EQ(cache.stats().evicted_pages, 0);
  EXPECT_EQ(cache.sequence(iota(kSteps + 1)).length(), kSteps);
}

}  // namespace
}  // namespace pagedkv::test
