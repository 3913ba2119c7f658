// Work that is split and joined again: long contexts, shared prefixes and merge_states.
#include <cmath>
#include <utility>

#include "kernels/kernels.h"

namespace pagedkv::test {
namespace {

TEST_P(Kernels, LongContextsBesideShortOnes) {
  Harness harness(one_layer({4, 1, 16, Format::kFloat16}, 32));
  Twin longest = harness.filled(9001);
  Twin middle = harness.filled(1025);
  Twin empty = harness.sequence();
  harness.run({{&empty, 1}, {&longest, 1}, {&middle, 1}});
  harness.calls() = {.out = DType::kBFloat16, .scoring = {{}, 4.0F, {9, 0, -9, 12}}};
  harness.run({{&longest, 7}, {&empty, 1}});
  harness.calls() = {.layout = Layout::kSlice, .lse = false};
  longest.slide(5000, 700);
  harness.run({{&longest, 3}});
}

/// Forks of forks, from the middle of pages and from their ends, with a stranger among them.
std::vector<Twin> family(Harness& harness) {
  std::vector<Twin> twins;
  twins.push_back(harness.filled(1100));
  for (const auto& [parent, added] : {std::pair{0, 300},
                                      {0, 4},
                                      {1, 130},
                                      {1, 1},
                                      {3, 70},
                                      {3, 64},
                                      {5, 200},
                                      {7, 17},
                                      {7, 2},
                                      {2, 33}}) {
    twins.push_back(twins[parent].fork());
    harness.fill({{&twins.back(), added}});
  }
  twins.push_back(twins[7].fork(512));
  twins.push_back(twins[8].fork());
  twins.push_back(harness.filled(40));
  return twins;
}

Batch shuffled(std::vector<Twin>& twins, int64_t most_tokens, Random& random) {
  Batch batch;
  for (Twin& twin : twins) {
    batch.push_back({&twin, random.between(1, most_tokens)});
    std::swap(batch.back(), batch[random.between(0, std::ssize(batch) - 1)]);
  }
  return batch;
}

TEST_P(Kernels, SharedPrefixesAtSeveralLevelsInAnyOrder) {
  Random random(1);
  Harness harness(one_layer({4, 2, 8, Format::kFloat16}));
  std::vector<Twin> twins = family(harness);
  harness.run(shuffled(twins, 1, random));
  harness.calls().scoring.sink_logits = {8, 9, 0, 7};
  harness.run(shuffled(twins, 4, random));
  twins[3].slide(900, 100);
  twins[4].slide(900, 100);
  twins[5].keep({{0, 500}, {503, 1300}});
  twins[8].slide(1500);
  harness.run(shuffled(twins, 3, random));
}

TEST_P(Kernels, SharedPrefixesAndRanksInCompressedFormats) {
  Random random(5);
  for (const Format format : {Format::kFloat8E4M3, Format::kInt8, Format::kInt4}) {
    SCOPED_TRACE(static_cast<int>(format));
    Layer layer{2, 1, 32, format};
    layer.rope = {.dim = 4, .by_rank = true};
    Harness harness(one_layer(layer, 32));
    std::vector<Twin> twins = family(harness);
    twins[3].slide(900, 101);
    twins[5].keep({{0, 499}, {503, 1300}});
    harness.run(shuffled(twins, 2, random));
  }
}

TEST_P(Kernels, SharedPrefixesUnderWindowsAndRanks) {
  Random random(2);
  Layer layer{2, 1, 4, Format::kFloat32};
  CacheOptions options{.memory = 64 * kMiB, .page_size = 16, .rewind = 2000};
  layer.window = 700;
  options.layers.push_back(layer);
  layer.window = {};
  layer.rope = {.dim = 2, .by_rank = true};
  options.layers.push_back(layer);
  Harness harness(options);
  std::vector<Twin> twins = family(harness);
  for (const int i : {1, 3, 4, 7}) twins[i].slide(1000, 300);
  twins[5].keep({{0, 600}, {700, 1500}});
  twins[6].keep({{0, 600}, {800, 1500}});
  harness.run(shuffled(twins, 3, random));
}

TEST_P(Kernels, TheOutputMayBeTheQuery) {
  Random random(3);
  Harness harness(one_layer({4, 2, 8, Format::kFloat16}), {.in_place = true});
  std::vector<Twin> twins = family(harness);
  harness.run(shuffled(twins, 2, random));
  harness.calls().query = DType::kFloat16;
  harness.calls().layout = Layout::kSlice;
  harness.run({{&twins.back(), 150}, {&twins[7], 2}});
}

struct Part {
  Tensor out;
  Tensor lse;
};

Part scalar_part(double out, double lse) {
  return {Tensor({1, 1, 1}, {out}), Tensor({1, 1}, {lse})};
}

void merge(std::vector<Part>& parts, Part& result) {
  std::vector<TensorView> outs;
  std::vector<TensorView> lses;
  for (Part& part : parts) {
    outs.emplace_back(part.out.view());
    lses.emplace_back(part.lse.view());
  }
  merge_states(outs, lses, result.out.view(), result.lse.view());
}

void expect_merged(std::vector<Part> parts, double out, double lse) {
  Part result = scalar_part(-1, -1);
  merge(parts, result);
  EXPECT_TRUE(agree(result.out.values(), Values{out}, {.relative = 1e-6}));
  EXPECT_TRUE(agree(result.lse.values(), Values{lse}, {.relative = 1e-6}));
}

TEST_P(Kernels, MergingWeighsPartsByTheirLse) {
  expect_merged({scalar_part(3, std::log(3)), scalar_part(7, 0)}, 4, std::log(4));
  expect_merged({scalar_part(3, 5000), scalar_part(7, -5000)}, 3, 5000);
  expect_merged({scalar_part(3, -1e5), scalar_part(7, -1e5)}, 5, -1e5 + std::log(2));
  expect_merged({scalar_part(3, 2)}, 3, 2);
}

TEST_P(Kernels, MergingEmptyPartsChangesNothing) {
  const Part empty = scalar_part(0, -kInfinity);
  const Part unwritten = scalar_part(std::nan(""), -kInfinity);
  expect_merged({empty, empty}, 0, -kInfinity);
  expect_merged({unwritten, empty}, 0, -kInfinity);
  expect_merged({empty, scalar_part(7, -3)}, 7, -3);
  expect_merged({scalar_part(7, -3), unwritten}, 7, -3);
}

TEST_P(Kernels, MergingAnyTypeAndLayoutInPlace) {
  constexpr int64_t kRows = 6;
  constexpr int64_t kDim = 21;
  Random random(4);
  for (const DType dtype : kFloatTypes) {
    for (const Layout layout : kLayouts) {
      std::vector<Part> parts;
      Values totals(kRows);
      Values expected(kRows * kDim);
      for (int i = 0; i < 3; ++i) {
        parts.push_back({Tensor({2, 3, kDim}, random.values(kRows * kDim), dtype, layout),
                         Tensor({2, 3}, random.values(kRows, 3), DType::kFloat32, layout)});
        const Values out = parts.back().out.values();
        const Values lse = parts.back().lse.values();
        for (int64_t row = 0; row < kRows; ++row) totals[row] += std::exp(lse[row]);
        for (size_t j = 0; j < out.size(); ++j) expected[j] += std::exp(lse[j / kDim]) * out[j];
      }
      for (size_t j = 0; j < expected.size(); ++j) expected[j] /= totals[j / kDim];
      for (double& total : totals) total = std::log(total);
      merge(parts, parts[1]);
      EXPECT_TRUE(agree(parts[1].out.values(), expected, output_tolerance({}, dtype)));
      EXPECT_TRUE(agree(parts[1].lse.values(), totals, lse_tolerance({})));
      EXPECT_TRUE(parts[1].out.gaps_untouched() && parts[1].lse.gaps_untouched());
    }
  }
}

TEST(Merging, RefusesPartsThatDisagree) {
  Part result = scalar_part(-1, -1);
  const Part good = scalar_part(1, 1);
  for (std::vector<Part> parts :
       std::vector<std::vector<Part>>{{},
                                      {good, {Tensor({1, 1, 2}), good.lse}},
                                      {good, {Tensor({1, 1}), good.lse}},
                                      {good, {good.out, Tensor({2, 1})}},
                                      {good, {good.out, Tensor({1, 1}, {}, DType::kFloat16)}},
                                      {good, {Tensor({1, 1, 1}, {}, DType::kInt32), good.lse}}}) {
    EXPECT_THROW(merge(parts, result), InvalidArgument);
  }
  const std::array<TensorView, 1> outs = {result.out.view()};
  EXPECT_THROW(merge_states(outs, {}, result.out.view(), result.lse.view()), InvalidArgument);
  EXPECT_EQ(result.out.values(), Values{-1});
  EXPECT_EQ(result.lse.values(), Values{-1});
}

}  // namespace
}  // namespace pagedkv::test
