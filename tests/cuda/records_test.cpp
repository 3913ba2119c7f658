// Records move between the CPU and a GPU.
#include "cache/setups.h"
#include "records/fixtures.h"

namespace pagedkv::test {
namespace {

TEST(Records, GoToTheCpuAndBackUnchanged) {
  const Scratch scratch;
  for (size_t first = 0; first < kFormats.size(); ++first) {
    SCOPED_TRACE(first);
    CacheOptions options = mixed(/*with_states=*/true, /*rewind=*/2);
    for (size_t i = 0; i < options.layers.size(); ++i) {
      Layer& layer = options.layers[i];
      layer.format = kFormats[(first + layer.shares.value_or(i)) % kFormats.size()];
      layer.value_format = {};
    }
    Harness gpu(options);
    const Twin twin = gpu.prefill(iota(19));
    twin.real.save(scratch / "from-gpu");

    options.page_size = 7;
    Cache cpu(options);
    const Sequence visitor = cpu.load(scratch / "from-gpu");
    // The CPU must decode those bytes to the same values as the GPU.
    for (int64_t layer = 0; layer < std::ssize(options.layers); ++layer) {
      const Layer& spec = options.layers[layer];
      std::vector<float> keys(spec.kv_heads * spec.head_dim);
      std::vector<float> values(spec.kv_heads * value_dim(spec));
      visitor.read(layer, {18, 19},
                   {keys.data(), DType::kFloat32, {1, spec.kv_heads, spec.head_dim}},
                   {values.data(), DType::kFloat32, {1, spec.kv_heads, value_dim(spec)}});
      const KeyValue& expected = twin.model.history()[18]->kv[layer];
      EXPECT_TRUE(agree(Values(keys.begin(), keys.end()), expected.keys,
                        key_tolerance(spec, DType::kFloat32)));
      EXPECT_TRUE(agree(Values(values.begin(), values.end()), expected.values,
                        value_tolerance(spec, DType::kFloat32)));
    }
    visitor.save(scratch / "from-cpu");
    EXPECT_EQ(read_file(scratch / "from-cpu"), read_file(scratch / "from-gpu"));

    Harness other(options);
    expect_intact(other, {other.cache().load(scratch / "from-cpu"), twin.model, twin.scope_seed});
  }
}

}  // namespace
}  // namespace pagedkv::test
