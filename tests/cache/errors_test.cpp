// Bad calls: each gives the documented error, names its cause, and changes nothing.
#include <cmath>
#include <functional>
#include <limits>
#include <string>
#include <string_view>
#include <utility>

#include "cache/setups.h"

namespace pagedkv::test {
namespace {

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

template <class Expected = InvalidArgument>
testing::AssertionResult throws(std::string_view cause, const std::function<void()>& call) {
  try {
    call();
  } catch (const Expected& error) {
    if (std::string_view(error.what()).find(cause) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << '"' << error.what() << "\" does not name " << cause;
  }
  return testing::AssertionFailure() << "nothing was thrown about " << cause;
}

TEST(BadOptions, OfTheCache) {
  using Change = std::function<void(CacheOptions&)>;
  const std::vector<std::pair<std::string, Change>> cases = {
      {"layers", [](auto& o) { o.layers.clear(); }},
      {"memory", [](auto& o) { o.memory = 0; }},
      {"memory", [](auto& o) { o.memory = -1; }},
      {"memory", [](auto& o) { o.memory = kPageBytes - 1; }},
      {"memory", [](auto& o) { o.memory = kHuge; }},
      {"memory",
       [](auto& o) {
         o.states = {{{1024, 1024}}};
       }},
      {"page_size", [](auto& o) { o.page_size = 0; }},
      {"page_size", [](auto& o) { o.page_size = kHuge; }},
      {"rewind", [](auto& o) { o.rewind = -1; }},
      {"threads", [](auto& o) { o.threads = -1; }},
      {"device", [](auto& o) { o.device = "abacus"; }},
      {"shape",
       [](auto& o) {
         o.states = {{{2, -1}}};
       }},
      {"",
       [](auto& o) {
         o.states = {{{kHuge, 4}}};
       }},
      {"initial", [](auto& o) {
         o.states = {{{2}, DType::kFloat32, {std::byte{0}}}};
       }}};
  for (const auto& [cause, change] : cases) {
    CacheOptions options = plain();
    change(options);
    EXPECT_TRUE(throws(cause, [&] { const Cache cache(options); }));
  }
}

TEST(BadOptions, OfALayer) {
  using Change = std::function<void(Layer&)>;
  const std::vector<std::pair<std::string, Change>> cases = {
      {"query_heads", [](auto& l) { l.query_heads = 0; }},
      {"kv_heads", [](auto& l) { l.kv_heads = 0; }},
      {"kv_heads", [](auto& l) { l.kv_heads = 3; }},
      {"head_dim", [](auto& l) { l.head_dim = -8; }},
      {"head_dim", [](auto& l) { l.head_dim = kHuge; }},
      {"", [](auto& l) { l.query_heads = l.kv_heads = l.head_dim = int64_t{1} << 32; }},
      {"format", [](auto& l) { l.format = Layer{}.format; }},
      {"value_format", [](auto& l) { l.value_format = Format{}; }},
      {"value_dim", [](auto& l) { l.value_dim = 0; }},
      {"window", [](auto& l) { l.window = 0; }},
      {"value_dim", [](auto& l) { l = {2, 1, 8, Format::kFloat16, 9, {}, {}, {}, {}, {}, true}; }},
      {"value_format",
       [](auto& l) { l = {2, 1, 8, Format::kFloat16, 4, Format::kFloat32, {}, {}, {}, {}, true}; }},
      {"dim", [](auto& l) { l.rope = Rope{.dim = 3}; }},
      {"dim", [](auto& l) { l.rope = Rope{.dim = 10}; }},
      {"theta", [](auto& l) { l.rope = Rope{.theta = 0}; }},
      {"scale", [](auto& l) { l.rope = Rope{.scale = kInfinity}; }},
      {"frequencies",
       [](auto& l) {
         l.rope = Rope{.frequencies = {1, 2}, .dim = 2};
       }},
      {"frequencies", [](auto& l) { l.rope = Rope{.frequencies = {std::nan("")}}; }},
      {"shares", [](auto& l) { l.shares = 1; }},
      {"shares", [](auto& l) { l.shares = -1; }},
      {"shares",
       [](auto& l) { l = {2, 2, 8, Format::kFloat16, {}, {}, {}, {}, {}, {}, false, 0}; }},
      {"shares",
       [](auto& l) { l = {2, 1, 8, Format::kBFloat16, {}, {}, {}, {}, {}, {}, false, 0}; }},
      {"shares",
       [](auto& l) { l = {2, 1, 8, Format::kFloat16, {}, {}, {}, {}, 4, {}, false, 0}; }}};
  for (const auto& [cause, change] : cases) {
    CacheOptions options = plain();
    change(options.layers[1]);
    EXPECT_TRUE(throws(cause, [&] { const Cache cache(options); }));
  }
}

TEST(BadOptions, OfALayerThatSharesKeysUnderAnotherRope) {
  const auto make = [](const std::optional<Rope>& owner, const std::optional<Rope>& reader) {
    CacheOptions options = plain();
    options.layers[0].rope = owner;
    options.layers[1].rope = reader;
    options.layers[1].shares = 0;
    const Cache cache(options);
  };
  const std::vector<std::optional<Rope>> others = {std::nullopt, Rope{.theta = 500},
                                                   Rope{.scale = 0.5}, Rope{.dim = 4},
                                                   Rope{.interleaved = true}};
  for (const std::optional<Rope>& other : others) {
    EXPECT_TRUE(throws("layer 1: rope differs", [&] { make(Rope{}, other); }));
    EXPECT_TRUE(throws("layer 1: rope differs", [&] { make(other, Rope{}); }));
    EXPECT_NO_THROW(make(other, other));
  }
  EXPECT_NO_THROW(make(Rope{}, Rope{.dim = 8, .by_rank = true}));
}

/// A sequence of 30 tokens in a cache with every kind of layer, which must survive the test.
class BadCalls : public testing::Test {
 protected:
  explicit BadCalls(bool with_states = false) : harness(mixed(with_states)) {}

  void TearDown() override { expect_intact(harness, twin); }

  template <class Expected = InvalidArgument>
  testing::AssertionResult refused(std::string_view cause, const std::function<void()>& call) {
    const auto before = figures(harness.cache());
    testing::AssertionResult result = throws<Expected>(cause, call);
    if (figures(harness.cache()) != before) return testing::AssertionFailure() << "stats changed";
    return result;
  }

  testing::AssertionResult batch_refused(std::string_view cause, const std::vector<Append>& batch) {
    testing::AssertionResult result = refused(cause, [&] { (void)harness.cache().fits(batch); });
    return result ? refused(cause, [&] { (void)harness.cache().step(batch); }) : result;
  }

  Harness harness;
  Twin twin = harness.prefill(iota(30));
  Sequence& sequence = twin.real;
};

TEST_F(BadCalls, Batches) {
  Sequence other = harness.cache().sequence();
  Sequence closed = harness.cache().sequence();
  closed.close();
  Sequence foreign = Cache(plain()).sequence();
  const Append good{&other, 9};
  const Indexes two = {-1, 0};
  EXPECT_TRUE(batch_refused("batch", {}));
  EXPECT_TRUE(batch_refused("has 0", {good, {&sequence, 0}}));
  EXPECT_TRUE(batch_refused("has -1", {good, {&sequence, -1}}));
  EXPECT_TRUE(batch_refused("count", {good, {&sequence, 3, two}}));
  EXPECT_TRUE(batch_refused("sequence", {good, {nullptr, 1}}));
  EXPECT_TRUE(batch_refused("closed", {good, {&closed, 1}}));
  EXPECT_TRUE(batch_refused("cache", {good, {&foreign, 1}}));
  EXPECT_TRUE(batch_refused("twice", {good, {&sequence, 1}, good}));
  EXPECT_TRUE(batch_refused("parents", {good, {&sequence, 3, {}, two}}));
  for (const Indexes& parents : {Indexes{0, 0}, {-1, 1}, {-1, -2}, {1, -1}}) {
    EXPECT_TRUE(batch_refused("parent", {good, {&sequence, 2, {}, parents}}));
  }
}

TEST_F(BadCalls, CountsThatOverflow) {
  Sequence other = harness.cache().sequence();
  for (const int64_t count : {int64_t{1} << 31, int64_t{1} << 32, kHuge / 2 + 1, kHuge}) {
    const std::array batch = {Append{&sequence, count}, Append{&other, count}};
    EXPECT_TRUE(refused<Error>("", [&] { (void)harness.cache().step(batch); })) << count;
  }
  EXPECT_TRUE(refused<OutOfPages>("memory", [&] { harness.run({{&twin, 1'000'000}}); }));
}

TEST_F(BadCalls, Positions) {
  for (const int64_t at : {int64_t{-1}, int64_t{31}, kHuge}) {
    const std::string value = std::to_string(at);
    EXPECT_TRUE(refused(value, [&] { (void)sequence.fork(at); }));
    EXPECT_TRUE(refused(value, [&] { sequence.truncate(at); }));
    EXPECT_TRUE(refused(value, [&] { (void)sequence.rewind_point(at); }));
  }
  EXPECT_TRUE(refused<CannotRewind>("20", [&] { (void)sequence.fork(20); }));
  EXPECT_TRUE(refused<CannotRewind>("20", [&] { sequence.truncate(20); }));
  EXPECT_TRUE(refused("limit", [&] { (void)harness.sequence(iota(9), {.limit = -1}); }));
}

TEST_F(BadCalls, SlidesAndKeeps) {
  EXPECT_TRUE(refused("window", [&] { sequence.slide(0); }));
  EXPECT_TRUE(refused("sinks", [&] { sequence.slide(4, 4); }));
  EXPECT_TRUE(refused("sinks", [&] { sequence.slide(4, -1); }));
  twin.slide(20, 4);
  EXPECT_TRUE(refused("narrow", [&] { sequence.slide(21, 4); }));
  EXPECT_TRUE(refused("narrow", [&] { sequence.slide(10, 5); }));
  EXPECT_TRUE(refused("narrow", [&] { sequence.slide(20, 3); }));

  twin.keep({{0, 20}, {22, 30}});
  for (const Range range : {Range{-1, 3}, {25, 31}, {9, 8}, {0, kHuge}}) {
    EXPECT_TRUE(refused("range", [&] { twin.keep({{0, 1}, range}); }));
  }
}

TEST_F(BadCalls, Reads) {
  Tensor good({2, 1, 8});
  const auto read = [&](int64_t layer, Range range, Tensor values) {
    return [&, layer, range, values]() mutable {
      sequence.read(layer, range, good.view(), values.view());
    };
  };
  EXPECT_TRUE(refused("layer", read(-1, {0, 2}, good)));
  EXPECT_TRUE(refused("layer", read(8, {0, 2}, good)));
  EXPECT_TRUE(refused("-1", read(0, {-1, 1}, good)));
  EXPECT_TRUE(refused("31", read(0, {29, 31}, good)));
  EXPECT_TRUE(refused("", read(0, {2, 0}, good)));
  EXPECT_TRUE(refused("23", read(1, {23, 25}, good)));
  EXPECT_TRUE(refused("values", read(0, {0, 2}, Tensor({3, 1, 8}))));
  EXPECT_TRUE(refused("values", read(0, {0, 2}, Tensor({2, 1, 8}, {}, DType::kInt32))));
  EXPECT_TRUE(agree(good.values(), Values(16, std::nan(""))));
}

TEST_F(BadCalls, OnAClosedSequence) {
  Sequence closed = sequence.fork();
  closed.close();
  closed.close();
  EXPECT_FALSE(closed.is_open());
  EXPECT_TRUE(sequence.is_open());
  Tensor one({1, 1, 8});
  for (const auto& call : std::vector<std::function<void()>>{
           [&] { (void)closed.length(); }, [&] { (void)closed.tokens(); },
           [&] { (void)closed.fork(); }, [&] { closed.truncate(0); },
           [&] { (void)closed.rewind_point(0); }, [&] { closed.slide(4); },
           [&] { closed.keep({}); },
           [&] {
             closed.read(0, {0, 1}, one.view(), one.view());
           }}) {
    EXPECT_TRUE(refused("closed", call));
  }
}

TEST_F(BadCalls, OnASequenceInAnOpenStep) {
  Forward forward = harness.begin({{&twin, 5}});
  forward.compute();
  EXPECT_TRUE(batch_refused("step", {{&sequence, 1}}));
  EXPECT_TRUE(refused("step", [&] { sequence.truncate(30); }));
  EXPECT_TRUE(refused("step", [&] { sequence.slide(4); }));
  EXPECT_TRUE(refused("step", [&] { sequence.keep({}); }));
  expect_intact(harness, twin);
  forward.commit();
}

TEST_F(BadCalls, TensorsOfAStep) {
  Forward forward = harness.begin({{&twin, 2}});
  Step& step = forward.real();
  Tensor kv({2, 1, 8});
  EXPECT_TRUE(refused("layer", [&] { step.write(8, kv.view(), kv.view()); }));
  EXPECT_TRUE(refused("v", [&] { step.write(0, kv.view()); }));
  EXPECT_TRUE(refused("shares", [&] { step.write(3, kv.view(), kv.view()); }));
  EXPECT_TRUE(refused("latent", [&] {
    step.write(2, Tensor({2, 1, 10}).view(), Tensor({2, 1, 6}).view());
  }));
  Tensor wide({2, 3, 8});
  EXPECT_TRUE(refused("writ", [&] { step.attend(3, wide.view(), {}, {}, wide.view()); }));

  // From here on, a refused call that stored its NaN keys would show.
  forward.compute();
  struct Call {
    int64_t layer;
    TensorView q;
    std::optional<TensorView> k;
    std::optional<TensorView> v;
    MutableTensorView out;
    AttendOptions options;
  };
  Tensor q({2, 2, 8});
  Tensor out({2, 2, 8});
  Tensor halves({2, 2}, {}, DType::kFloat16);
  const std::vector<std::pair<std::string, std::function<void(Call&)>>> cases = {
      {"layer", [](Call& c) { c.layer = -1; }},
      {"q", [](Call& c) { c.q.shape[0] = 1; }},
      {"q", [](Call& c) { c.q.shape[1] = 1; }},
      {"q", [](Call& c) { c.q.rank = 2; }},
      {"q", [](Call& c) { c.q.data = nullptr; }},
      {"q", [](Call& c) { c.q.strides[0] = kHuge; }},
      {"int32", [](Call& c) { c.q.dtype = DType::kInt32; }},
      {"k", [](Call& c) { c.k->shape[2] = 4; }},
      {"float64", [](Call& c) { c.k->dtype = DType::kFloat64; }},
      {"k", [](Call& c) { c.k.reset(); }},
      {"v", [](Call& c) { c.v.reset(); }},
      {"v", [](Call& c) { c.v->shape[0] = -2; }},
      {"out", [](Call& c) { c.out.shape[2] = 7; }},
      {"out", [](Call& c) { c.out.strides[0] = 0; }},
      {"scale", [](Call& c) { c.options.scale = std::nanf(""); }},
      {"softcap", [](Call& c) { c.options.softcap = 0; }},
      {"softcap", [](Call& c) { c.options.softcap = -1; }},
      {"sink_logits", [](Call& c) { c.options.sink_logits = c.q; }},
      {"lse", [&](Call& c) { c.options.lse = halves.view(); }}};
  for (const auto& [cause, change] : cases) {
    Call c{0, q.view(), kv.view(), kv.view(), out.view(), {}};
    change(c);
    EXPECT_TRUE(refused(cause, [&] { step.attend(c.layer, c.q, c.k, c.v, c.out, c.options); }));
  }
  forward.commit();
}

TEST_F(BadCalls, AcceptsLeaveTheStepOpen) {
  Twin chain = twin.fork();
  const Twin outsider = twin.fork();
  const Indexes path = {0, 2, 3};
  Forward forward = harness.begin({{&chain, 2}, {&twin, 4, {}, {-1, 0, 0, 2}, path}});
  forward.compute();
  const auto commit = [&](const std::vector<Accept>& accept) {
    return [&, accept] { forward.real().commit(accept); };
  };
  EXPECT_TRUE(refused("accept", commit({})));
  for (const Indexes& bad : {Indexes{2}, {0, 3}, {0, 1, 2}, {0, 0}, {0, 4}, {-1}, {2, 0}}) {
    EXPECT_TRUE(refused("accept", commit({{&chain.real, {}}, {&sequence, bad}})));
  }
  const Accept good{&sequence, path};
  EXPECT_TRUE(refused("accept", commit({good, good})));
  EXPECT_TRUE(refused("accept", commit({good, {&outsider.real, {}}})));
  EXPECT_TRUE(refused("", commit({good, {nullptr, {}}})));
  forward.commit();
  harness.check(chain);
}

TEST_F(BadCalls, AnUnwrittenLayerAbortsTheStep) {
  const auto before = figures(harness.cache());
  Forward forward = harness.begin({{&twin, 0, iota(9)}});
  for (const int64_t layer : {0, 1, 2, 4, 6}) forward.write(layer);
  EXPECT_TRUE(throws("layer 5", [&] { forward.commit(); }));
  EXPECT_FALSE(forward.real().is_open());
  EXPECT_EQ(figures(harness.cache()), before);
}

TEST_F(BadCalls, OnAStepThatHasEnded) {
  for (const bool committed : {false, true}) {
    Forward forward = harness.begin({{&twin, 1}});
    forward.compute();
    EXPECT_TRUE(forward.real().is_open());
    if (committed) forward.commit();
    forward.real().abort();
    EXPECT_FALSE(forward.real().is_open());
    EXPECT_TRUE(refused("step", [&] { forward.write(0); }));
    EXPECT_TRUE(refused("step", [&] { forward.attend(0); }));
    EXPECT_TRUE(refused("step", [&] { forward.commit(); }));
    EXPECT_TRUE(refused("step", [&] { (void)forward.real().positions(); }));
  }
}

class BadStateCalls : public BadCalls {
 protected:
  BadStateCalls() : BadCalls(true) {}
};

TEST_F(BadStateCalls, CombinationsThatWouldNeedAStateToForget) {
  EXPECT_TRUE(refused("state", [&] { twin.keep({{0, 5}}); }));
  EXPECT_TRUE(batch_refused("per_token", {{&sequence, 2, {}, Indexes{-1, -1}}}));
  Forward forward = harness.begin({{&twin, 3}});
  forward.compute();
  EXPECT_TRUE(refused<CannotRewind>("per_token", [&] {
    forward.real().commit(std::array{Accept{&sequence, iota(2)}});
  }));
  forward.commit();
}

TEST_F(BadStateCalls, Tensors) {
  Forward forward = harness.begin({{&twin, 3}});
  forward.compute();
  Step& step = forward.real();
  for (const int64_t index : {-1, 2}) {
    EXPECT_TRUE(refused("index", [&] { step.state(index, Tensor({1, 2, 5}).view()); }));
    EXPECT_TRUE(refused("index", [&] { step.set_state(index, Tensor({1, 2, 5}).view()); }));
  }
  for (Tensor bad : {Tensor({3, 2, 5}), Tensor({1, 10}), Tensor({1, 2, 5}, {}, DType::kFloat16)}) {
    EXPECT_TRUE(refused("out", [&] { step.state(0, bad.view()); }));
    EXPECT_TRUE(refused("values", [&] { step.set_state(0, bad.view()); }));
  }
  forward.commit();
}

TEST_F(BadStateCalls, AnUnsetStateAbortsTheStep) {
  Forward forward = harness.begin({{&twin, 1}});
  for (int64_t layer = 0; layer < 8; ++layer) forward.write(layer);
  forward.real().set_state(0, Tensor({1, 2, 5}).view());
  EXPECT_TRUE(throws("state 1", [&] { forward.commit(); }));
  EXPECT_FALSE(forward.real().is_open());
}

}  // namespace
}  // namespace pagedkv::test
