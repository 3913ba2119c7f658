// Eight threads on one small cache with a store and a thread pool. It is a program of its own, to
// run under ThreadSanitizer.
#include <gtest/gtest.h>
#include <pagedkv/pagedkv.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <numeric>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "cache/shutdown.h"
#include "platform/thread_pool.h"
#include "support/invariants.h"

namespace pagedkv {
namespace {

constexpr int kThreads = 8;
constexpr int kOperations = 400;
constexpr int64_t kDim = 8;
constexpr int64_t kWindow = 12;
// A third layer reads the first one's pages with this many query heads, which makes a long step
// worth sharing between threads. Short steps skip it, since it is slow under ThreadSanitizer.
constexpr int64_t kWideHeads = 48;

/// The library's thread pool, with counts of its use. They are relaxed atomics, so that they hide
/// no race from ThreadSanitizer.
class CountedPool final : public Executor {
 public:
  void parallel_for(size_t count, const std::function<void(size_t)>& task) override {
    calls.fetch_add(1, std::memory_order_relaxed);
    const std::thread::id caller = std::this_thread::get_id();
    pool_->parallel_for(count, [&](size_t i) {
      if (std::this_thread::get_id() != caller) {
        worker_tasks.fetch_add(1, std::memory_order_relaxed);
      }
      // On a busy machine, callers might otherwise finish every task before the worker wakes.
      while (worker_tasks.load(std::memory_order_relaxed) == 0 &&
             std::chrono::steady_clock::now() < deadline_) {
        std::this_thread::yield();
      }
      task(i);
    });
  }

  std::atomic<int> calls = 0;
  std::atomic<int> worker_tasks = 0;

 private:
  const std::shared_ptr<Executor> pool_ = make_thread_pool(2);
  const std::chrono::steady_clock::time_point deadline_ =
      std::chrono::steady_clock::now() + std::chrono::seconds(60);
};

/// A sequence, and the tokens that it should hold.
struct Text {
  Sequence sequence;
  std::vector<Token> tokens;
};

/// The value of each token depends on all before it, so a page from another prefix shows.
std::vector<float> values_of(const std::vector<Token>& tokens) {
  std::vector<float> values;
  Token digest = 0;
  for (const Token token : tokens) {
    digest = (digest * 31 + token + 1) % 1009;
    values.insert(values.end(), kDim, static_cast<float>(digest));
  }
  return values;
}

MutableTensorView rows(std::span<float> data, int64_t heads = 1) {
  return {data.data(), DType::kFloat32, {std::ssize(data) / kDim / heads, heads, kDim}};
}

void grow(Cache& cache, Text& text, const std::vector<Token>& more, bool commit = true) {
  std::vector<Token> all = text.tokens;
  all.insert(all.end(), more.begin(), more.end());
  std::vector<float> values = values_of(all);
  const auto fresh = rows(std::span(values).last(more.size() * kDim));
  const Append append{.sequence = &text.sequence, .tokens = more};
  Step step = cache.step({&append, 1});
  const bool is_long = more.size() >= 9 && all.size() >= 32;
  for (int64_t layer = 0; layer < (is_long ? 3 : 2); ++layer) {
    const int64_t heads = layer == 2 ? kWideHeads : 1;
    std::vector<float> zeros(more.size() * heads * kDim);
    std::vector<float> out(zeros.size());
    std::optional<TensorView> written;
    if (layer < 2) written = fresh;
    // A query of zeros gives the mean of the values that it sees.
    step.attend(layer, rows(zeros, heads), written, written, rows(out, heads));
    const int64_t seen = layer != 1 ? std::ssize(all) : std::min(kWindow, std::ssize(all));
    const double sum = std::accumulate(values.end() - seen * kDim, values.end(), 0.0);
    EXPECT_NEAR(out.back(), sum / static_cast<double>(seen * kDim), 1e-2);
  }
  if (!commit) return;
  step.commit();
  text.tokens = all;
}

void expect_intact(const Text& text) {
  std::vector<float> keys(text.tokens.size() * kDim);
  std::vector<float> values(keys.size());
  ASSERT_EQ(text.sequence.length(), std::ssize(text.tokens));
  if (text.tokens.empty()) return;
  text.sequence.read(0, {0, std::ssize(text.tokens)}, rows(keys), rows(values));
  EXPECT_EQ(values, values_of(text.tokens));
}

int64_t longest_step(Cache& cache) {
  Sequence sequence = cache.sequence();
  Append append{.sequence = &sequence, .count = 1};
  while (cache.fits({&append, 1})) ++append.count;
  return append.count - 1;
}

class Client {
 public:
  Client(Cache& cache, const Text& common, std::filesystem::path record, uint32_t seed)
      : cache_(cache), common_(common), record_(std::move(record)), random_(seed) {}

