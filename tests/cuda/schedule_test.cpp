// How a plan is cut into CUDA blocks, which no public call shows.
#include "backend/cuda/attention/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "plan/builder.h"
#include "support/numbers.h"

namespace pagedkv::test {
namespace {

constexpr int kPlaces = 33;  // For jobs. Each takes a block for each of eight KV heads.

cuda::Schedule decode(const std::vector<int64_t>& lengths) {
  PlanBuilder builder(32);
  int64_t pages = 0;
  for (const int64_t length : lengths) {
    const int64_t position = length - 1;
    builder.add({length, {&position, 1}, [&](int64_t) { return pages++; }});
  }
  return {std::move(builder).finish(),
          {.kv_heads = 8, .heads_per_kv = 4, .max_rows = 16, .narrow_places = 8 * kPlaces},
          INT64_MAX};
}

/// The share of the time that places are busy, if each job takes the first one that is free.
double utilisation(const std::vector<int64_t>& lengths) {
  std::array<int64_t, kPlaces> ends{};
  for (const cuda::Job& job : decode(lengths).jobs) *std::ranges::min_element(ends) += job.keys;
  return std::accumulate(lengths.begin(), lengths.end(), 0.0) /
         static_cast<double>(std::ranges::max(ends) * kPlaces);
}

TEST(CudaSchedule, KeepsTheGpuBusyWhateverTheBatch) {
  for (size_t batch = 1; batch <= 140; ++batch) {
    std::vector<int64_t> lengths(batch, 16384);
    EXPECT_GT(utilisation(lengths), 0.7) << batch;
    lengths[0] = 500000;
    EXPECT_GT(utilisation(lengths), 0.7) << batch << ", with one long context";
  }
}

TEST(CudaSchedule, CutsOnlyTheJobsOfAnUnevenLastWave) {
  EXPECT_EQ(decode(std::vector<int64_t>(size_t{2} * kPlaces, 8192)).merges.size(), 0);
  EXPECT_EQ(decode(std::vector<int64_t>(kPlaces + 2, 8192)).merges.size(), 2);
}

/// Requests of all sizes, many of which begin with the pages of an earlier one.
std::pair<AttentionPlan, PlanCapacity> random_plan(Random& random) {
  constexpr int64_t kPageSize = 64;
  PlanBuilder builder(kPageSize);
  std::vector<std::vector<int64_t>> tables(1);
  const int64_t longest = int64_t{40} << random.between(0, 9);
  const int64_t most_new = random.one_in(2) ? 1 : 80;
  int64_t tokens = 0;
  int64_t pages = 0;
  for (int64_t left = random.between(1, 1 << random.between(0, 8)); left > 0; --left) {
    std::vector<int64_t> positions(random.between(1, most_new));
    std::iota(positions.begin(), positions.end(), random.between(0, longest));
    std::vector<int64_t> table = tables[random.between(0, std::ssize(tables) - 1)];
    table.resize(std::min(random.between(0, std::ssize(table)), positions.front() / kPageSize));
    while (std::ssize(table) * kPageSize <= positions.back())
      table.push_back(pages + std::ssize(table));
    builder.add({positions.back() + 1, positions, [&](int64_t index) { return table[index]; }});
    tokens += std::ssize(positions);
    pages += std::ssize(tables.emplace_back(table));
  }
  const PlanCapacity capacity = builder.capacity(tokens, pages);
  return {std::move(builder).finish(capacity.shared_tokens), capacity};
}

cuda::JobShape random_shape(Random& random) {
  const auto between = [&](int64_t low, int64_t high) {
    return static_cast<int32_t>(random.between(low, high));
  };
  return {.kv_heads = between(1, 8),
          .heads_per_kv = between(1, 1 << between(0, 7)),
          .max_rows = 16 << between(0, 3),
          .narrow_places = between(1, 400),
          .wide_places = between(1, 200)};
}

TEST(CudaSchedule, FitsWhatAPlanOfFixedCapacityReserves) {
  Random random(1);
  for (int turn = 0; turn < 200; ++turn) {
    SCOPED_TRACE(turn);
    const auto [plan, capacity] = random_plan(random);
    const cuda::JobShape shape = random_shape(random);
    const cuda::Schedule schedule(plan, shape, INT64_MAX);
    const cuda::ScheduleCapacity most(capacity, shape);
    EXPECT_LE(std::ssize(plan.spans), capacity.spans);
    EXPECT_LE(std::ssize(schedule.jobs), most.jobs);
    EXPECT_LE(std::ssize(schedule.entries), most.entries);
    EXPECT_LE(schedule.part_count, most.parts);
  }
}

TEST(CudaSchedule, TakesSeveralRoundsRatherThanMoreMemory) {
  Random random(2);
  int several = 0;
  for (int turn = 0; turn < 100; ++turn) {
    SCOPED_TRACE(turn);
    const AttentionPlan plan = random_plan(random).first;
    cuda::JobShape shape = random_shape(random);
    shape.narrow_places = 8 * shape.blocks_per_job();
    shape.wide_places = 2 * shape.blocks_per_job();
    const cuda::Schedule schedule(plan, shape, shape.reserved_parts());
    EXPECT_LE(schedule.part_count, shape.reserved_parts());
    several += schedule.rounds.size() > 1 ? 1 : 0;
  }
  EXPECT_GT(several, 10);
}

}  // namespace
}  // namespace pagedkv::test
