// Decoding on the CPU, where a task takes several heads in turn and stores the new row itself.
#include <array>
#include <memory>
#include <utility>

#include "kernels/kernels.h"

namespace pagedkv::test {
namespace {

using testing::Message;

/// Its one thread takes every share, so they grow from a single head to the most.
class OneByOne : public Executor {
 public:
  void parallel_for(size_t count, const std::function<void(size_t)>& task) override {
    for (size_t i = 0; i < count; ++i) task(i);
  }
};

Values decoded(Format format, int64_t threads, std::shared_ptr<Executor> executor) {
  CacheOptions options = one_layer({22, 11, 32, format}, 32);
  options.threads = threads;
  options.executor = std::move(executor);
  Harness harness(options);
  Twin longer = harness.filled(300);
  Twin shorter = longer.fork(131);
  Values all;
  for (const Batch& batch : {Batch{{&longer, 1}}, Batch{{&shorter, 1}, {&longer, 1}}}) {
    const Attention result = harness.run(batch)[0];
    all.insert(all.end(), result.out.begin(), result.out.end());
  }
  return all;
}

TEST_P(Kernels, TheHeadsThatShareATaskChangeNoBit) {
  for (const Format format : {Format::kBFloat16, Format::kFloat8E4M3, Format::kInt4}) {
    SCOPED_TRACE(static_cast<int>(format));
    const Values alone = decoded(format, 0, std::make_shared<OneByOne>());
    EXPECT_TRUE(agree(decoded(format, 7, nullptr), alone));
  }
}

TEST_P(Kernels, AWindowMayStartAndEndAtAnySlotOfAPage) {
  for (const Format format : kFormats) {
    SCOPED_TRACE(static_cast<int>(format));
    Layer layer{.query_heads = 6, .kv_heads = 2, .head_dim = 32, .format = format, .window = 70};
    Harness harness(one_layer(layer, 32));
    Twin twin = harness.filled(69);
    for (int i = 0; i < 33; ++i) harness.run({{&twin, 1}});
    harness.check(twin);
  }
}

TEST_P(Kernels, ADecodedOutputMayOverwriteTheNewKeysOfAnotherHead) {
  constexpr int64_t kHeads = 2;
  const auto decode = [](bool in_place) {
    Cache cache(one_layer({kHeads, kHeads, 1, Format::kFloat16}, 32));
    Sequence sequence = cache.sequence();
    std::array<float, kHeads> query{};
    std::array<float, kHeads> rows{3, 5};
    std::array<float, kHeads> apart{};
    const auto view = [](float* first, int64_t stride) {
      return MutableTensorView(first, DType::kFloat32, {1, kHeads, 1}, {0, stride, 1});
    };
    float* out = in_place ? rows.data() : apart.data();
    Step step = cache.step(std::array{Append{&sequence, 1}});
    // The output of each head lies on the key and the value of the other.
    step.attend(0, view(query.data(), 1), view(&rows[1], -1), view(&rows[1], -1), view(out, 1));
    return std::pair(out[0], out[1]);
  };
  EXPECT_EQ(decode(false), std::pair(5.0F, 3.0F));
  EXPECT_EQ(decode(true), std::pair(5.0F, 3.0F));
}

}  // namespace
}  // namespace pagedkv::test