  /// Errors: OutOfPages.
  void act() {
    if (texts_.empty()) return open();
    std::swap(texts_[below(std::ssize(texts_))], texts_.back());
    Text& text = texts_.back();
    expect_intact(text);
    const int64_t choice = texts_.size() > 2 ? 0 : below(40);
    if (choice < 6) {
      texts_.pop_back();
    } else if (choice < 12) {
      open();
    } else if (choice < 18) {
      fork(choice < 16 ? text : common_);
    } else if (choice < 20) {
      text.tokens.resize(rewind_point(text));
      text.sequence.truncate(std::ssize(text.tokens));
    } else if (choice < 22) {
      text.sequence.save(record_);
      texts_.push_back({cache_.load(record_), text.tokens});
    } else if (choice == 22) {
      below(2) == 0 ? cache_.drop_cached() : cache_.flush();
    } else {
      grow(cache_, text, std::vector<Token>(1 + below(9), below(2)), choice != 23);
    }
  }

 private:
  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  int64_t rewind_point(const Text& text) {
    return text.sequence.rewind_point(std::max<int64_t>(0, std::ssize(text.tokens) - below(8)));
  }

  void fork(const Text& parent) {
    const int64_t at = rewind_point(parent);
    texts_.push_back(
        {parent.sequence.fork(at), {parent.tokens.begin(), parent.tokens.begin() + at}});
  }

  /// All threads draw on the same few prompts.
  void open() {
    std::vector<Token> prompt(1 + below(70));
    std::iota(prompt.begin(), prompt.end(), 100 * below(5));
    const bool prefetches = below(2) == 0;
    if (prefetches) {
      const Prefetch prefetch = cache_.prefetch(prompt);
      if (below(2) == 0) prefetch.wait();
    }
    Sequence sequence = cache_.sequence(prompt, {.stores = !prefetches});
    const auto hit = prompt.begin() + sequence.length();
    texts_.push_back({std::move(sequence), {prompt.begin(), hit}});
    grow(cache_, texts_.back(), {hit, prompt.end()});
  }

  Cache& cache_;
  const Text& common_;
  std::filesystem::path record_;
  std::mt19937 random_;
  std::vector<Text> texts_;
};

class Stress : public testing::TestWithParam<uint32_t> {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(folder_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::string folder_ = std::filesystem::temp_directory_path() / "pagedkv-XXXXXX";
};

TEST_P(Stress, EveryByteIsAccountedFor) {
  const Layer full{.query_heads = 1, .kv_heads = 1, .head_dim = kDim, .format = Format::kFloat32};
  Layer windowed = full;
  windowed.window = kWindow;
  windowed.format = Format::kFloat16;  // Pages of two sizes, so that the pool has to compact.
  Layer wide = full;
  wide.query_heads = kWideHeads;
  wide.shares = 0;
  const auto pool = std::make_shared<CountedPool>();
  Cache cache({.layers = {full, windowed, wide},
               .memory = 40 << 10,
               .page_size = 8,
               .rewind = 4,
               .executor = pool,
               .model_id = "stress",
               .stores = {std::make_shared<DirectoryStore>(folder_ + "/store")}});
  const test::Invariants invariants(cache);
  const int64_t capacity = cache.stats().free_bytes;
  const int64_t longest = longest_step(cache);
  std::atomic<int> refused = 0;
  {
    Text common{cache.sequence(), {}};
    grow(cache, common, std::vector<Token>(21, 7));
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (uint32_t id = 0; id < kThreads; ++id) {
      threads.emplace_back([&, id] {
        Client client(cache, common, folder_ + "/" + std::to_string(id),
                      GetParam() * kThreads + id);
        for (int i = 0; i < kOperations; ++i) {
          try {
            client.act();
          } catch (const OutOfPages&) {
            refused.fetch_add(1, std::memory_order_relaxed);
          }
          // This sees the other threads in the middle of their steps, reads, saves and loads.
          if (i % 16 == 0) invariants.expect_after("an operation");
          std::this_thread::yield();
        }
      });
    }
  }
  drain(cache);
  invariants.expect_after("drain");
  EXPECT_GE(pool->calls, 20);
  EXPECT_GT(pool->worker_tasks, 0);
  EXPECT_LT(refused, kThreads * kOperations / 2);
  EXPECT_GT(cache.stats().hit_tokens, 0);
  EXPECT_GT(cache.stats().evicted_pages, 0);
  EXPECT_EQ(cache.stats().used_bytes, 0);
  EXPECT_EQ(longest_step(cache), longest);
  cache.drop_cached();
  EXPECT_EQ(cache.stats().cached_bytes, 0);
  EXPECT_EQ(cache.stats().free_bytes, capacity);
}

INSTANTIATE_TEST_SUITE_P(Seeds, Stress, testing::Values(1, 2, 3));

}  // namespace
}  // namespace pagedkv
