// Every variant of the tensor-core kernels.
#include <cmath>
#include <tuple>

#include "cuda/gpu_case.h"
#include "kernels/head.h"

namespace pagedkv::test {
namespace {

Layer layer_of(Format format, int64_t dim) {
  Layer layer{.query_heads = 4, .kv_heads = 2, .head_dim = dim, .format = format};
  if (dim > 256) {
    layer.kv_heads = 1;
    layer.value_dim = dim - 64;
    layer.latent = true;
  }
  return layer;
}

/// Narrow and wide blocks, each over several tiles, and a tree.
void decode_and_prefill(const Layer& layer, const Calls& calls = {}, int64_t page_size = 16) {
  const ExpectTensorCores used;
  Harness harness(one_layer(layer, page_size), calls);
  Twin first = harness.filled(291);
  Twin second = first.fork(269);
  harness.run({{&first, 1}, {&second, 19}});
  harness.run({{&second, 4, {}, {-1, 0, 0, 2}, Indexes{0, 2, 3}}});
}

class TensorCores : public testing::TestWithParam<std::tuple<Format, int64_t>> {};

TEST_P(TensorCores, DecodeAndPrefill) { decode_and_prefill(std::apply(layer_of, GetParam())); }

INSTANTIATE_TEST_SUITE_P(Variants, TensorCores,
                         testing::Combine(testing::Values(Format::kFloat16, Format::kBFloat16,
                                                          Format::kInt8),
                                          testing::Values(64, 128, 256, 576)));

TEST(TensorCore, WidensEveryCode) {
  for (const Format format : {Format::kFloat8E4M3, Format::kFloat8E5M2, Format::kInt4}) {
    for (const int64_t dim : {64, 96, 576}) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(format) << ", " << dim);
      Layer layer = layer_of(format, dim);
      if (has_float8_codes(format)) layer.key_scale = layer.value_scale = 0.37F;
      decode_and_prefill(layer);
    }
  }
}

TEST(TensorCore, UndoesKeyCenterAndSpread) {
  for (const Format format : {Format::kFloat8E4M3, Format::kInt8}) {
    for (const int64_t dim : {64, 256, 576}) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(format) << ", " << dim);
      decode_and_prefill(normalized(layer_of(format, dim)),
                         {.scoring = {.softcap = 3.0F, .sink_logits = {1, -2, 3, 0.5}}});
    }
  }
}

TEST(TensorCore, TakesKeysAndValuesOfDifferentFormatsAndSizes) {
  decode_and_prefill({4, 2, 32, Format::kFloat16, 160, Format::kInt4});
  decode_and_prefill({4, 2, 128, Format::kInt4, 40, Format::kFloat16});
  decode_and_prefill({4, 2, 192, Format::kBFloat16, 128});
}

TEST(TensorCore, LeavesOddInt4HeadsToThePlainKernel) {
  Harness harness(one_layer(layer_of(Format::kInt4, 63)));
  Twin twin = harness.filled(40);
  harness.run({{&twin, 1}});
}

TEST(TensorCore, FindsKeysInMorePagesThanAWarpHasLanes) {
  decode_and_prefill(layer_of(Format::kFloat16, 64), {}, 1);
  decode_and_prefill(layer_of(Format::kInt8, 64), {}, 6);
}

// Decode copies eight rows at a time from one page where it can. Such pages end after each of them.
TEST(TensorCore, FindsTheEndOfAPageAnywhereInATile) {
  decode_and_prefill(layer_of(Format::kFloat16, 64), {}, 33);
  decode_and_prefill(layer_of(Format::kInt4, 128), {}, 34);
}

TEST(TensorCore, LeavesTheLastSlotOfATileUnreadIfItIsUnused) {
  const ExpectTensorCores used;
  Harness harness(one_layer(layer_of(Format::kFloat16, 64), 32));
  Twin twin = harness.filled(30);
  harness.fill({{&twin, 0, {kPoison, kPoison}}});
  twin.truncate(30);
  harness.run({{&twin, 1}});
}

