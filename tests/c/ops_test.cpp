// The operators through C, on examples that are small enough to work out by hand.
#include <pagedkv/ops_c.h>

#include <array>
#include <functional>
#include <numbers>
#include <numeric>
#include <type_traits>
#include <utility>

#include "c/fixtures.h"

namespace pagedkv::test::c {
namespace {

/// A dense tensor of int64 or uint8. Elements that are not given are 0.
template <class T>
class Integers {
 public:
  explicit Integers(Ints shape, std::vector<T> given = {})
      : values(std::move(given)), shape_(std::move(shape)) {
    values.resize(std::accumulate(shape_.begin(), shape_.end(), size_t{1}, std::multiplies()));
    tensor_ = {values.data(),
               {kDLCPU, 0},
               static_cast<int32_t>(shape_.size()),
               {std::is_signed_v<T> ? kDLInt : kDLUInt, 8 * sizeof(T), 1},
               shape_.data(),
               nullptr,
               0};
  }
  Integers(const Integers&) = delete;

  operator const DLTensor*() const { return &tensor_; }

  std::vector<T> values;

 private:
  Ints shape_;
  DLTensor tensor_{};
};

using Indexes = Integers<int64_t>;
using Codes = Integers<uint8_t>;
using Bytes = std::vector<uint8_t>;

Values one_to(int64_t last) {
  Values values(last);
  std::iota(values.begin(), values.end(), 1);
  return values;
}

TEST(COperators, TokensGoToTheirSlotsInEachLayout) {
  const Floats key({3, 1, 4}, one_to(12));
  const Floats value({3, 1, 2}, {-1, -2, -3, -4, -5, -6});
  const Indexes slots({3}, {3, -1, 0});

  const Floats split_keys({2, 1, 2, 2, 2}, Values(16));
  const Floats split_values({2, 1, 2, 2}, Values(8));
  ASSERT_OK(pagedkv_ops_reshape_and_cache(key, value, split_keys, split_values, slots, nullptr,
                                          nullptr, nullptr, nullptr));
  EXPECT_EQ(split_keys.values(), (Values{9, 10, 0, 0, 11, 12, 0, 0, 0, 0, 1, 2, 0, 0, 3, 4}));
  EXPECT_EQ(split_values.values(), (Values{-5, 0, -6, 0, 0, -1, 0, -2}));

  const Floats keys({2, 2, 1, 4}, Values(16));
  const Floats values({2, 2, 1, 2}, Values(8));
  ASSERT_OK(pagedkv_ops_reshape_and_cache_flash(key, value, keys, values, slots, "auto", nullptr,
                                                nullptr, nullptr));
  EXPECT_EQ(keys.values(), (Values{9, 10, 11, 12, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4}));
  EXPECT_EQ(values.values(), (Values{-5, -6, 0, 0, 0, 0, -1, -2}));

  const Floats latents({2, 2, 3}, Values(12));
  ASSERT_OK(pagedkv_ops_concat_and_cache_mla(Floats({3, 2}, one_to(6)), Floats({3, 1}, {7, 8, 9}),
                                             latents, slots, nullptr, nullptr, nullptr));
  EXPECT_EQ(latents.values(), (Values{5, 6, 9, 0, 0, 0, 0, 0, 0, 1, 2, 7}));
}

TEST(COperators, EachScaleDividesItsOwnTensor) {
  // In E4M3, 0x38 is 1, and doubling adds 8. In E5M2, 0x3C is 1, and doubling adds 4.
  const Floats token({1, 2, 1}, {1, -2});
  const Indexes slot({1});
  const Floats half({}, {0.5});
  const Floats each_head({2}, {1, 4});
  Codes keys({1, 1, 2, 1});
  Codes values({1, 1, 2, 1});
  ASSERT_OK(pagedkv_ops_reshape_and_cache_flash(token, token, keys, values, slot, "fp8", half,
                                                each_head, nullptr));
  EXPECT_EQ(keys.values, (Bytes{0x40, 0xC8}));
  EXPECT_EQ(values.values, (Bytes{0x38, 0xB0}));

  Codes split_keys({1, 2, 1, 1, 1});
  Codes split_values({1, 2, 1, 1});
  ASSERT_OK(pagedkv_ops_reshape_and_cache(token, token, split_keys, split_values, slot, "fp8_e5m2",
                                          nullptr, half, nullptr));
  EXPECT_EQ(split_keys.values, (Bytes{0x3C, 0xC0}));
  EXPECT_EQ(split_values.values, (Bytes{0x40, 0xC4}));

  Codes latents({1, 1, 2});
  ASSERT_OK(pagedkv_ops_concat_and_cache_mla(Floats({1, 1}, {1}), Floats({1, 1}, {-2}), latents,
                                             slot, "fp8_e4m3", half, nullptr));
  EXPECT_EQ(latents.values, (Bytes{0x40, 0xC8}));
}

TEST(COperators, BlocksAreCopiedWithinAnyNumberOfCaches) {
  const Floats keys({3, 2}, one_to(6));
  const Floats values({3, 1}, {7, 8, 9});
  const std::array caches{keys.tensor, values.tensor};
  ASSERT_OK(pagedkv_ops_copy_blocks(caches.data(), 2, Indexes({1, 2}, {0, 2}), nullptr));
  ASSERT_OK(pagedkv_ops_copy_blocks(values, 1, Indexes({2}, {1, 0}), nullptr));
  ASSERT_OK(pagedkv_ops_copy_blocks(nullptr, 0, Indexes({2}, {0, 1}), nullptr));
  EXPECT_EQ(keys.values(), (Values{1, 2, 3, 4, 1, 2}));
  EXPECT_EQ(values.values(), (Values{8, 8, 7}));
}

TEST(COperators, BlocksAreSwappedByShapeOrBySize) {
  const Floats src({3, 2}, one_to(6));
  const Floats dst({2, 2}, Values(4));
  const Indexes pairs({2, 2}, {2, 0, 0, 1});
  ASSERT_OK(pagedkv_ops_swap_blocks(src, dst, 0, pairs, nullptr));
  EXPECT_EQ(dst.values(), (Values{5, 6, 1, 2}));
  ASSERT_OK(pagedkv_ops_swap_blocks(src, dst, sizeof(float), pairs, nullptr));
  EXPECT_EQ(dst.values(), (Values{3, 1, 1, 2}));
}

TEST(COperators, EveryOperatorRunsOnTheGivenExecutor) {
  int calls = 0;
  const pagedkv_executor_callbacks callbacks{
      sizeof callbacks, &calls,
      [](void* counter, int64_t count, pagedkv_task_fn task, void* context) {
        ++*static_cast<int*>(counter);
        for (int64_t i = count; i-- > 0;) task(context, i);
      },
      nullptr};
  Executor executor;
  ASSERT_OK(pagedkv_executor_create(&callbacks, executor.out()));
  auto options = sized<pagedkv_ops_options>();
  options.executor = executor;

  constexpr int64_t kWide = 1 << 17;  // Enough work to be worth threads.
  const Values rows = one_to(2 * kWide);
  const Floats tokens({2, 1, kWide}, rows);
  const Floats flat({2, kWide}, rows);
  const Indexes slots({2}, {0, 1});
  const Indexes pairs({2, 2}, {0, 2, 1, 3});
  const auto expect_threads = [&](pagedkv_status status, const Floats& written, int64_t first) {
    EXPECT_OK(status);
    EXPECT_GT(std::exchange(calls, 0), 0);
    const Values found = written.values();
    EXPECT_TRUE(agree(std::span(found).subspan(first, rows.size()), rows));
  };
  const Floats keys({4, 1, 1, kWide});
  const Floats values({4, 1, 1, kWide});
  expect_threads(pagedkv_ops_reshape_and_cache_flash(tokens, tokens, keys, values, slots, nullptr,
                                                     nullptr, nullptr, &options),
                 keys, 0);
  expect_threads(pagedkv_ops_copy_blocks(keys, 1, pairs, &options), keys, 2 * kWide);
  const Floats split({2, 1, 1, 1, kWide});
  expect_threads(pagedkv_ops_reshape_and_cache(tokens, tokens, split, Floats({2, 1, kWide, 1}),
                                               slots, nullptr, nullptr, nullptr, &options),
                 split, 0);
  const Floats latents({2, 1, kWide});
  expect_threads(pagedkv_ops_concat_and_cache_mla(flat, Floats({2, 0}), latents, slots, nullptr,
                                                  nullptr, &options),
                 latents, 0);
  for (const int64_t size : {int64_t{0}, 4 * kWide}) {
    const Floats dst({4, kWide});
    expect_threads(pagedkv_ops_swap_blocks(flat, dst, size, pairs, &options), dst, 2 * kWide);
  }
}

TEST(COperators, BadArgumentsAreNamedAndWriteNothing) {
  const Floats cache({2, 1, 2}, one_to(4));
  const Floats part({2, 1}, {8, 9});
  const Indexes pair({2}, {0, 1});
  const auto concat = [&](const DLTensor* slots, const char* format = nullptr,
                          const pagedkv_ops_options* options = nullptr) {
    return pagedkv_ops_concat_and_cache_mla(part, part, cache, slots, format, nullptr, options);
  };
  EXPECT_TRUE(fails(concat(Indexes({2}, {0, 2})), "concat_and_cache_mla: slot_mapping[1] is 2"));
  EXPECT_TRUE(fails(concat(nullptr), "pagedkv_ops_concat_and_cache_mla: slot_mapping is NULL"));
  EXPECT_TRUE(fails(concat(pair, ""), "kv_cache_dtype is ''"));
  const pagedkv_ops_options unsized{};
  EXPECT_TRUE(fails(concat(pair, nullptr, &unsized), "struct_size of options is 0"));
  EXPECT_TRUE(fails(pagedkv_ops_reshape_and_cache(cache, cache, cache, nullptr, pair, nullptr,
                                                  nullptr, nullptr, nullptr),
                    "pagedkv_ops_reshape_and_cache: value_cache is NULL"));
  EXPECT_TRUE(fails(pagedkv_ops_copy_blocks(nullptr, 1, pair, nullptr), "caches is NULL"));
  EXPECT_TRUE(fails(pagedkv_ops_copy_blocks(cache, -1, pair, nullptr), "count of caches is -1"));
  EXPECT_TRUE(fails(pagedkv_ops_copy_blocks(cache, 1, Indexes({4}, {0, 1, 0, 2}), nullptr),
                    "block_mapping[1] has destination 2, but caches[0] has 2 blocks"));
  EXPECT_TRUE(
      fails(pagedkv_ops_swap_blocks(part, cache, -4, pair, nullptr), "block_size_in_bytes is -4"));
  EXPECT_TRUE(
      fails(pagedkv_ops_swap_blocks(part, cache, 0, pair, nullptr), "dst has blocks of 8 bytes"));
  EXPECT_EQ(cache.values(), one_to(4));
}

TEST(COperators, SynchronizeTakesTheHostAndRefusesDevicesThatAreNotThere) {
  EXPECT_OK(pagedkv_ops_synchronize({kDLCPU, 0}, nullptr));
  EXPECT_OK(pagedkv_ops_synchronize({kDLCUDAHost, 0}, nullptr));
  EXPECT_TRUE(fails(pagedkv_ops_synchronize({kDLCUDA, 99}, nullptr), "cuda:99 cannot be used"));
  EXPECT_TRUE(fails(pagedkv_ops_synchronize({kDLMetal, 0}, nullptr), "device has device_type 8"));
}

using Plan = Owner<pagedkv_ops_attention_plan, pagedkv_ops_attention_plan_destroy>;

/// The one query of a request with five keys, in blocks 2 and 0 of four slots.
Plan plan_five_keys(const pagedkv_ops_plan_options* options = nullptr) {
  Plan plan;
  EXPECT_OK(pagedkv_ops_plan_attention(Indexes({2}, {0, 1}), Indexes({1}, {5}),
                                       Indexes({1, 2}, {2, 0}), 4, options, plan.out()));
  return plan;
}

TEST(COperators, AttentionReadsWhatWasWrittenInEitherForm) {
  const Ints ids = count_up(0, 5);
  const Floats k({5, 1, kDim}, keys_of(ids));
  const Floats v({5, 1, kDim}, values_of(ids));
  const Indexes slots({5}, {8, 9, 10, 11, 0});
  const Floats keys({3, 4, 1, kDim});
  const Floats values({3, 4, 1, kDim});
  ASSERT_OK(pagedkv_ops_reshape_and_cache_flash(k, v, keys, values, slots, nullptr, nullptr,
                                                nullptr, nullptr));
  const pagedkv_layer layer = plain_layer();
  int64_t bytes = 0;
  ASSERT_OK(pagedkv_ops_packed_bytes(&layer, 4, &bytes));
  EXPECT_EQ(bytes, 4 * 2 * kDim * 4);
  const Codes pool({3, bytes});
  ASSERT_OK(pagedkv_ops_write_packed(&layer, k, v, pool, slots, nullptr));

  const Floats q({1, 1, kDim}, rows_of({9}, 7));
  const Floats sink({1}, {0.5});
  const auto expect_sees = [&](const Ints& seen, const pagedkv_ops_plan_options& options) {
    const Plan plan = plan_five_keys(&options);
    const Attention expected =
        attend_plainly(q.values(), keys_of(seen), values_of(seen), 2, 3, 0.5);
    for (const bool packed : {false, true}) {
      const Floats out({1, 1, kDim});
      const Floats lse({1, 1});
      auto with = sized<pagedkv_ops_attention_options>();
      with.scale = 2;
      with.softcap = 3;
      with.sink_logits = sink;
      with.lse = lse;
      ASSERT_OK(packed ? pagedkv_ops_packed_attention(plan, &layer, q, pool, out, &with, nullptr)
                       : pagedkv_ops_paged_attention(plan, q, keys, values, out, &with, nullptr,
                                                     nullptr, nullptr, nullptr));
      EXPECT_TRUE(agree(out.values(), expected.out, kFloat32Sums));
      EXPECT_TRUE(agree(lse.values(), Values{expected.lse}, kFloat32Sums));
    }
  };
  const auto usual = sized<pagedkv_ops_plan_options>();
  expect_sees(ids, usual);
  auto windowed = usual;
  windowed.window = 2;
  expect_sees({3, 4}, windowed);
  auto chunked = usual;
  chunked.chunk = 2;
  expect_sees({4}, chunked);
  const Indexes starts({2}, {0, 2});
  const Indexes ranges({2, 2}, {0, 1, 2, 4});
  auto listed = usual;
  listed.visible_starts = starts;
  listed.visible_ranges = ranges;
  expect_sees({0, 2, 3}, listed);
}

TEST(COperators, AlibiWeighsKeysOnBothSidesOfAQuery) {
  // The queries are 0, and a slope of ln 2 halves a weight with each position.
  Plan plan;
  auto options = sized<pagedkv_ops_plan_options>();
  options.non_causal = 1;
  ASSERT_OK(pagedkv_ops_plan_attention(Indexes({2}, {0, 2}), Indexes({1}, {2}), Indexes({1, 1}), 2,
                                       &options, plan.out()));
  int64_t tokens = 0;
  ASSERT_OK(pagedkv_ops_attention_plan_tokens(plan, &tokens));
  EXPECT_EQ(tokens, 2);
  EXPECT_TRUE(fails(pagedkv_ops_attention_plan_tokens(plan, nullptr), "tokens is NULL"));
  const Floats cache({1, 2, 1, 1}, {3, 6});
  const Floats slope({1}, {std::numbers::ln2});
  auto with = sized<pagedkv_ops_attention_options>();
  with.alibi_slopes = slope;
  const Floats out({2, 1, 1});
  ASSERT_OK(pagedkv_ops_paged_attention(plan, Floats({2, 1, 1}, {0, 0}), cache, cache, out, &with,
                                        nullptr, nullptr, nullptr, nullptr));
  EXPECT_TRUE(agree(out.values(), Values{4, 5}, kFloat32Sums));
}

TEST(COperators, ARefillMovesAPlanToAnotherBatch) {
  auto options = sized<pagedkv_ops_plan_options>();
  options.max_tokens = 1;
  options.max_blocks = 2;
  const Plan plan = plan_five_keys(&options);
  const auto refill = [&](int64_t length) {
    return pagedkv_ops_attention_plan_refill(plan, Indexes({2}, {0, 1}), Indexes({1}, {length}),
                                             Indexes({1, 3}), nullptr);
  };
  ASSERT_OK(refill(2));
  EXPECT_TRUE(fails(refill(9), "cover 3 blocks in all, but max_blocks is 2"));
  const Floats cache({1, 4, 1, 1}, {3, 5, 9, 9});
  const Floats out({1, 1, 1});
  ASSERT_OK(pagedkv_ops_paged_attention(plan, Floats({1, 1, 1}, {0}), cache, cache, out, nullptr,
                                        nullptr, nullptr, nullptr, nullptr));
  EXPECT_TRUE(agree(out.values(), Values{4}, kFloat32Sums));
}

TEST(COperators, AttentionNamesWhatIsMissing) {
  const Floats q({1, 1, kDim});
  const Floats cache({2, 4, 1, kDim});
  const auto attend = [&](const pagedkv_ops_attention_plan* plan) {
    return pagedkv_ops_paged_attention(plan, q, cache, cache, q, nullptr, nullptr, nullptr, nullptr,
                                       nullptr);
  };
  EXPECT_TRUE(fails(attend(nullptr), "plan is NULL"));
  EXPECT_TRUE(fails(attend(plan_five_keys()), "block_tables[0, 0] is 2, but key_cache has 2"));
  int64_t bytes = 0;
  EXPECT_TRUE(fails(pagedkv_ops_packed_bytes(nullptr, 4, &bytes), "layer is NULL"));
  const Indexes one({1});
  auto half = sized<pagedkv_ops_plan_options>();
  half.visible_starts = one;
  Plan plan;
  EXPECT_TRUE(fails(pagedkv_ops_plan_attention(one, one, one, 4, &half, plan.out()),
                    "visible_ranges is NULL"));
}

}  // namespace
}  // namespace pagedkv::test::c
