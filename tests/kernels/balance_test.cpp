// How evenly a step's tasks would spread over many more threads than a test machine has.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "backend/cpu/attention/shares.h"
#include "plan/builder.h"

namespace pagedkv {
namespace {

constexpr int64_t kKvHeads = 8;
constexpr int64_t kHeadsPerKv = 4;
constexpr int64_t kPageSize = 32;
constexpr int64_t kThreads = 64;

AttentionPlan causal_plan(int64_t sequences, int64_t past, int64_t fresh) {
  AttentionPlan plan;
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    Pass pass{.first_span = plan.spans.size(), .first_token = plan.tokens.size()};
    for (int64_t at = 0; at < past + fresh; at += kPageSize, ++pass.span_count) {
      const auto count = static_cast<int32_t>(std::min(kPageSize, past + fresh - at));
      plan.spans.push_back({.position = at, .count = count});
    }
    for (int64_t at = past; at < past + fresh; ++at, ++pass.token_count) {
      plan.tokens.push_back(static_cast<int32_t>(plan.queries.size()));
      plan.queries.push_back({.position = at, .last_visible = at});
    }
    plan.passes.push_back(pass);
  }
  return plan;
}

/// The mean load over the greatest, when each task goes to the first of 64 threads to be free.
/// Load is counted here, as the query-key pairs that a task must compute.
double balance(int64_t sequences, int64_t past, int64_t fresh) {
  const AttentionPlan plan = causal_plan(sequences, past, fresh);
  std::array<int64_t, kThreads> loads{};
  int64_t total = 0;
  const cpu::Schedule schedule(plan, kKvHeads, kHeadsPerKv, {.in_turn = 32});
  cpu::ShareQueue queue(schedule, kThreads);
  std::array<cpu::Share, kThreads> shares{};
  while (true) {
    const auto thread = std::ranges::min_element(loads) - loads.begin();
    const cpu::Share& share = shares[thread] = queue.claim(shares[thread]);
    if (share.job == nullptr) break;
    const cpu::Job& job = *share.job;
    int64_t pairs = 0;
    for (const int32_t token : job.tokens) {
      for (const Span& span : job.spans) {
        const int64_t reach = plan.queries[token].position + 1 - span.position;
        pairs += std::clamp<int64_t>(reach, 0, span.count);
      }
    }
    loads[thread] += pairs * share.heads.count;
    total += pairs * share.heads.count;
  }
  EXPECT_EQ(total, sequences * kKvHeads * (fresh * past + fresh * (fresh + 1) / 2));
  const double share = static_cast<double>(total) / static_cast<double>(loads.size()) /
                       static_cast<double>(std::ranges::max(loads));
  testing::Test::RecordProperty("balance", testing::PrintToString(share));
  return share;
}

TEST(Balance, OneLongDecode) { EXPECT_GT(balance(1, 16384, 1), 0.9); }
TEST(Balance, ManyShortDecodes) { EXPECT_GT(balance(16, 2048, 1), 0.9); }
TEST(Balance, CausalPrefill) { EXPECT_GT(balance(1, 0, 2048), 0.9); }
TEST(Balance, ChunkOntoALongContext) { EXPECT_GT(balance(1, 8192, 512), 0.9); }

TEST(Jobs, OfStreamedKeysStayShortInALargeBatch) {
  const AttentionPlan plan = causal_plan(128, 32767, 1);
  const cpu::Schedule schedule(plan, kKvHeads, kHeadsPerKv, {.together = 32});
  EXPECT_EQ(schedule.jobs.size(), 128 * 4);
  for (const cpu::Job& job : schedule.jobs) ASSERT_EQ(job.keys, 8192);
}

/// The heads of each share, when two threads claim them by turns.
std::vector<int64_t> shares_of_two(int64_t past, int64_t machine_threads) {
  const AttentionPlan plan = causal_plan(1, past, 1);
  const cpu::Schedule schedule(plan, kKvHeads, kHeadsPerKv, {.in_turn = 32});
  cpu::ShareQueue queue(schedule, machine_threads);
  std::array<cpu::Share, 2> shares{};
  std::vector<int64_t> heads;
  for (size_t i = 0; (shares[i] = queue.claim(shares[i])).job != nullptr; i ^= 1) {
    heads.push_back(shares[i].heads.count);
  }
  return heads;
}

TEST(Shares, ShrinkTowardsTheEnd) {
  EXPECT_EQ(shares_of_two(4095, 2), (std::vector<int64_t>{8, 8, 8, 4, 2, 1, 1}));
}
TEST(Shares, GrowWhenFewOfAMachinesThreadsTakePart) {
  EXPECT_EQ(shares_of_two(4095, 64), (std::vector<int64_t>{1, 1, 2, 2, 2, 4, 4, 8, 4, 2, 1, 1}));
}
TEST(Shares, OfAShortContextAreEven) {
  EXPECT_EQ(shares_of_two(130, 2), (std::vector<int64_t>{4, 4}));
}

TEST(Balance, TheWorkOfAStarGrowsWithItsNodes) {
  const auto cost = [](int64_t nodes) {
    std::vector<int64_t> parents(nodes, 0);
    std::vector<int64_t> positions(nodes, 1);
    parents[0] = -1;
    positions[0] = 0;
    PlanBuilder builder(kPageSize);
    builder.add({nodes, positions, [](int64_t index) { return index; }, parents});
    const AttentionPlan plan = std::move(builder).finish();
    return cpu::Schedule(plan, kKvHeads, kHeadsPerKv).cost;
  };
  EXPECT_LE(cost(20'000), 11 * cost(2'000));
}

}  // namespace
}  // namespace pagedkv