// On an H100, only small latent layers take the kernel that other GPUs use for small heads.
TEST(TensorCore, TakesSmallLatentLayers) {
  for (const Format format : {Format::kFloat16, Format::kInt4}) {
    for (const int64_t dim : {64, 128}) {
      decode_and_prefill({.query_heads = 12,
                          .kv_heads = 1,
                          .head_dim = dim,
                          .format = format,
                          .value_dim = dim - 32,
                          .latent = true});
    }
  }
}

#ifdef PAGEDKV_EMULATED
class WithoutWarpgroups : public testing::Test {
  void SetUp() override { emulator::configure({.gpu = emulator::Gpu::kA100, .processors = 1}); }
  void TearDown() override { emulator::configure({}); }
};

TEST_F(WithoutWarpgroups, SmallHeadsDecodeAndPrefill) {
  for (const Format format : {Format::kBFloat16, Format::kInt8}) {
    for (const int64_t dim : {64, 128}) decode_and_prefill(layer_of(format, dim));
  }
}

// One multiprocessor leaves the keys in one run, so each sum is truncated 2,048 times.
TEST_F(WithoutWarpgroups, Int4ValuesDoNotDriftOverALongRun) {
  constexpr int64_t kKeys = 32768;
  constexpr int64_t kHeads = 17;  // One more than a narrow block has rows.
  constexpr int64_t kHeadDim = 32;
  Cache cache(
      on_test_device(one_layer({kHeads, 1, kHeadDim, Format::kFloat16, kHeadDim, Format::kInt4})));
  Sequence sequence = cache.sequence();
  Random random(3);
  Tensor k({kKeys, 1, kHeadDim}, random.values(kKeys * kHeadDim));
  Tensor v({kKeys, 1, kHeadDim}, random.values(kKeys * kHeadDim));
  Step fill = cache.step(std::array{Append{&sequence, kKeys}});
  fill.write(0, k.view(), v.view());
  fill.commit();
  sequence.read(0, {0, kKeys}, k.view(), v.view());

  // A score is the first channel of its key, so the new key gets no weight.
  Values query(kHeads * kHeadDim);
  for (int64_t head = 0; head < kHeads; ++head) query[head * kHeadDim] = 0x1p-7;
  Values last(kHeadDim);
  last[0] = -60000;
  Tensor q({1, kHeads, kHeadDim}, query, DType::kFloat16);
  Tensor key({1, 1, kHeadDim}, last);
  const ExpectTensorCores used;
  Step step = cache.step(std::array{Append{&sequence, 1}});
  step.attend(0, q.view(), key.view(), key.view(), q.view(), {.scale = 128.0F});

  const Values keys = k.values();
  const Values values = v.values();
  Values expected(kHeadDim);
  double total = 0;
  for (int64_t i = 0; i < kKeys; ++i) {
    const double weight = std::exp(keys[i * kHeadDim]);
    total += weight;
    for (int64_t j = 0; j < kHeadDim; ++j) expected[j] += weight * values[i * kHeadDim + j];
  }
  for (double& x : expected) x /= total;
  // The means deviate by 0.004, and this is 1% of that.
  EXPECT_TRUE(agree(std::span<const double>(q.values()).first(kHeadDim), expected, {4e-5}));
}
#endif

TEST(TensorCore, TurnsQueriesOfAnyLayout) {
  Layer layer = layer_of(Format::kFloat16, 40);
  layer.rope = Rope{.dim = 24};
  decode_and_prefill(layer, {.query = DType::kBFloat16,
                             .layout = Layout::kSlice,
                             .scoring = {.softcap = 3.0F, .sink_logits = {1, -2, 3, 0.5}}});
}

TEST(TensorCore, FillsWholeBlocksOfRows) {
  for (const Format format : {Format::kBFloat16, Format::kInt8}) {
    const ExpectTensorCores used;
    Harness harness(one_layer({7, 1, 32, format}));
    Twin twin = harness.sequence();
    harness.run({{&twin, 70}});
  }
}

