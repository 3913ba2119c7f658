// What concerns the CPU's kernels alone.
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <utility>

#include "kernels/kernels.h"

namespace pagedkv::test {
namespace {

TEST_P(Kernels, AnUnknownTargetIsRefused) {
  setenv("PAGEDKV_CPU_TARGET", "abacus", 1);
  EXPECT_THROW(static_cast<void>(build_info()), InvalidArgument);
  EXPECT_THROW(Cache(one_layer({1, 1, 8, Format::kFloat16})), InvalidArgument);
  unsetenv("PAGEDKV_CPU_TARGET");
}

TEST_P(Kernels, ThePortableTargetIsTheBaselineOfEveryCpu) {
  setenv("PAGEDKV_CPU_TARGET", "portable", 1);
  const BuildInfo info = build_info();
  EXPECT_EQ(info.cpu_target, info.cpu_targets.back());
  unsetenv("PAGEDKV_CPU_TARGET");
}

TEST_P(Kernels, StridesBeyond32Bits) {
  constexpr int64_t kStride = (int64_t{1} << 32) + 64;
  constexpr size_t kBytes = 2 * (kStride + 64);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  auto* bytes = static_cast<std::byte*>(memory);
  // Each token is q, k, v and the output, one number each. Zero queries weigh both keys alike.
  const auto field = [&](int64_t index) {
    return MutableTensorView(bytes + 2 * index, DType::kFloat16, {2, 1, 1}, {kStride, 1, 1});
  };
  encode(DType::kFloat16, 1, bytes + 4);
  encode(DType::kFloat16, 5, bytes + 2 * kStride + 4);
  Cache cache(one_layer({1, 1, 1, Format::kFloat16}));
  Sequence sequence = cache.sequence();
  cache.step(std::array{Append{&sequence, 2}}).attend(0, field(0), field(1), field(2), field(3));
  EXPECT_EQ(decode(DType::kFloat16, bytes + 6), 1);
  EXPECT_EQ(decode(DType::kFloat16, bytes + 2 * kStride + 6), 3);
  munmap(memory, kBytes);
}

class Backwards : public Executor {
 public:
  void parallel_for(size_t count, const std::function<void(size_t)>& task) override {
    if (count > 1) ++splits;
    while (count > 0) task(--count);
  }

  std::atomic<int> splits = 0;
};

Values results_with(int64_t threads, std::shared_ptr<Executor> executor) {
  CacheOptions options = one_layer({4, 2, 8, Format::kFloat16});
  options.threads = threads;
  options.executor = std::move(executor);
  Harness harness(options);
  Twin parent = harness.filled(4200);
  Twin child = parent.fork(3000);
  Twin fresh = harness.sequence();
  Values all;
  for (const Batch& batch :
       {Batch{{&parent, 1}}, Batch{{&child, 2}, {&fresh, 150}, {&parent, 1}}}) {
    const Attention result = harness.run(batch)[0];
    all.insert(all.end(), result.out.begin(), result.out.end());
    all.insert(all.end(), result.lse.begin(), result.lse.end());
  }
  return all;
}

TEST_P(Kernels, TheSameBitsOnAnyThreadsInAnyOrder) {
  const Values alone = results_with(1, nullptr);
  EXPECT_TRUE(agree(results_with(2, nullptr), alone));
  EXPECT_TRUE(agree(results_with(5, nullptr), alone));
  const auto host = std::make_shared<Backwards>();
  EXPECT_TRUE(agree(results_with(0, host), alone));
  EXPECT_GT(host->splits, 0);
}

}  // namespace
}  // namespace pagedkv::test
