// Keys that are stored as (key - center) / spread.
#include <array>
#include <cmath>
#include <limits>

#include "kernels/kernels.h"

namespace pagedkv::test {
namespace {

TEST_P(Kernels, KeyCenterAndSpreadAreUndone) {
  for (const Format format : kCompressed) {
    for (const int64_t dim : {21, 64}) {
      SCOPED_TRACE(Message() << static_cast<int>(format) << ", " << dim);
      Layer layer = normalized({4, 2, dim, format});
      if (has_float8_codes(format)) layer.key_scale = 0.37F;
      exercise(one_layer(layer));
    }
  }
}

TEST_P(Kernels, KeyCenterAndSpreadWorkAlone) {
  for (const auto left_out : {&Layer::key_center, &Layer::key_spread}) {
    Layer layer = normalized({2, 2, 32, Format::kInt8});
    (layer.*left_out).clear();
    exercise(one_layer(layer, 7));
  }
}

TEST_P(Kernels, TheKeyCenterReachesSoftcapsSinkLogitsAndLatentValues) {
  for (const Format format : {Format::kFloat8E4M3, Format::kInt8}) {
    for (const bool latent : {false, true}) {
      SCOPED_TRACE(Message() << static_cast<int>(format) << ", latent " << latent);
      Layer layer{4, 2, 48, format, 32};
      layer.latent = latent;
      layer.rope = Rope{};
      const CacheOptions options = one_layer(normalized(layer));
      exercise(options, {.scoring = {.softcap = 1.5F}});
      exercise(options, {.scoring = {.sink_logits = {1, -2, 3, 0.5}}});
    }
  }
}

TEST_P(Kernels, TheKeyCenterFollowsAQueryThatTurnsByRank) {
  for (const std::optional<float> softcap : {std::optional<float>(), {2.0F}}) {
    Layer layer{4, 2, 32, Format::kInt8};
    layer.rope = {.theta = 100, .by_rank = true};
    Harness harness(one_layer(normalized(layer)), {.scoring = {.softcap = softcap}});
    Twin whole = harness.filled(60);
    Twin slid = whole.fork();
    slid.slide(12, 3);
    Twin kept = whole.fork();
    kept.keep({{1, 4}, {9, 10}, {13, 30}});
    for (const int64_t count : {1, 18}) {
      harness.run({{&slid, count}, {&whole, count}, {&kept, count}});
    }
  }
}

TEST_P(Kernels, TheKeyCenterIsCountedOnceInSplitAndSharedWork) {
  Layer reader = normalized({6, 2, 32, Format::kInt8});
  reader.shares = 1;
  Layer latent = normalized({1, 1, 64, Format::kInt4, 32});
  latent.latent = true;
  CacheOptions options = one_layer(latent);
  options.layers.push_back(normalized({2, 2, 32, Format::kInt8}));
  options.layers.push_back(reader);
  Harness harness(options);
  Twin first = harness.filled(2300);
  Twin second = first.fork(2200);
  harness.run({{&first, 1}, {&second, 3}});
  harness.run({{&first, 1}});
}

TEST(KeyCenterAndSpread, BadOnesAreRefusedByName) {
  constexpr float kFloatInfinity = std::numeric_limits<float>::infinity();
  const Layer good = normalized({2, 2, 8, Format::kInt8});
  for (const auto& [field, name] :
       {std::pair{&Layer::key_center, "key_center"}, {&Layer::key_spread, "key_spread"}}) {
    Layer layer = good;
    for (const float bad : {std::nanf(""), kFloatInfinity, -kFloatInfinity, 1e11F}) {
      (layer.*field)[11] = bad;
      expect_refused({layer}, name);
      expect_refused({layer}, "head 1, channel 3");
    }
    (layer.*field)[11] = 3;
    layer.shares = 0;
    expect_refused({good, layer}, name);
    layer = {2, 2, 8, Format::kFloat16};
    layer.*field = good.*field;
    expect_refused({layer}, name);
    layer.format = Format::kInt4;
    (layer.*field).pop_back();
    expect_refused({layer}, name);
  }
  for (const float bad : {0.0F, -1.0F, 1e-11F}) {
    Layer layer = good;
    layer.key_spread[0] = bad;
    expect_refused({layer}, "key_spread");
  }
}

}  // namespace
}  // namespace pagedkv::test
