// Attention on the caller's memory through its C++ interface, on every CPU target. The Python tests
// have the random cases.
#include <gtest/gtest.h>
#include <pagedkv/pagedkv.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/kernels.h"
#include "support/numbers.h"
#include "support/tensor.h"

namespace pagedkv::test {
namespace {

using Ints = std::vector<int64_t>;

TensorView list(const Ints& values) { return {values.data(), DType::kInt64, {std::ssize(values)}}; }

/// Three queries over the two keys of block 1, of which the first query sees none.
ops::AttentionPlan three_queries() {
  const int64_t block = 1;
  return ops::plan_attention(list({0, 3}), list({2}), {&block, DType::kInt64, {1, 1}}, 2);
}

class CallersAttention : public Kernels {};

INSTANTIATE_TEST_SUITE_P(On, CallersAttention, testing::ValuesIn(build_info().cpu_targets),
                         [](const auto& target) { return target.param; });

TEST_P(CallersAttention, ReadsEachLayoutAndLeavesPaddingAlone) {
  const double nan = std::nan("");
  const double third = std::log(3.0);
  for (const Layout layout : kLayouts) {
    // The second key has three times the weight of the first.
    Tensor keys({2, 2, 1, 2}, {nan, nan, nan, nan, 0, 0, 1, 0}, DType::kFloat16, layout);
    Tensor values({2, 2, 1, 2}, {nan, nan, nan, nan, 4, 8, 8, 0}, DType::kBFloat16, layout);
    Tensor q({4, 1, 2}, {third, 0, third, 0, third, 0, third, 0});
    Tensor out({4, 1, 2}, {9, 9, 9, 9, 9, 9, 9, 9});
    Tensor lse({4, 1}, {9, 9, 9, 9});
    ops::paged_attention(three_queries(), q.view(), keys.view(), values.view(), out.view(),
                         {.scale = 1.0F, .lse = lse.view()});
    EXPECT_TRUE(agree(out.values(), Values{0, 0, 4, 8, 7, 2, 9, 9}, {1e-5}));
    const Values sums = lse.values();
    EXPECT_EQ(sums[0], -std::numeric_limits<double>::infinity());
    EXPECT_TRUE(agree(std::span(sums).subspan(1), Values{0, std::log(4.0), 9}, {1e-5}));
  }
}

TEST_P(CallersAttention, AddsValuesWhoseTokensAreAKibibyteApart) {
  constexpr int64_t kHeads = 8;
  constexpr int64_t kDim = 64;
  constexpr int64_t kSlots = 40;
  Random random(1);
  const int64_t block = 0;
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    Tensor cache({1, kSlots, kHeads, kDim}, random.values(kSlots * kHeads * kDim), dtype);
    const Values rows = cache.values();
    for (int64_t group = 1; group <= 5; ++group) {
      for (const int64_t keys : {1, 2, 3, 4, 5, 7, 39}) {
        Tensor q({1, kHeads * group, kDim}, random.values(kHeads * group * kDim));
        const Values queries = q.values();
        Values expected(queries.size());
        for (int64_t head = 0; head < kHeads * group; ++head) {
          double total = 0;
          for (int64_t key = 0; key < keys; ++key) {
            const double* row = &rows[(key * kHeads + head / group) * kDim];
            const double weight =
                std::exp(std::inner_product(row, row + kDim, &queries[head * kDim], 0.0) / 8);
            total += weight;
            for (int64_t i = 0; i < kDim; ++i) expected[head * kDim + i] += weight * row[i];
          }
          for (int64_t i = 0; i < kDim; ++i) expected[head * kDim + i] /= total;
        }
        Tensor out({1, kHeads * group, kDim});
        ops::paged_attention(ops::plan_attention(list({0, 1}), list({keys}),
                                                 {&block, DType::kInt64, {1, 1}}, kSlots),
                             q.view(), cache.view(), cache.view(), out.view());
        EXPECT_TRUE(agree(out.values(), expected, {1e-5})) << group << " x " << keys;
      }
    }
  }
}

TEST_P(CallersAttention, ThreadsShareOnePlan) {
  constexpr int64_t kKeys = 4096;  // Enough to be split, so that calls need partial results.
  const int64_t block = 0;
  const ops::AttentionPlan plan =
      ops::plan_attention(list({0, 1}), list({kKeys}), {&block, DType::kInt64, {1, 1}}, kKeys);
  const auto attend = [&](double value) {
    Tensor cache({1, kKeys, 1, 8}, Values(kKeys * 8, value));
    Tensor q({1, 1, 8}, Values(8));
    for (int round = 0; round < 50; ++round) {
      Tensor out({1, 1, 8});
      ops::paged_attention(plan, q.view(), cache.view(), cache.view(), out.view());
      ASSERT_EQ(out.values(), Values(8, value));
    }
  };
  const std::jthread other(attend, 1);
  attend(2);
}

TEST(CallersPlan, IsRefusedOnceMovedFrom) {
  ops::AttentionPlan plan = three_queries();
  const ops::AttentionPlan other = std::move(plan);
  EXPECT_EQ(other.tokens(), 3);
  // NOLINTNEXTLINE(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
  EXPECT_THROW(static_cast<void>(plan.tokens()), InvalidArgument);
}

TEST(CallersPlan, RefusesAGpuThatIsNotThereByName) {
  Tensor q({3, 1, 2});
  Tensor cache({2, 2, 1, 2});
  try {
    ops::paged_attention(three_queries(), q.view(), cache.view().on(Device::cuda(99)), cache.view(),
                         q.view());
    FAIL();
  } catch (const InvalidArgument& error) {
    EXPECT_TRUE(std::string_view(error.what())
                    .starts_with("paged_attention: cuda:99 cannot be used, since"))
        << error.what();
  }
}

}  // namespace
}  // namespace pagedkv::test
