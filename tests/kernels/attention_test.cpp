// Scores, RoPE, latent layers, and which keys a query sees.
#include <algorithm>
#include <cmath>

#include "kernels/kernels.h"

namespace pagedkv::test {
namespace {

Layer rotary(const Rope& rope, Format format = Format::kFloat32) {
  return {.query_heads = 4, .kv_heads = 2, .head_dim = 20, .format = format, .rope = rope};
}

TEST_P(Kernels, ScaleSoftcapAndSinkLogits) {
  const Values sinks = {-30, 0, 2.5, 30};
  const std::vector<Scoring> cases = {
      {.scale = 0.05F},       {.scale = -0.2F},
      {.scale = 0.0F},        {.softcap = 1.5F},
      {.softcap = 50.0F},     {.scale = 4.0F, .softcap = 5.0F},
      {.sink_logits = sinks}, {.sink_logits = {-kInfinity, 1, 200, -200}},
      {0.3F, 2.0F, sinks}};
  for (size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(i);
    exercise(one_layer({4, 2, 32, Format::kFloat16}), {.scoring = cases[i]});
  }
}

TEST_P(Kernels, ScoresFarFromZeroDoNotOverflow) {
  // With one channel, query 1 and scale 1, the keys are the scores. Only the last two count.
  for (const double top : {1e6, -1e6}) {
    constexpr int64_t kTokens = 70;
    Values scores(kTokens, top - 500);
    Values values(kTokens, 100);
    scores[68] = scores[69] = top;
    values[68] = 1;
    values[69] = 3;
    Tensor q({kTokens, 1, 1}, Values(kTokens, 1));
    Tensor k({kTokens, 1, 1}, scores);
    Tensor v({kTokens, 1, 1}, values);
    Tensor out({kTokens, 1, 1});
    Cache cache(one_layer({1, 1, 1, Format::kFloat32}));
    Sequence sequence = cache.sequence();
    cache.step(std::array{Append{&sequence, kTokens}})
        .attend(0, q.view(), k.view(), v.view(), out.view());
    values.back() = 2;
    EXPECT_TRUE(agree(out.values(), values, {.relative = 1e-5})) << top;
  }
}

TEST_P(Kernels, WritingFirstAndLeavingOutTheLse) {
  exercise(one_layer(rotary({})), {.write_first = true, .lse = false});
}

TEST(Reference, RotatesAsPublished) {
  Values head = {1, 2, 3, 4};
  rotate({.head_dim = 4, .format = Format::kFloat16, .rope = Rope{}}, 1, head);
  EXPECT_TRUE(agree(head, Values{-1.9841, 1.9599, 2.4624, 4.0198}, {.absolute = 1e-4}));
}

TEST_P(Kernels, RopeVariants) {
  const std::vector<Rope> cases = {{},
                                   {.theta = 500000, .scale = 0.25},
                                   {.dim = 6},
                                   {.frequencies = {1, 0.5, 0, -0.125, 3}},
                                   {.scale = 2, .frequencies = {0.7}, .dim = 2}};
  for (size_t i = 0; i < cases.size(); ++i) {
    for (const bool interleaved : {false, true}) {
      SCOPED_TRACE(Message() << i << ", interleaved " << interleaved);
      Rope rope = cases[i];
      rope.interleaved = interleaved;
      exercise(one_layer(rotary(rope)));
    }
  }
  for (const Format format : kFormats) {
    exercise(
        one_layer(
            {.query_heads = 2, .kv_heads = 1, .head_dim = 128, .format = format, .rope = Rope{}}),
        {.key_value = DType::kBFloat16, .layout = Layout::kSpaced});
  }
}

TEST_P(Kernels, RopeIsAccurateAtHugeAngles) { exercise(one_layer(rotary({.scale = 1e7 / 3}))); }

TEST_P(Kernels, RopeByRankClosesGaps) {
  for (const bool interleaved : {false, true}) {
    for (const std::optional<int64_t> window : {std::optional<int64_t>(), {45}}) {
      SCOPED_TRACE(Message() << "interleaved " << interleaved << ", window " << window.value_or(0));
      Layer layer = rotary({.dim = 8, .interleaved = interleaved, .by_rank = true});
      layer.window = window;
      Harness harness(one_layer(layer, 7));
      Twin whole = harness.filled(40);
      Twin slid = whole.fork();
      slid.slide(12, 3);
      Twin kept = whole.fork();
      kept.keep({{1, 4}, {9, 10}, {13, 30}});
      Twin both = kept.fork();
      both.slide(25, 2);
      for (const int64_t count : {1, 18, 1}) {
        harness.run({{&slid, count}, {&whole, count}, {&both, count}, {&kept, count}});
      }
      harness.run({{&slid, 5, {}, {-1, 0, 0, 2, -1}, Indexes{0, 2, 3}}});
      harness.check(slid);
    }
  }
}

TEST_P(Kernels, LatentLayers) {
  Layer layer{.query_heads = 6,
              .kv_heads = 2,
              .head_dim = 27,
              .format = Format::kFloat16,
              .value_dim = 19,
              .latent = true};
  for (const Format format : kFormats) {
    layer.format = format;
    exercise(one_layer(layer, 7));
    Layer even = layer;
    even.head_dim = 64;
    even.value_dim = 48;
    even.rope = Rope{};
    exercise(one_layer(even, 32));
  }
  layer.format = Format::kFloat32;
  for (const Rope& rope : {Rope{}, Rope{.dim = 4, .interleaved = true}}) {
    layer.rope = rope;
    exercise(one_layer(layer));
  }
}

TEST_P(Kernels, LatentLayersOfDeepSeekSize) {
  for (const int64_t heads : {16, 128}) {
    const Layer layer{.query_heads = heads,
                      .kv_heads = 1,
                      .head_dim = 576,
                      .format = Format::kFloat16,
                      .value_dim = 512,
                      .latent = true};
    Harness harness(one_layer(layer, 32));
    Twin twin = harness.filled(heads == 16 ? 150 : 35);
    harness.run({{&twin, 1}});
    harness.run({{&twin, 2}});
  }
}

/// Feeds 12 tokens with equal scores and one-hot values, so that the output shows the keys seen.
void expect_window_of_four(bool by_slide, int64_t sinks, int64_t chunk) {
  constexpr int64_t kTokens = 12;
  Layer layer{1, 1, kTokens, Format::kFloat16};
  if (!by_slide) layer.window = 4;
  Cache cache(one_layer(layer, 4));
  Sequence sequence = cache.sequence();
  if (by_slide) sequence.slide(4, sinks);
  for (int64_t start = 0; start < kTokens; start += chunk) {
    Values one_hot(chunk * kTokens);
    Values expected(chunk * kTokens);
    for (int64_t i = 0; i < chunk; ++i) {
      const int64_t query = start + i;
      one_hot[i * kTokens + query] = 1;
      for (int64_t key = 0; key <= query; ++key) {
        if (key >= sinks && key <= query - (4 - sinks)) continue;
        expected[i * kTokens + key] = 1 / static_cast<double>(std::min<int64_t>(query + 1, 4));
      }
    }
    Tensor zeros({chunk, 1, kTokens}, Values(chunk * kTokens));
    Tensor values({chunk, 1, kTokens}, one_hot);
    Tensor out({chunk, 1, kTokens});
    Step step = cache.step(std::array{Append{&sequence, chunk}});
    step.attend(0, zeros.view(), zeros.view(), values.view(), out.view());
    step.commit();
    EXPECT_TRUE(agree(out.values(), expected, {.relative = 1e-6}))
        << "slide " << by_slide << ", sinks " << sinks << ", chunk " << chunk << " at " << start;
  }
}

TEST_P(Kernels, AWindowCountsTheQueryAndTheSinks) {
  for (const int64_t chunk : {12, 6, 3, 1}) {
    expect_window_of_four(false, 0, chunk);
    for (const int64_t sinks : {0, 1, 3}) expect_window_of_four(true, sinks, chunk);
  }
}

TEST_P(Kernels, WindowsWithinLongChunks) {
  for (const int64_t window : {1, 16, 33, 150}) {
    SCOPED_TRACE(window);
    Harness harness(one_layer({.query_heads = 2,
                               .kv_heads = 1,
                               .head_dim = 8,
                               .format = Format::kFloat16,
                               .window = window}));
    Twin plain = harness.sequence();
    Twin slid = harness.sequence();
    slid.slide(70, 20);
    harness.run({{&plain, 200}, {&slid, 130}});
    harness.run({{&plain, 1}, {&slid, 40}});
  }
}

TEST_P(Kernels, BigTrees) {
  Random random(7);
  for (const int64_t window : {5, 1000}) {
    Harness harness(one_layer({.query_heads = 3,
                               .kv_heads = 1,
                               .head_dim = 8,
                               .format = Format::kFloat16,
                               .window = window}));
    Twin twin = harness.filled(37);
    Indexes parents;
    for (int64_t i = 0; i < 300; ++i) {
      parents.push_back(
          random.between(random.one_in(8) ? -1 : std::max<int64_t>(i - 4, -1), i - 1));
    }
    harness.run({{&twin, 300, {}, parents, Indexes{0}}});
  }
}

// Such trees are planned in groups of nodes, each with its own ancestors.
TEST_P(Kernels, WideTreesUnderASlide) {
  Random random(8);
  for (const int64_t before : {0, 18, 90}) {
    Layer layer{1, 1, 8, Format::kFloat16};
    layer.rope = Rope{.by_rank = true};
    Harness harness(one_layer(layer));
    Twin twin = harness.sequence();
    twin.slide(24, 20);
    if (before > 0) harness.fill({{&twin, before}});
    Twin other = twin.fork();
    Indexes parents;
    for (int64_t i = 0; i < 321; ++i) parents.push_back(random.between(-1, i - 1));
    harness.run({{&other, 1}, {&twin, 321, {}, parents, Indexes{0}}});
  }
}

TEST_P(Kernels, StalePoisonIsNeverRead) {
  for (const Format format : kFormats) {
    for (const int64_t page_size : {4, 32}) {
      SCOPED_TRACE(Message() << static_cast<int>(format) << ", pages of " << page_size);
      CacheOptions options = one_layer({4, 2, page_size == 4 ? 20 : 32, format}, page_size);
      options.memory = 32 * 1024;
      Harness harness(options);
      Twin twin = harness.sequence();
      harness.fill({{&twin, 1}});  // Without an id, so that nothing stays cached.
      while (harness.fits({{&twin, 1}})) harness.fill({{&twin, 0, {kPoison}}});
      twin = harness.sequence();
      harness.run({{&twin, 13}});

      harness.run({{&twin, 0, std::vector<Token>(9, kPoison)}});
      twin.truncate(13);
      harness.run({{&twin, 1}});
      harness.begin({{&twin, 0, std::vector<Token>(9, kPoison)}}).write(0);
      harness.run({{&twin, 2}});
      harness.check(twin);
    }
  }
}

TEST_P(Kernels, PoisonReachesOnlyTheQueriesThatSeeIt) {
  for (const Format format : kFormats) {
    for (const auto& [heads, dim] : {std::pair{1, 20}, {5, 20}, {1, 32}, {5, 32}}) {
      SCOPED_TRACE(Message() << static_cast<int>(format) << ", " << heads << " heads of " << dim);
      Harness harness(one_layer({heads, 1, dim, format}, dim == 32 ? 32 : 16));
      Twin base = harness.filled(19);
      for (const int64_t clean : {1, 6, 40}) {
        Twin later = base.fork();
        Twin neighbour = base.fork();
        harness.run({{&later, 0, join(iota(clean), {kPoison, 1})}, {&neighbour, 2}});
      }

      Twin tree = base.fork();
      harness.run({{&tree, 0, {kPoison, 1, kPoison, 2, 3, 4}, {-1, -1, 1, 1, 0, 3}, {{1, 3, 5}}}});
      harness.run({{&tree, 1}});

      Twin slid = base.fork();
      slid.slide(6, 2);
      harness.run({{&slid, 0, join({1, kPoison}, iota(20))}});

      harness.run({{&base, 0, {1, kPoison, 2}}});
      Twin before = base.fork(20);
      base.keep({{0, 20}, {21, 22}});
      harness.run({{&base, 3}, {&before, 1}});
    }
  }
}

}  // namespace
}  // namespace pagedkv::test
