// The heap runs out at each allocation of a short history in turn. The call then fails and changes
// nothing, or does its work without what is optional. It is a program of its own, since it replaces
// operator new.
#include <gtest/gtest.h>
#include <pagedkv/pagedkv.h>

#include <array>
#include <cstdlib>
#include <new>
#include <numeric>
#include <optional>
#include <vector>

#include "records/fixtures.h"
#include "support/invariants.h"

namespace {

thread_local bool counting = false;
thread_local int64_t allowed = 0;  // The counted allocations that are still to succeed.
thread_local bool ran_out = false;

}  // namespace

void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  if (!counting || allowed-- > 0) return std::malloc(size > 0 ? size : 1);
  ran_out = true;
  return nullptr;
}
void* operator new(size_t size) {
  if (void* memory = operator new(size, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }

namespace pagedkv::test {
namespace {

using Ids = std::vector<Token>;

/// What is stored for the last of `ids`, as its key, its value and the state after it.
float digest(std::span<const Token> ids) {
  const auto mix = [](int64_t sum, Token id) { return (sum * 31 + id) % 1'000'003; };
  return static_cast<float>(std::accumulate(ids.begin(), ids.end(), int64_t{0}, mix));
}

/// The tokens from id 30 on are bidirectional, over more than one page.
constexpr std::array kImage = {Range{1, 7}};

struct Chat {
  std::optional<Sequence> sequence;
  Ids ids;
};

class Story {
 public:
  explicit Story(const CacheOptions& options)
      : cache_(options), has_state_(!options.states.empty()) {}

  void run() {
    Chat& a = chats_[0];
    Chat& b = chats_[1];
    Chat& c = chats_[2];
    open(a, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10});
    open(b, {1, 2, 3, 4, 5, 6, 20, 21, 22});
    attempt([&] { c.sequence = a.sequence->fork(); });
    c.ids = a.ids;
    grow({{&a, {11, 12, 13}}, {&b, {23}}, {&c, {11, 30, 31, 32, 33, 34, 35}}});
    const int64_t point = c.sequence->rewind_point(10);
    attempt([&] { c.sequence->truncate(point); });
    c.ids.resize(point);
    attempt([&] { b.sequence->slide(5, 1); });
    const std::array kept = {Range{0, 2}, Range{9, 13}};
    if (!has_state_) attempt([&] { a.sequence->keep(kept); });
    grow({{&a, {14}}, {&b, {24, 25}}, {&c, {11, 40}}});
    for (Chat& chat : chats_) attempt([&] { chat.sequence.reset(); });
    EXPECT_EQ(cache_->stats().used_bytes, 0);

    open(a, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 40, 41});
    attempt([&] { a.sequence->close(); });
    a.sequence.reset();
    cache_->flush();
    cache_->drop_cached();
    EXPECT_EQ(cache_->stats().used_bytes + cache_->stats().cached_bytes, 0);
    open(a, {1, 2, 3});
    counted([&] { cache_.reset(); });
    check();
  }

 private:
  template <class Call>
  static void counted(const Call& call) {
    counting = !ran_out;  // The heap is back after the call in which it ran out.
    try {
      call();
    } catch (...) {
      counting = false;
      throw;
    }
    counting = false;
  }

  template <class Call>
  void attempt(const Call& call) {
    const int64_t used = cache_->stats().used_bytes;
    try {
      counted(call);
    } catch (const std::bad_alloc&) {
      EXPECT_EQ(cache_->stats().used_bytes, used);
      invariants_.expect_after("a call that failed");
      check();
      call();
    }
    invariants_.expect_after("a call");
  }

  void open(Chat& chat, const Ids& prompt) {
    attempt([&] { chat.sequence = cache_->sequence(prompt); });
    const auto rest = prompt.begin() + chat.sequence->length();
    chat.ids.assign(prompt.begin(), rest);
    grow({{&chat, {rest, prompt.end()}}});
  }

  void grow(const std::vector<std::pair<Chat*, Ids>>& news) {
    std::vector<Append> batch;
    std::vector<float> rows;
    std::vector<float> before;
    std::vector<float> after;
    for (const auto& [chat, tokens] : news) {
      batch.push_back({.sequence = &*chat->sequence, .tokens = tokens});
      if (std::ssize(tokens) > 1 && tokens[1] == 30) batch.back().bidirectional = kImage;
      Ids ids = chat->ids;
      before.push_back(digest(ids));
      for (const Token token : tokens) {
        ids.push_back(token);
        rows.push_back(digest(ids));
      }
      after.push_back(rows.back());
    }
    std::vector<float> states(news.size());
    const TensorView kv(rows.data(), DType::kFloat32, {std::ssize(rows), 1, 1});
    attempt([&] {
      Step step = cache_->step(batch);
      for (const int64_t layer : {0, 1}) step.write(layer, kv, kv);
      if (has_state_) {
        step.state(0, {states.data(), DType::kFloat32, {std::ssize(states), 1}});
        step.set_state(0, {after.data(), DType::kFloat32, {std::ssize(after), 1}});
      }
      step.commit();
    });
    EXPECT_TRUE(!has_state_ || states == before);
    for (const auto& [chat, tokens] : news) {
      chat->ids.insert(chat->ids.end(), tokens.begin(), tokens.end());
    }
    check();
  }

  /// The first token in the full layer, and the last three in both, are in every sequence's view.
  void check() const {
    for (const auto& [sequence, ids] : chats_) {
      if (!sequence) continue;
      ASSERT_EQ(sequence->length(), std::ssize(ids));
      const Ids reusable = sequence->tokens();
      EXPECT_EQ(reusable, Ids(ids.begin(), ids.begin() + std::ssize(reusable)));
      for (int64_t at = 0; at < std::ssize(ids); ++at) {
        const bool recent = at + 3 >= std::ssize(ids);
        for (int64_t layer = 0; layer < (recent ? 2 : at == 0 ? 1 : 0); ++layer) {
          float key = 0;
          float value = 0;
          sequence->read(layer, {at, at + 1}, {&key, DType::kFloat32, {1, 1, 1}},
                         {&value, DType::kFloat32, {1, 1, 1}});
          EXPECT_EQ(key, digest(std::span(ids).first(at + 1)));
        }
      }
    }
  }

  std::optional<Cache> cache_;
  Invariants invariants_{*cache_};
  bool has_state_;
  std::array<Chat, 3> chats_;
};

CacheOptions full_and_windowed() {
  const Layer full{.query_heads = 1, .kv_heads = 1, .head_dim = 1, .format = Format::kFloat32};
  Layer windowed = full;
  windowed.window = 3;
  return {.layers = {full, windowed}, .memory = 1 << 16, .page_size = 4, .rewind = 7};
}

void run_out_at_each(const CacheOptions& options, int64_t stride = 1) {
  int64_t first_failure = 0;
  for (ran_out = true; ran_out && !testing::Test::HasFailure(); first_failure += stride) {
    SCOPED_TRACE(first_failure);
    allowed = first_failure;
    ran_out = false;
    Story(options).run();
  }
  EXPECT_GT(first_failure, 100);
}

TEST(AFullHeap, LeavesPagesInOrder) { run_out_at_each(full_and_windowed()); }

TEST(AFullHeap, LeavesStatesInOrder) {
  CacheOptions options = full_and_windowed();
  options.states = {{.shape = {1}}};
  run_out_at_each(options);
}

TEST(AFullHeap, CostsAStoreOnlyItsWrites) {
  CacheOptions options = full_and_windowed();
  options.model_id = "model";
  options.stores = {std::make_shared<MemoryStore>()};
  run_out_at_each(options, 7);
}

}  // namespace
}  // namespace pagedkv::test
