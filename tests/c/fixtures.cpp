#include "c/fixtures.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace pagedkv::test::c {

testing::AssertionResult fails(pagedkv_status status, const std::string& cause,
                               pagedkv_status expected) {
  const std::string message = pagedkv_last_error();
  if (status == expected && message.find(cause) != std::string::npos)
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "status " << status << ", last error: " << message;
}

Floats::Floats(Ints shape, const Values& values)
    : shape_(std::move(shape)), data_(values.begin(), values.end()) {
  data_.resize(std::accumulate(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies()), NAN);
  tensor = {data_.data(),
            {kDLCPU, 0},
            static_cast<int32_t>(shape_.size()),
            {kDLFloat, 32, 1},
            shape_.data(),
            nullptr,
            0};
}

pagedkv_layer plain_layer() {
  auto layer = sized<pagedkv_layer>();
  layer.query_heads = layer.kv_heads = 1;
  layer.head_dim = kDim;
  layer.format = PAGEDKV_FORMAT_FLOAT32;
  return layer;
}

Cache make_cache(const std::vector<pagedkv_layer>& layers, pagedkv_cache_options options) {
  options.struct_size = sizeof options;
  options.layers = layers.data();
  options.layer_count = std::ssize(layers);
  if (options.memory == 0) options.memory = 1 << 20;
  if (options.page_size == 0) options.page_size = 4;
  Cache cache;
  EXPECT_OK(pagedkv_cache_create(&options, cache.out()));
  return cache;
}

Sequence make_sequence(pagedkv_cache* cache, const Ints& prompt, pagedkv_lookup_options options) {
  options.struct_size = sizeof options;
  Sequence sequence;
  EXPECT_OK(
      pagedkv_cache_sequence(cache, prompt.data(), std::ssize(prompt), &options, sequence.out()));
  return sequence;
}

Step make_step(pagedkv_cache* cache, pagedkv_sequence* sequence, int64_t count) {
  const pagedkv_append batch{sizeof batch, sequence, count, nullptr, nullptr, nullptr, 0};
  Step step;
  EXPECT_OK(pagedkv_cache_step(cache, &batch, 1, nullptr, step.out()));
  return step;
}

Values rows_of(const Ints& ids, uint64_t salt) {
  Values rows;
  for (const int64_t id : ids) {
    for (const double x : Random(mix(salt, id)).values(kDim)) rows.push_back(static_cast<float>(x));
  }
  return rows;
}

Values keys_of(const Ints& ids) { return rows_of(ids, 1); }
Values values_of(const Ints& ids) { return rows_of(ids, 2); }

Values append(pagedkv_cache* cache, pagedkv_sequence* sequence, const Ints& ids) {
  const pagedkv_append batch{sizeof batch, sequence, std::ssize(ids), ids.data(), nullptr,
                             nullptr,      0};
  const Ints shape{batch.count, 1, kDim};
  const Floats out(shape);
  Step step;
  EXPECT_OK(pagedkv_cache_step(cache, &batch, 1, nullptr, step.out()));
  EXPECT_OK(pagedkv_step_attend(step, 0, Floats(shape, rows_of(ids, 0)),
                                Floats(shape, keys_of(ids)), Floats(shape, values_of(ids)), out,
                                nullptr));
  EXPECT_OK(pagedkv_step_commit(step, nullptr, 0));
  return out.values();
}

Values expected_output(const Ints& ids) {
  return attend_plainly(rows_of({ids.back()}, 0), keys_of(ids), values_of(ids), 1 / std::sqrt(kDim))
      .out;
}

Ints count_up(int64_t start, int64_t stop) {
  Ints numbers(stop - start);
  std::iota(numbers.begin(), numbers.end(), start);
  return numbers;
}

int64_t length(const pagedkv_sequence* sequence) {
  int64_t result = -1;
  EXPECT_OK(pagedkv_sequence_length(sequence, &result));
  return result;
}

pagedkv_stats stats(const pagedkv_cache* cache) {
  auto result = sized<pagedkv_stats>();
  EXPECT_OK(pagedkv_cache_stats(cache, &result));
  return result;
}

Attention attend_plainly(const Values& query, const Values& keys, const Values& values,
                         double scale, double softcap, std::optional<double> sink) {
  const size_t count = keys.size() / query.size();
  Values out(values.size() / count);
  double total = sink ? std::exp(*sink) : 0;
  for (size_t i = 0; i < count; ++i) {
    double score =
        scale * std::inner_product(query.begin(), query.end(), &keys[i * query.size()], 0.0);
    if (softcap > 0) score = softcap * std::tanh(score / softcap);
    total += std::exp(score);
    for (size_t j = 0; j < out.size(); ++j) out[j] += std::exp(score) * values[i * out.size() + j];
  }
  for (double& x : out) x /= total;
  return {out, std::log(total)};
}

}  // namespace pagedkv::test::c
