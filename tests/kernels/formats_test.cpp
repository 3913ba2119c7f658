// The compressed formats on inputs that strain them, against the bounds in docs/formats.md.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>

#include "kernels/head.h"
#include "kernels/kernels.h"

namespace pagedkv::test {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr std::array kFloat8 = {Format::kFloat8E4M3, Format::kFloat8E5M2};
constexpr std::array kIntegers = {Format::kInt8, Format::kInt4};

double norm(const Values& row) {
  return std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0));
}

/// Each of a value's elements is off by half a step at most. A key's root mean square error is too,
/// and no rotation can give it a range above sqrt(2) times its length.
void expect_within_integer_bounds(Format format, Values row) {
  for (double& x : row) x = round_to(DType::kFloat32, x);
  const int64_t dim = std::ssize(row);
  const double steps = format == Format::kInt8 ? 255 : 15;
  const auto [low, high] = std::ranges::minmax(row);
  const double slack = 1e-6 * std::max(-low, high) + 1e-42;
  KeyValue stored = Head({1, 1, dim, format}).store(row);
  EXPECT_TRUE(agree(stored.values, row, {(high - low) / steps / 2 + slack}));
  for (int64_t i = 0; i < dim; ++i) stored.keys[i] -= row[i];
  EXPECT_LE(norm(stored.keys) / std::sqrt(dim), std::sqrt(2) * norm(row) / steps / 2 + slack);
}

TEST(Reference, RoundsToFloat8AndToIntegers) {
  const auto rounded = [](const Encoding& encoding, Values row) {
    round_as_stored(encoding, row);
    return row;
  };
  EXPECT_EQ(rounded({kFloat8[0]}, {17, 19, -0.3, 465, 0x1p-10, 0x1.8p-9}),
            (Values{16, 20, -0.3125, 448, 0, 0x1p-8}));
  EXPECT_EQ(rounded({kFloat8[1], 2}, {18, 22, -kInfinity, 0x1.1p-16}),
            (Values{16, 24, -114688, 0x1p-15}));
  EXPECT_EQ(rounded({Format::kInt4}, {-3, 27, 0.1, 5.9}), (Values{-3, 27, 1, 5}));
  // The first two signs flip, and the transform gives 0.4, -15, 5.2 and 15. Steps are 2.
  EXPECT_TRUE(agree(rounded({Format::kInt4, 1, 4}, {-2.8, -2.8, -17.4, 12.6}),
                    Values{-3, -3, -17, 13}, {1e-12}));
}

TEST_P(Kernels, RowsOfZerosAreExact) {
  for (const Format format : kCompressed) {
    for (const int64_t dim : {1, 21, 64}) {
      SCOPED_TRACE(Message() << static_cast<int>(format) << ", " << dim);
      Head head({1, 1, dim, format});
      const Values zeros(3 * dim);
      const Attention result = head.attend(Random(1).values(3 * dim, 50), zeros, zeros);
      EXPECT_EQ(result.out, zeros);
      EXPECT_TRUE(agree(result.lse, Values{0, std::log(2), std::log(3)}, {1e-6}));
      EXPECT_EQ(head.read({0, 3}).keys, zeros);
      EXPECT_EQ(head.read({0, 3}).values, zeros);
    }
  }
}

TEST_P(Kernels, ConstantIntegerRowsComeBack) {
  for (const Format format : kIntegers) {
    for (const int64_t dim : {1, 21, 64}) {
      for (const double value : {0.75, -3000.0, 0x1p100, -0x1p-140}) {
        SCOPED_TRACE(Message() << static_cast<int>(format) << ", " << dim << " of " << value);
        const Values row(dim, value);
        expect_within_integer_bounds(format, row);
        EXPECT_TRUE(agree(Head({1, 1, dim, format}).attend(Values(dim), row, row).out, row,
                          {.relative = 1e-6}));
      }
    }
  }
}

TEST_P(Kernels, IntegerRowsOfAnyMagnitudeKeepTheirBound) {
  Random random(2);
  for (const Format format : kIntegers) {
    for (const int64_t dim : {2, 33, 96, 128}) {
      for (const double size : {1e-44, 1e-39, 1e-20, 1.0, 1e5, 1e36}) {
        SCOPED_TRACE(Message() << static_cast<int>(format) << ", " << dim << " of " << size);
        Values row = random.values(dim, size);
        expect_within_integer_bounds(format, row);
        for (double& x : row) x = size + x / 1000;
        expect_within_integer_bounds(format, row);
      }
    }
  }
}