TEST(TensorCore, SlicesMoreHeadsThanABlockHasRows) {
  const ExpectTensorCores used;
  Harness harness(one_layer({131, 1, 16, Format::kFloat16}));
  Twin twin = harness.filled(20);
  harness.run({{&twin, 2}});
}

TEST(TensorCore, MergesTheManyPartsOfALongContext) {
  const ExpectTensorCores used;
  Harness harness(one_layer({2, 1, 8, Format::kFloat16}));
  Twin twin = harness.filled(9000);
  harness.run({{&twin, 1}});
}

/// With bfloat16 calls, which reach any magnitude. Values are within `size`.
void expect_accurate(const Layer& layer, Values queries, const Values& keys, const Values& values,
                     double size) {
  const ExpectTensorCores used;
  Head head(layer);
  head.calls = DType::kBFloat16;
  for (double& x : queries) x = round_to(head.calls, x);
  const Attention actual = head.attend(queries, keys, values);
  const Attention expected = head.expected(queries);
  Tolerance out = output_tolerance(layer, head.calls);
  out.absolute += tensor_core_score_error(layer) + tensor_core_weight_error(layer);
  out.absolute *= size;
  Tolerance lse = lse_tolerance(layer);
  lse.absolute += tensor_core_score_error(layer);
  EXPECT_TRUE(agree(actual.out, expected.out, out));
  EXPECT_TRUE(agree(actual.lse, expected.lse, lse));
}

TEST(TensorCore, IsAsAccurateAtAnyMagnitude) {
  constexpr int64_t kCount = int64_t{70} * 32;
  Random random(1);
  for (const Format format :
       {Format::kBFloat16, Format::kFloat8E4M3, Format::kInt8, Format::kInt4}) {
    for (const double size : {0x1p-60, 0x1p60}) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(format) << ", " << size);
      Layer layer{1, 1, 32, format};
      if (has_float8_codes(format)) layer.key_scale = layer.value_scale = static_cast<float>(size);
      const Values queries = random.values(kCount, 6 / size);
      const Values keys = random.values(kCount, size);
      expect_accurate(layer, queries, keys, random.values(kCount, size), size);
    }
  }
}

TEST(TensorCore, KeepsManyTinyWeightsBesideOneLargeOne) {
  // Each later key has 2^-26 of the first one's weight, which float16 alone would make 0.
  constexpr int64_t kTokens = 130;
  for (const Format format : {Format::kFloat16, Format::kInt8}) {
    Layer layer{1, 1, 16, Format::kFloat16};
    layer.value_format = format;
    Values queries(kTokens * 16);
    Values keys(queries.size());
    Values values(queries.size());
    for (int64_t i = 0; i < kTokens; ++i) queries[i * 16] = 4;
    for (int64_t i = 1; i < kTokens; ++i) values[i * 16] = 0x1p15;
    keys[0] = 18;
    const ExpectTensorCores used;
    Head head(layer);
    head.calls = DType::kBFloat16;
    const double sum = (kTokens - 1) * std::exp(-18) * 0x1p15;
    EXPECT_NEAR(head.attend(queries, keys, values).out[(kTokens - 1) * 16], sum, sum / 50);
  }
}

TEST(TensorCore, NeitherHidesNorSpreadsOneBadElement) {
  for (const Format format : {Format::kFloat16, Format::kFloat8E4M3, Format::kInt8}) {
    for (int input = 0; input < 3; ++input) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(format) << ", input " << input);
      Random random(2);
      std::array inputs = {random.values(45L * 32, 6), random.values(45L * 32),
                           random.values(45L * 32)};
      inputs[input][38L * 32 - 2] = std::nan("");
      Layer layer{1, 1, 32, format};
      layer.window = 4;
      expect_accurate(layer, inputs[0], inputs[1], inputs[2], 1);
    }
  }
}

}  // namespace
}  // namespace pagedkv::test
