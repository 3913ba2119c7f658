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
          {.kv_heads = 8, .heads_per_kv = 4, .max_rows = 16, .narrow_places = 8 * kPlaces}};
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

}  // namespace
}  // namespace pagedkv::test