TEST_P(Kernels, AnIntegerRowWhoseRangeOverflowsIsNotFinite) {
  const Values row = Random(3).values(64, 3e38);
  for (const Format format : kIntegers) {
    const KeyValue stored = Head({1, 1, 64, format}).store(row);
    EXPECT_TRUE(agree(stored.keys, Values(64, kNaN)));
    EXPECT_TRUE(agree(stored.values, Values(64, kNaN)));
  }
}

TEST_P(Kernels, AttentionIsAsAccurateAtAnyMagnitude) {
  constexpr int64_t kCount = int64_t{40} * 64;
  Random random(4);
  for (const Format format : kCompressed) {
    for (const double size : {0x1p-60, 0x1p60}) {
      SCOPED_TRACE(Message() << static_cast<int>(format) << ", " << size);
      Layer layer{1, 1, 64, format};
      if (has_float8_codes(format)) layer.key_scale = layer.value_scale = static_cast<float>(size);
      Head head(layer);
      const Values queries = random.values(kCount, 6 / size);
      const Values keys = random.values(kCount, size);
      const Attention actual = head.attend(queries, keys, random.values(kCount, size));
      const Attention expected = head.expected(queries);
      const double allowed = output_tolerance(layer, DType::kFloat32).absolute * size;
      EXPECT_TRUE(agree(actual.out, expected.out, {allowed}));
      EXPECT_TRUE(agree(actual.lse, expected.lse, lse_tolerance(layer)));
    }
  }
}

TEST_P(Kernels, ExtremeCodesDoNotOverflowIntegerSums) {
  for (const int64_t dim : {64, 1024, on_cpu() ? 2048 : 512}) {
    SCOPED_TRACE(dim);
    const int64_t tokens = dim == 64 ? 1200 : 3;
    const Layer layer{1, 1, dim, Format::kInt8};
    Values row(dim, -1);
    row[0] = 1;
    Values rows;
    for (int64_t i = 0; i < tokens; ++i) rows.insert(rows.end(), row.begin(), row.end());
    Values keys(rows.size());
    for (int64_t i = 0; i < tokens; ++i) keys[i * dim + 1] = 3;  // All its codes are extreme.
    Head head(layer);
    const Attention result = head.attend(keys, keys, rows);
    EXPECT_TRUE(agree(result.out, rows, output_tolerance(layer, DType::kFloat32)));
    EXPECT_NEAR(result.lse.back(), 9 / std::sqrt(dim) + std::log(tokens), 1e-3);
  }
}

void expect_float8_rounding(int least_exponent, int greatest_exponent) {
  Values row = {kInfinity, -kInfinity, kNaN, 3e38, -1e-40};
  for (int exponent = least_exponent; exponent <= greatest_exponent; ++exponent) {
    for (int i = 32; i < 64; ++i) row.push_back(std::ldexp(i % 3 == 0 ? -i : i, exponent - 5));
  }
  for (const Format format : kFloat8) {
    for (const float scale : {1.0F, 0.25F, 3.3F}) {
      SCOPED_TRACE(Message() << static_cast<int>(format) << ", scale " << scale);
      Layer layer{1, 1, std::ssize(row), format};
      layer.key_scale = scale;
      layer.value_scale = 2 * scale;
      const KeyValue stored = Head(layer).store(row);
      const KeyValue expected = as_stored(layer, 0, {row, row});
      EXPECT_TRUE(agree(stored.keys, expected.keys));
      EXPECT_TRUE(agree(stored.values, expected.values));
      EXPECT_EQ(stored.keys[1], (format == kFloat8[0] ? -448 : -57344) * scale);
    }
  }
}

TEST_P(Kernels, Float8RoundsToNearestEvenAndSaturates) {
  expect_float8_rounding(-19, -1);
  expect_float8_rounding(0, 18);
}

TEST_P(Kernels, Float8ScalesReachAttention) {
  for (const Format format : kFloat8) {
    for (const int64_t page_size : {7, 32}) {
      Layer layer{4, 2, 64, format};
      layer.key_scale = 0.003F;
      layer.value_scale = 1.7F;
      exercise(one_layer(layer, page_size), {.scoring = {.softcap = 3.0F}});
      layer.latent = true;
      layer.value_dim = 48;
      layer.value_scale = {};
      exercise(one_layer(layer, page_size));
    }
  }
}

