#include "kernels/kernels.h"

namespace pagedkv::test {

void Kernels::SetUp() { previous_ = choose_kernels(GetParam()); }

void Kernels::TearDown() { choose_kernels(previous_); }

INSTANTIATE_TEST_SUITE_P(On, Kernels, testing::ValuesIn(kernel_sets()),
                         [](const auto& set) { return set.param; });

void exercise(const CacheOptions& options, const Calls& calls) {
  Harness harness(options, calls);
  Twin first = harness.sequence();
  harness.run({{&first, 21}});
  Twin second = first.fork(first.real.rewind_point(18));
  Twin third = harness.sequence();
  harness.run({{&first, 1}, {&third, 2}, {&second, 17}});
  harness.run({{&second, 1}, {&first, 1}, {&third, 1}});
  harness.check(second);
}

void expect_refused(const std::vector<Layer>& layers, const std::string& word) {
  try {
    const Cache cache({.layers = layers, .memory = kMiB});
    ADD_FAILURE() << "a bad " << word << " was accepted";
  } catch (const InvalidArgument& error) {
    EXPECT_NE(std::string(error.what()).find(word), std::string::npos) << error.what();
  }
}

}  // namespace pagedkv::test
