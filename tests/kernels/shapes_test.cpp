// Formats, tensor types, layouts and sizes.
#include <limits>
#include <utility>

#include "kernels/kernels.h"

namespace pagedkv::test {
namespace {

using Pair = std::pair<int64_t, int64_t>;
TEST(Reference, RoundsAsIeee754Says) {
  EXPECT_EQ(round_to(DType::kFloat16, 1.2), 1.2001953125);
  EXPECT_EQ(round_to(DType::kFloat16, 2049), 2048);
  EXPECT_EQ(round_to(DType::kFloat16, 2051), 2052);
  EXPECT_EQ(round_to(DType::kFloat16, 65519), 65504);
  EXPECT_EQ(round_to(DType::kFloat16, -65520), -std::numeric_limits<double>::infinity());
  EXPECT_EQ(round_to(DType::kFloat16, 0x1.1p-25), 0x1p-24);
  EXPECT_EQ(round_to(DType::kBFloat16, 257), 256);
  EXPECT_EQ(round_to(DType::kBFloat16, 259), 260);
  uint16_t code = 0;
  encode(DType::kFloat16, -2.5, reinterpret_cast<std::byte*>(&code));
  EXPECT_EQ(code, 0xc100);
  encode(DType::kBFloat16, 1, reinterpret_cast<std::byte*>(&code));
  EXPECT_EQ(code, 0x3f80);
}

TEST_P(Kernels, EveryPairOfKeyAndValueFormats) {
  for (const Format keys : kFormats) {
    for (const Format values : kFormats) {
      SCOPED_TRACE(Message() << static_cast<int>(keys) << " and " << static_cast<int>(values));
      Layer layer{.query_heads = 4, .kv_heads = 2, .head_dim = 64, .format = keys};
      layer.value_format = values;
      exercise(one_layer(layer, 32));
      layer.head_dim = 19;
      layer.value_dim = 37;
      exercise(one_layer(layer));
    }
  }
}

TEST_P(Kernels, StoredValuesRoundToNearestEven) {
  const Values edges = {0,       0x1p-24, 0x1p-25,   0x1.8p-24, 0x1.1p-25, 0x1.ffcp-15, 0x1p-14,
                        1,       257,     259,       2049,      2051,      65504,       -65519,
                        -1.0039, 1e-30,   0x1.002p0, 0x1.006p0, 0x1.01p0,  0x1.03p0,    0x1.0101p0};
  const int64_t dim = std::ssize(edges);
  for (const Format format : {Format::kFloat32, Format::kFloat16, Format::kBFloat16}) {
    Cache cache(one_layer({1, 1, dim, format}));
    Sequence sequence = cache.sequence();
    Tensor given({1, 1, dim}, edges);
    Step step = cache.step(std::array{Append{&sequence, 1}});
    step.write(0, given.view(), given.view());
    step.commit();
    Tensor keys({1, 1, dim});
    Tensor values({1, 1, dim});
    sequence.read(0, {0, 1}, keys.view(), values.view());
    Values expected = given.values();
    round_as_stored({format}, expected);
    EXPECT_TRUE(agree(keys.values(), expected)) << static_cast<int>(format);
    EXPECT_TRUE(agree(values.values(), expected)) << static_cast<int>(format);
  }
}

TEST_P(Kernels, EveryInputAndOutputType) {
  for (size_t i = 0; i < kFloatTypes.size(); ++i) {
    for (size_t j = 0; j < kFloatTypes.size(); ++j) {
      for (const Format format : kFormats) {
        SCOPED_TRACE(Message() << i << ", " << j << ", format " << static_cast<int>(format));
        exercise(one_layer({2, 1, 35, format}), {.query = kFloatTypes[i],
                                                 .key_value = kFloatTypes[j],
                                                 .out = kFloatTypes[(i + j) % kFloatTypes.size()]});
      }
    }
  }
}

TEST_P(Kernels, AnyStrides) {
  for (const Layout layout : kLayouts) {
    for (const DType dtype : kFloatTypes) {
      SCOPED_TRACE(Message() << static_cast<int>(layout) << ", type " << static_cast<int>(dtype));
      exercise(one_layer({4, 2, 20, Format::kFloat16}),
               {dtype, dtype, dtype, layout, false, false, true, {.sink_logits = {1, -2, 3, 0.5}}});
    }
  }
}

TEST_P(Kernels, ZeroStridesRepeatAnInput) {
  Cache cache(one_layer({2, 2, 24, Format::kFloat32}));
  Sequence sequence = cache.sequence();
  const double value = 0.75;
  Tensor one({1}, {value});
  const TensorView repeated =
      TensorView(one.view().data, DType::kFloat32, {5, 2, 24}, {0, 0, 0}).on(test_device());
  Tensor out({5, 2, 24});
  cache.step(std::array{Append{&sequence, 5}}).attend(0, repeated, repeated, repeated, out.view());
  EXPECT_TRUE(agree(out.values(), Values(240, value), {.absolute = 1e-6}));
}

TEST_P(Kernels, EveryPageSize) {
  for (const int64_t page_size : {1, 4, 7, 16, 32, 48, 256}) {
    for (const Format format : kFormats) {
      SCOPED_TRACE(Message() << page_size << ", format " << static_cast<int>(format));
      Harness harness(one_layer({4, 2, has_integer_codes(format) ? 32 : 24, format}, page_size));
      Twin parent = harness.filled(250);
      Twin child = parent.fork(101);
      harness.run({{&parent, 9}, {&child, 1}});
      harness.run({{&parent, 1}, {&child, 3}});
      harness.check(child);
    }
  }
}

TEST_P(Kernels, EveryRowCount) {
  for (int64_t rows = 1; rows <= 20; ++rows) {
    SCOPED_TRACE(rows);
    for (const Format format : kFormats) {
      for (const auto& [heads, tokens] : {Pair{rows, 1}, Pair{1, rows}, Pair{3, rows}}) {
        Harness harness(one_layer({heads, 1, 32, format}, 32));
        Twin twin = harness.filled(60 + rows);
        harness.run({{&twin, tokens}});
      }
    }
  }
}

TEST_P(Kernels, EveryContextLength) {
  Harness harness(one_layer({2, 1, 16, Format::kFloat16}, 32));
  Twin twin = harness.sequence();
  for (int i = 0; i < 270; ++i) harness.run({{&twin, 1}});
}

TEST_P(Kernels, BigPrefills) {
  for (const Format format : kFormats) {
    Harness harness(one_layer({2, 1, has_integer_codes(format) ? 32 : 16, format}, 32));
    Twin twin = harness.sequence();
    harness.run({{&twin, format == Format::kFloat16 ? 700 : 130}});
    harness.run({{&twin, 257}});
  }
}

TEST_P(Kernels, UncommonHeadRatios) {
  for (const auto& [query, kv] : {Pair{28, 4}, {40, 8}, {24, 4}, {64, 4}, {71, 1}, {5, 5}}) {
    SCOPED_TRACE(Message() << query << "/" << kv);
    exercise(one_layer({query, kv, 16, Format::kFloat16}));
  }
  EXPECT_THROW(Cache(one_layer({28, 8, 16, Format::kFloat16})), InvalidArgument);
  EXPECT_THROW(Cache(one_layer({2, 4, 16, Format::kFloat16})), InvalidArgument);
}

TEST_P(Kernels, UncommonHeadSizes) {
  for (const int64_t dim : {1, 2, 3, 15, 17, 40, 80, 96, 100, 128, 224, 512}) {
    SCOPED_TRACE(dim);
    for (const Format format : kFormats) exercise(one_layer({2, 1, dim, format}, 32));
  }
  for (const auto& [key, value] : {Pair{192, 128}, {576, 512}, {8, 130}, {33, 1}}) {
    SCOPED_TRACE(Message() << key << "/" << value);
    exercise(one_layer({.query_heads = 2,
                        .kv_heads = 1,
                        .head_dim = key,
                        .format = Format::kFloat16,
                        .value_dim = value}));
  }
}

TEST_P(Kernels, PagesBeyond32BitOffsets) {
  // 64 KiB a token. Open steps hold the pages in between, which are never touched.
  constexpr int64_t kTokensInFourGiB = 65536;
  Harness harness(
      {.layers = {{64, 64, 256, Format::kFloat16}}, .memory = 21 * 1024 * kMiB, .page_size = 16});
  Twin low = harness.filled(1);
  std::vector<Sequence> holders;
  std::vector<Step> steps;
  std::vector<Twin> high;
  for (int i = 0; i < 5; ++i) {
    holders.push_back(harness.cache().sequence());
    steps.push_back(harness.cache().step(std::array{Append{&holders.back(), kTokensInFourGiB}}));
    high.push_back(harness.filled(1));
  }
  Batch batch = {{&low, 1}};
  for (Twin& twin : high) batch.push_back({&twin, 1});
  harness.run(batch);
  harness.check(low);
  harness.check(high.back());
}

}  // namespace
}  // namespace pagedkv::test