/// Spoils one element of token 37 of 45, in the query (0), the key (1) or the value (2).
void expect_shown_only_where_seen(const Layer& layer, int64_t page_size, int input, double bad) {
  const int64_t dim = layer.head_dim;
  Random random(5);
  std::array inputs = {random.values(45 * dim, 6), random.values(45 * dim),
                       random.values(45 * dim)};
  inputs[input][38 * dim - 2] = bad;
  Head head(layer, page_size);
  const Values out = head.attend(inputs[0], inputs[1], inputs[2]).out;
  EXPECT_FALSE(std::isfinite(out[38 * dim - 2]));
  EXPECT_TRUE(agree(out, head.expected(inputs[0]).out, output_tolerance(layer, DType::kFloat32)));
}

TEST_P(Kernels, OneBadElementIsNeitherHiddenNorSpread) {
  for (const Format format : kCompressed) {
    for (const auto& [dim, page_size] : {std::pair{64, 32}, {21, 5}}) {
      for (int input = 0; input < 3; ++input) {
        SCOPED_TRACE(Message() << static_cast<int>(format) << ", " << dim << ", input " << input);
        Layer layer{1, 1, dim, format};
        layer.window = 4;
        expect_shown_only_where_seen(layer, page_size, input, kNaN);
        if (has_integer_codes(format) && input > 0) {
          expect_shown_only_where_seen(layer, page_size, input, -kInfinity);
        }
      }
    }
  }
}

TEST_P(Kernels, KeysWithAFewHugeChannelsSurvive) {
  Values row = Random(6).values(128, 1.7);
  row[3] += 500;
  row[77] -= 300;
  for (double& x : row) x = round_to(DType::kFloat32, x);
  for (const Format format : kIntegers) expect_within_integer_bounds(format, row);
  // The rotation spreads them to 800 / sqrt(128) at most, which leaves int8 a step of 0.6.
  // Without it the step would be 3.1, and the small channels would be lost.
  Values error = Head({1, 1, 128, Format::kInt8}).store(row).keys;
  for (size_t i = 0; i < row.size(); ++i) error[i] -= row[i];
  EXPECT_LT(norm(error) / std::sqrt(128), 0.3);

  Layer layer{1, 1, 128, Format::kFloat8E4M3};
  layer.key_scale = 2.0F;
  const KeyValue stored = Head(layer).store(row);
  EXPECT_TRUE(agree(stored.keys, row, {0x1p-9, 0x1p-4}));
  EXPECT_EQ(stored.values[3], 448);
  EXPECT_TRUE(agree(Head({1, 1, 128, kFloat8[1]}).store(row).keys, row, {0x1p-17, 0x1p-3}));
}

TEST_P(Kernels, StoredValuesDependOnNeitherChunksNorDraftsNorPages) {
  constexpr int64_t kDim = 64;
  constexpr int64_t kTokens = 42;
  Random random(7);
  const Values rows = random.values(kTokens * kDim);
  for (const Format format : kCompressed) {
    Layer layer{1, 1, kDim, format};
    layer.rope = Rope{};
    const KeyValue whole = Head(layer).store(rows);
    for (const auto& [chunk, page_size] : {std::pair{1, 32}, {7, 32}, {3, 5}}) {
      SCOPED_TRACE(Message() << static_cast<int>(format) << ", chunks of " << chunk);
      Head head(layer, page_size);
      for (int64_t start = 0; start < kTokens; start += chunk) {
        head.store(random.values(2 * kDim, 1000));
        head.sequence.truncate(start);
        const Sequence holder = head.sequence.fork();  // So that the last page is copied.
        head.store({rows.begin() + start * kDim, rows.begin() + (start + chunk) * kDim});
      }
      EXPECT_TRUE(agree(head.read({0, kTokens}).keys, whole.keys));
      EXPECT_TRUE(agree(head.read({0, kTokens}).values, whole.values));
    }
  }
}

TEST(Scales, BadOnesAreRefusedByName) {
  for (const auto& [scale, name] :
       {std::pair{&Layer::key_scale, "key_scale"}, {&Layer::value_scale, "value_scale"}}) {
    const Layer owner{1, 1, 8, Format::kFloat8E4M3};
    Layer layer = owner;
    for (const double bad : {0.0, -1.0, kNaN, kInfinity, 1e-40, 1e38}) {
      layer.*scale = static_cast<float>(bad);
      expect_refused({layer}, name);
    }
    layer.*scale = 2.0F;
    for (const Format format : {Format::kFloat16, Format::kInt8, Format::kInt4}) {
      Layer unscaled = layer;
      unscaled.format = format;
      expect_refused({unscaled}, name);
    }
    layer.shares = 0;
    expect_refused({owner, layer}, name);
  }
  Layer latent{1, 1, 8, Format::kFloat8E5M2, 4};
  latent.latent = true;
  latent.value_scale = 2.0F;
  expect_refused({latent}, "value_scale");
}

}  // namespace
}  // namespace pagedkv::test
