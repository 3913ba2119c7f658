#include "cache/setups.h"

namespace pagedkv::test {

Layer small_layer(std::optional<int64_t> window) {
  return {
      .query_heads = 2, .kv_heads = 1, .head_dim = 8, .format = Format::kFloat16, .window = window};
}

Layer chunked_layer(int64_t chunk, std::optional<int64_t> window) {
  Layer layer = small_layer(window);
  layer.chunk = chunk;
  return layer;
}

CacheOptions plain(int64_t pages) {
  return {.layers = {small_layer(), small_layer()},
          .memory = pages * kPageBytes,
          .page_size = kPageSize};
}

CacheOptions windowed(int64_t window, int64_t rewind) {
  return {.layers = {small_layer(), small_layer(window)},
          .memory = 16 * kMiB,
          .page_size = kPageSize,
          .rewind = rewind};
}

CacheOptions recurrent(int64_t rewind) {
  return {.layers = {small_layer()},
          .memory = 16 * kMiB,
          .states = {{.shape = {2, 3}}},
          .page_size = kPageSize,
          .rewind = rewind};
}

CacheOptions states_only(int64_t rewind) {
  CacheOptions options = mixed(/*with_states=*/true, rewind);
  options.layers.clear();
  return options;
}

CacheOptions mixed(bool with_states, int64_t rewind, int64_t page_size) {
  Layer reader = small_layer(6);
  reader.query_heads = 3;
  reader.shares = 1;
  const Layer latent{.query_heads = 3,
                     .kv_heads = 1,
                     .head_dim = 10,
                     .format = Format::kFloat32,
                     .value_dim = 6,
                     .rope = Rope{.interleaved = true},
                     .latent = true};
  const Layer ranked{.query_heads = 2,
                     .kv_heads = 2,
                     .head_dim = 4,
                     .format = Format::kFloat32,
                     .value_format = Format::kBFloat16,
                     .rope = Rope{.theta = 100, .by_rank = true}};
  CacheOptions options{.layers = {small_layer(), small_layer(6), latent, reader, ranked,
                                  small_layer(13), small_layer(6), chunked_layer(11)},
                       .memory = 16 * kMiB,
                       .page_size = page_size,
                       .rewind = rewind};
  if (with_states) {
    options.states = {{.shape = {2, 5}},
                      {{3}, DType::kInt8, {std::byte{1}, std::byte{2}, std::byte{3}}}};
  }
  return options;
}

int64_t used_pages(Harness& harness) { return harness.cache().stats().used_bytes / kPageBytes; }

int64_t cached_pages(Harness& harness) { return harness.cache().stats().cached_bytes / kPageBytes; }

std::array<int64_t, 7> figures(const Cache& cache) {
  const Stats stats = cache.stats();
  return {stats.used_bytes, stats.cached_bytes,  stats.free_bytes,   stats.lookup_tokens,
          stats.hit_tokens, stats.evicted_pages, stats.spilled_bytes};
}

std::vector<Range> readable(const Harness& harness, const Twin& twin, int64_t layer) {
  const Layer& spec = harness.options().layers[layer];
  Tensor keys({1, spec.kv_heads, spec.head_dim});
  Tensor values({1, spec.kv_heads, value_dim(spec)});
  std::vector<Range> runs;
  for (int64_t position = 0; position < twin.length(); ++position) {
    try {
      twin.real.read(layer, {position, position + 1}, keys.view(), values.view());
    } catch (const InvalidArgument&) {
      continue;
    }
    if (runs.empty() || runs.back().stop != position) runs.push_back({position, position});
    ++runs.back().stop;
  }
  return runs;
}

void expect_intact(Harness& harness, const Twin& twin) {
  harness.check(twin);
  Twin copy = twin.fork();
  harness.run({{&copy, 2}});
}

void expect_nothing_held(Cache& cache) {
  const Stats before = cache.stats();
  EXPECT_EQ(before.used_bytes, 0);
  EXPECT_EQ(before.spilled_bytes, 0);
  const Invariants invariants(cache);
  invariants.expect_after("close");
  cache.drop_cached();
  invariants.expect_after("drop_cached");
  EXPECT_EQ(cache.stats().cached_bytes, 0);
  EXPECT_EQ(cache.stats().free_bytes, before.free_bytes + before.cached_bytes);
}

}  // namespace pagedkv::test
