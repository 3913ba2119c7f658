// Layers, tensors and steps through the C interface.
#include <pagedkv/ops_c.h>

#include <array>
#include <cmath>
#include <cstring>

#include "c/fixtures.h"

namespace pagedkv::test::c {
namespace {

Values part(const Values& values, int64_t start, int64_t count) {
  return {values.begin() + start, values.begin() + start + count};
}

Values last_row(const Values& values) { return part(values, std::ssize(values) - kDim, kDim); }

TEST(CAttention, GroupedHeadsWithEveryOption) {
  constexpr int64_t kTokens = 7;
  constexpr int64_t kWindow = 5;
  constexpr int64_t kValueDim = 3;
  pagedkv_layer layer = plain_layer();
  layer.query_heads = 2;
  layer.value_dim = kValueDim;
  layer.window = kWindow;
  const Cache cache = make_cache({layer});
  Random random(1);
  const Floats q({kTokens, 2, kDim}, random.values(kTokens * 2 * kDim));
  const Floats k({kTokens, 1, kDim}, random.values(kTokens * kDim));
  const Floats v({kTokens, 1, kValueDim}, random.values(kTokens * kValueDim));
  const Floats sinks({2}, {0.5, -1});
  const Floats out({kTokens, 2, kValueDim});
  const Floats lse({kTokens, 2});
  const pagedkv_attend_options options{sizeof options, 0.75F, 1.5F, sinks, lse, nullptr, 0};
  ASSERT_OK(pagedkv_step_attend(make_step(cache, make_sequence(cache), kTokens), 0, q, k, v, out,
                                &options));
  for (int64_t row = 0; row < kTokens * 2; ++row) {
    const int64_t seen = std::min(row / 2 + 1, kWindow);
    const int64_t first = row / 2 + 1 - seen;
    const Attention expected = attend_plainly(
        part(q.values(), row * kDim, kDim), part(k.values(), first * kDim, seen * kDim),
        part(v.values(), first * kValueDim, seen * kValueDim), 0.75, 1.5, sinks.values()[row % 2]);
    EXPECT_TRUE(agree(part(out.values(), row * kValueDim, kValueDim), expected.out, kFloat32Sums));
    EXPECT_NEAR(lse.values()[row], expected.lse, 1e-5);
  }
}

TEST(CAttention, ALatentLayerAndOneThatSharesIt) {
  pagedkv_layer latent = plain_layer();
  latent.latent = 1;
  latent.value_dim = 2;
  pagedkv_layer reader = latent;
  reader.has_shares = 1;
  const Cache cache = make_cache({latent, reader});
  const Step step = make_step(cache, make_sequence(cache), 2);
  const Values keys = keys_of({1, 2});
  const Floats out({2, 1, 2});
  ASSERT_OK(pagedkv_step_write(step, 0, Floats({2, 1, kDim}, keys), nullptr));
  ASSERT_OK(pagedkv_step_attend(step, 1, Floats({2, 1, kDim}, rows_of({1, 2}, 0)), nullptr, nullptr,
                                out, nullptr));
  const Attention expected = attend_plainly(
      rows_of({2}, 0), keys, {keys[0], keys[1], keys[kDim], keys[kDim + 1]}, 1 / std::sqrt(kDim));
  EXPECT_TRUE(agree(part(out.values(), 2, 2), expected.out, kFloat32Sums));
}

/// What a layer stores of `rows`, as keys and as values.
std::array<Values, 2> stored(const pagedkv_layer& layer, const Values& rows) {
  const Cache cache = make_cache({layer});
  const Sequence sequence = make_sequence(cache);
  const Ints shape{std::ssize(rows) / kDim, 1, kDim};
  const Step step = make_step(cache, sequence, shape[0]);
  EXPECT_OK(pagedkv_step_write(step, 0, Floats(shape, rows), Floats(shape, rows)));
  EXPECT_OK(pagedkv_step_commit(step, nullptr, 0));
  const Floats keys(shape);
  const Floats values(shape);
  EXPECT_OK(pagedkv_sequence_read(sequence, 0, 0, shape[0], keys, values, nullptr));
  return {keys.values(), values.values()};
}

TEST(CAttention, EachFormatRoundsAsItsNameSays) {
  // Integer codes cut [0, 15] into 255 or 15 steps.
  const std::pair<pagedkv_format, double> cases[] = {{PAGEDKV_FORMAT_FLOAT32, 1.4F},
                                                     {PAGEDKV_FORMAT_FLOAT16, 1.400390625},
                                                     {PAGEDKV_FORMAT_BFLOAT16, 1.3984375},
                                                     {PAGEDKV_FORMAT_FLOAT8_E4M3, 1.375},
                                                     {PAGEDKV_FORMAT_FLOAT8_E5M2, 1.5},
                                                     {PAGEDKV_FORMAT_INT8, 24.0 / 17},
                                                     {PAGEDKV_FORMAT_INT4, 1}};
  for (const auto& [format, expected] : cases) {
    pagedkv_layer layer = plain_layer();
    layer.format = format;
    const Values row{1.4, 0, 15, 0, 0, 0, 0, 0};
    EXPECT_NEAR(stored(layer, row)[1][0], expected, 1e-5) << format;
    layer.format = PAGEDKV_FORMAT_FLOAT32;
    layer.value_format = format;
    EXPECT_EQ(stored(layer, row)[0][0], 1.4F);
    EXPECT_NEAR(stored(layer, row)[1][0], expected, 1e-5) << format;
  }
  pagedkv_layer scaled = plain_layer();
  scaled.format = PAGEDKV_FORMAT_FLOAT8_E4M3;
  scaled.key_scale = 2;
  scaled.value_scale = 4;
  const auto [keys, values] = stored(scaled, Values(kDim, 1e6));
  EXPECT_EQ(keys[0], 448 * 2);
  EXPECT_EQ(values[0], 448 * 4);
}

TEST(CAttention, KeyCenterAndSpreadApplyBeforeRounding) {
  const std::vector<float> center(kDim, 1000);
  const std::vector<float> spread(kDim, 4);
  pagedkv_layer layer = plain_layer();
  layer.format = PAGEDKV_FORMAT_FLOAT8_E4M3;
  layer.key_center = center.data();
  layer.key_spread = spread.data();
  layer.key_center_count = layer.key_spread_count = kDim;
  EXPECT_EQ(stored(layer, Values(kDim, 1005.6))[0][0], 1000 + 4 * 1.375);
  EXPECT_EQ(stored(layer, Values(kDim, 1e6))[0][0], 1000 + 4 * 448);

  int64_t bytes = 0;
  layer.key_spread_count = 0;
  EXPECT_EQ(pagedkv_ops_packed_bytes(&layer, 1, &bytes), PAGEDKV_INVALID_ARGUMENT);
  EXPECT_STREQ(pagedkv_last_error(),
               "pagedkv_ops_packed_bytes: key_spread is given, but "
               "key_spread_count is 0; set both, or neither");
}

TEST(CAttention, AChunkHidesEarlierOnes) {
  pagedkv_layer layer = plain_layer();
  layer.chunk = 4;
  const Cache cache = make_cache({layer});
  const Sequence sequence = make_sequence(cache);
  append(cache, sequence, count_up(0, 6));
  EXPECT_TRUE(agree(append(cache, sequence, {6}), expected_output({4, 5, 6}), kFloat32Sums));
}

TEST(CAttention, ARangeSeesAheadUnlessTheCallIsCausalAndSlopesWeighDistance) {
  const Cache cache = make_cache();
  const Sequence sequence = make_sequence(cache);
  const pagedkv_range range{0, 2};
  auto tokens = sized<pagedkv_append>();
  tokens.sequence = sequence;
  tokens.count = 2;
  tokens.bidirectional = &range;
  Step step;
  EXPECT_TRUE(fails(pagedkv_cache_step(cache, &tokens, 1, nullptr, step.out()),
                    "bidirectional_count is 0"));
  tokens.bidirectional_count = 1;
  ASSERT_OK(pagedkv_cache_step(cache, &tokens, 1, nullptr, step.out()));

  // All scores are 0, so the first token's output is the weight that it gives the second.
  const Floats zeros({2, 1, kDim}, Values(2 * kDim, 0));
  Values second(2 * kDim, 1);
  std::fill_n(second.begin(), kDim, 0);
  const Floats values({2, 1, kDim}, second);
  const auto weight = [&](const DLTensor* slopes, int64_t ignore_range) {
    auto options = sized<pagedkv_attend_options>();
    options.alibi_slopes = slopes;
    options.ignore_bidirectional = ignore_range;
    const Floats out({2, 1, kDim});
    EXPECT_OK(pagedkv_step_attend(step, 0, zeros, zeros, values, out, &options));
    return out.values()[0];
  };
  EXPECT_NEAR(weight(nullptr, 0), 0.5, 1e-6);
  EXPECT_EQ(weight(nullptr, 1), 0);
  EXPECT_NEAR(weight(Floats({1}, {std::log(3.0)}), 0), 0.25, 1e-6);
  ASSERT_OK(pagedkv_step_commit(step, nullptr, 0));
  EXPECT_TRUE(fails(pagedkv_sequence_truncate(sequence, 1), "bidirectional range [0, 2)",
                    PAGEDKV_CANNOT_REWIND));
}

TEST(CAttention, RopeTurnsKeys) {
  const double given[] = {0.3, 0.7};
  const std::pair<pagedkv_rope, Values> cases[] = {
      {{sizeof(pagedkv_rope), 0, 0, nullptr, 0, 0, 0, 0}, {1, 0.1, 0.01, 0.001}},
      {{sizeof(pagedkv_rope), 100, 0.5, nullptr, 0, 4, 1, 0}, {0.5, 0.05}},
      {{sizeof(pagedkv_rope), 0, 0, given, 2, 0, 0, 0}, {0.3, 0.7}}};
  for (const auto& [rope, angles] : cases) {
    pagedkv_layer layer = plain_layer();
    layer.rope = &rope;
    Values expected = keys_of({1});  // At position 1.
    for (size_t i = 0; i < angles.size(); ++i) {
      double& x = expected[rope.interleaved ? 2 * i : i];
      double& y = expected[rope.interleaved ? 2 * i + 1 : i + angles.size()];
      const double turned = x * std::cos(angles[i]) - y * std::sin(angles[i]);
      y = x * std::sin(angles[i]) + y * std::cos(angles[i]);
      x = turned;
    }
    EXPECT_TRUE(agree(last_row(stored(layer, keys_of({0, 1}))[0]), expected, kFloat32Sums));
  }
}

TEST(CAttention, ByRankClosesTheGaps) {
  for (const int64_t by_rank : {0, 1}) {
    const pagedkv_rope rope{sizeof rope, 0, 0, nullptr, 0, 0, 0, by_rank};
    pagedkv_layer layer = plain_layer();
    layer.rope = &rope;
    const Cache cache = make_cache({layer});
    const Sequence slid = make_sequence(cache);
    ASSERT_OK(pagedkv_sequence_slide(slid, 3, 1));
    const Values dense = last_row(append(cache, make_sequence(cache), {0, 8, 9}));
    EXPECT_EQ(bool{agree(last_row(append(cache, slid, count_up(0, 10))), dense, kFloat32Sums)},
              by_rank == 1);
  }
}

TEST(CAttention, TensorsWithOffsetsStridesAndSixteenBits) {
  const Cache cache = make_cache();
  const Ints ids{1, 2, 3};
  Ints shape{3, 1, kDim};
  // Queries backwards from the last row, keys in pinned memory after an offset, values transposed.
  Floats q(shape, rows_of({3, 2, 1}, 0));
  Ints backwards{-kDim, 0, 1};
  q.tensor.strides = backwards.data();
  q.tensor.byte_offset = 2 * kDim * sizeof(float);
  Floats k({4, 1, kDim}, keys_of({9, 1, 2, 3}));
  k.tensor.shape = shape.data();
  k.tensor.byte_offset = kDim * sizeof(float);
  k.tensor.device.device_type = kDLCUDAHost;
  Values columns(3 * kDim);
  for (int64_t i = 0; i < 3 * kDim; ++i) columns[i % kDim * 3 + i / kDim] = values_of(ids)[i];
  Floats v(shape, columns);
  Ints transposed{1, 0, 3};
  v.tensor.strides = transposed.data();
  for (const auto& [code, dtype] :
       {std::pair{kDLFloat, DType::kFloat16}, {kDLBfloat, DType::kBFloat16}}) {
    alignas(2) std::byte halves[3][kDim][2];
    const DLTensor out{halves,       {kDLCPU, 0}, 3, {static_cast<uint8_t>(code), 16, 1},
                       shape.data(), nullptr,     0};
    ASSERT_OK(
        pagedkv_step_attend(make_step(cache, make_sequence(cache), 3), 0, q, k, v, &out, nullptr));
    Values last;
    for (const auto& half : halves[2]) last.push_back(decode(dtype, half));
    EXPECT_TRUE(agree(last, expected_output(ids), {1e-5, spacing(dtype)}));
  }
}

TEST(CStep, ATreeBesideAChainKeepsTheAcceptedPath) {
  const Cache cache = make_cache();
  const Sequence tree = make_sequence(cache);
  const Sequence chain = make_sequence(cache);
  append(cache, tree, {1, 2});
  const Ints ids{3, 4, 5, 6, 7};
  const Ints parents{-1, 0, 0, 2};
  const pagedkv_append batch[] = {
      {sizeof(pagedkv_append), tree, 4, ids.data(), parents.data(), nullptr, 0},
      {sizeof(pagedkv_append), chain, 1, nullptr, nullptr, nullptr, 0}};
  Step step;
  ASSERT_OK(pagedkv_cache_step(cache, batch, 2, nullptr, step.out()));
  Ints positions(5);
  int64_t count = 0;
  EXPECT_OK(pagedkv_step_positions(step, positions.data(), 5, &count));
  EXPECT_EQ(count, 5);
  EXPECT_EQ(positions, (Ints{2, 3, 3, 4, 0}));
  const Ints shape{5, 1, kDim};
  const Floats out(shape);
  ASSERT_OK(pagedkv_step_attend(step, 0, Floats(shape, rows_of(ids, 0)),
                                Floats(shape, keys_of(ids)), Floats(shape, values_of(ids)), out,
                                nullptr));
  EXPECT_TRUE(
      agree(part(out.values(), 3 * kDim, kDim), expected_output({1, 2, 3, 5, 6}), kFloat32Sums));
  EXPECT_TRUE(fails(pagedkv_step_commit(step, nullptr, 0), "branches"));
  const Ints path{0, 2};
  const pagedkv_accept accept[] = {{sizeof(pagedkv_accept), chain, nullptr, 0},
                                   {sizeof(pagedkv_accept), tree, path.data(), 2}};
  ASSERT_OK(pagedkv_step_commit(step, accept, 2));
  EXPECT_EQ(length(chain), 0);
  EXPECT_TRUE(agree(append(cache, tree, {8}), expected_output({1, 2, 3, 5, 8}), kFloat32Sums));
}

TEST(CStep, AbortingOrDestroyingLeavesNoTrace) {
  const Cache cache = make_cache();
  const Sequence sequence = make_sequence(cache);
  make_step(cache, sequence, 9).reset();
  const Step step = make_step(cache, sequence, 9);
  int32_t open = -1;
  EXPECT_OK(pagedkv_step_is_open(step, &open));
  EXPECT_EQ(open, 1);
  EXPECT_OK(pagedkv_step_abort(step));
  EXPECT_OK(pagedkv_step_is_open(step, &open));
  EXPECT_EQ(open, 0);
  EXPECT_TRUE(fails(pagedkv_step_commit(step, nullptr, 0), "ended"));
  EXPECT_EQ(length(sequence), 0);
  EXPECT_EQ(stats(cache).used_bytes, 0);
}

TEST(CStep, StatesFollowTheAcceptedToken) {
  const int64_t shape = 2;
  const float initial[] = {5, 6};
  const pagedkv_state state{sizeof state, &shape, 1, {}, initial, sizeof initial};
  auto options = sized<pagedkv_cache_options>();
  options.states = &state;
  options.state_count = 1;
  const Cache cache = make_cache({}, options);
  const Sequence sequence = make_sequence(cache);
  const pagedkv_append batch{sizeof batch, sequence, 3, nullptr, nullptr, nullptr, 0};
  const pagedkv_step_options per_token{sizeof per_token, nullptr, 1};
  Step step;
  ASSERT_OK(pagedkv_cache_step(cache, &batch, 1, &per_token, step.out()));
  const Floats before({1, 2});
  EXPECT_OK(pagedkv_step_state(step, 0, before));
  EXPECT_EQ(before.values(), (Values{5, 6}));
  EXPECT_OK(pagedkv_step_set_state(step, 0, Floats({3, 2}, {10, 11, 20, 21, 30, 31})));
  const Ints path{0, 1};
  const pagedkv_accept accept{sizeof accept, sequence, path.data(), 2};
  ASSERT_OK(pagedkv_step_commit(step, &accept, 1));
  EXPECT_OK(pagedkv_step_state(make_step(cache, sequence, 1), 0, before));
  EXPECT_EQ(before.values(), (Values{20, 21}));
}

TEST(CStep, ThePageTableLeadsToEachSequencesTokens) {
  auto options = sized<pagedkv_cache_options>();
  options.device = "external";
  options.memory = 10 * 4 * 2 * kDim * sizeof(float);
  const Cache cache = make_cache({plain_layer()}, options);
  int64_t pages = 0;
  ASSERT_OK(pagedkv_cache_page_count(cache, &pages));
  ASSERT_EQ(pages, 10);
  Ints pool(pages * 4, -1);
  // An engine that stores ids. Returns those that each sequence attends to.
  const auto run = [&](const std::vector<pagedkv_append>& batch, const Ints& ids) {
    Step step;
    EXPECT_OK(pagedkv_cache_step(cache, batch.data(), std::ssize(batch), nullptr, step.out()));
    auto table = sized<pagedkv_page_table>();
    auto again = table;
    EXPECT_OK(pagedkv_step_page_table(step, &table));
    EXPECT_OK(pagedkv_step_page_table(step, &again));
    EXPECT_OK(pagedkv_step_commit(step, nullptr, 0));
    EXPECT_TRUE(fails(pagedkv_step_page_table(step, &again), "ended"));
    for (int64_t i = 0; i < table.copy_count; ++i) {
      std::copy_n(&pool.at(table.copies[2 * i] * 4), 4, &pool.at(table.copies[2 * i + 1] * 4));
    }
    for (int64_t i = 0; i < table.slot_count; ++i) pool.at(table.slots[i]) = ids.at(i);
    std::vector<Ints> seen(table.sequence_count);
    for (int64_t i = 0; i < table.sequence_count; ++i) {
      for (int32_t j = table.indptr[i]; j < table.indptr[i + 1]; ++j) {
        const int32_t filled = j + 1 < table.indptr[i + 1] ? 4 : table.last_page_len[i];
        std::copy_n(&pool.at(table.indices[j] * 4), filled, std::back_inserter(seen[i]));
      }
    }
    return seen;
  };
  const Sequence first = make_sequence(cache);
  run({{sizeof(pagedkv_append), first, 6, nullptr, nullptr, nullptr, 0}}, count_up(0, 6));
  Sequence second;
  ASSERT_OK(pagedkv_sequence_fork(first, 5, second.out()));
  EXPECT_EQ(run({{sizeof(pagedkv_append), first, 1, nullptr, nullptr, nullptr, 0},
                 {sizeof(pagedkv_append), second, 2, nullptr, nullptr, nullptr, 0}},
                {6, 7, 8}),
            (std::vector<Ints>{count_up(0, 7), {0, 1, 2, 3, 4, 7, 8}}));
}

TEST(CMerge, PartsGiveTheWhole) {
  const auto over = [](const Ints& ids) {
    return attend_plainly(rows_of({0}, 0), keys_of(ids), values_of(ids), 1);
  };
  const Floats left({1, 1, kDim}, over({1, 2}).out);
  const Floats right({1, 1, kDim}, over({3, 4, 5}).out);
  const Floats left_lse({1, 1}, {over({1, 2}).lse});
  const Floats right_lse({1, 1}, {over({3, 4, 5}).lse});
  const DLTensor outs[] = {left.tensor, right.tensor};
  const DLTensor lses[] = {left_lse.tensor, right_lse.tensor};
  const Floats out({1, 1, kDim});
  const Floats lse({1, 1});
  ASSERT_OK(pagedkv_merge_states(outs, lses, 2, out, lse, nullptr));
  EXPECT_TRUE(agree(out.values(), over(count_up(1, 6)).out, kFloat32Sums));
  EXPECT_NEAR(lse.values()[0], over(count_up(1, 6)).lse, 1e-5);
}

}  // namespace
}  // namespace pagedkv::test::c
