// Decoding on the CPU, where a task takes several heads in turn and stores the new row itself.
#include <array>
#include <cmath>
#include <limits>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "kernels/kernels.h"

namespace pagedkv::test {
namespace {

/// Its one thread takes every share, so on any machine they soon hold several heads.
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

TEST_P(Kernels, AnInfiniteValueChangesNoBitOfAnotherHead) {
  constexpr int64_t kHeads = 7;
  constexpr int64_t kDim = 32;
  constexpr int64_t kPast = 100;
  constexpr int64_t kNew = 8;
  CacheOptions options = one_layer({kHeads, kHeads, kDim, Format::kFloat16}, 32);
  options.executor = std::make_shared<OneByOne>();
  Cache cache(options);
  Sequence sequence = cache.sequence();
  std::vector<float> rows(kPast * kHeads * kDim);
  std::mt19937 random(1);
  for (float& x : rows) x = std::normal_distribution<float>()(random);
  const auto view = [](std::vector<float>& floats, int64_t tokens) {
    return MutableTensorView(floats.data(), DType::kFloat32, {tokens, kHeads, kDim});
  };
  Step prompt = cache.step(std::array{Append{&sequence, kPast}});
  prompt.write(0, view(rows, kPast), view(rows, kPast));
  prompt.commit();
  const auto draft = [&](std::vector<float> values) {
    std::vector<float> out(kNew * kHeads * kDim);
    cache.step(std::array{Append{&sequence, kNew}})
        .attend(0, view(rows, kNew), view(rows, kNew), view(values, kNew), view(out, kNew));
    return out;
  };

  const std::vector<float> clean = draft(rows);
  for (int64_t bad = 0; bad < kHeads; ++bad) {
    const int64_t place = ((kNew - 1) * kHeads + bad) * kDim;
    std::vector<float> values = rows;
    values[place] = std::numeric_limits<float>::infinity();
    const std::vector<float> out = draft(values);
    EXPECT_FALSE(std::isfinite(out[place]));
    for (int64_t i = 0; i < std::ssize(out); ++i) {
      if (i / kDim % kHeads != bad) {
        ASSERT_EQ(out[i], clean[i]) << "at " << i << ", with an infinity in head " << bad;
      } else if (i < place) {
        ASSERT_NEAR(out[i], clean[i], 1e-5);
      }
    }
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
