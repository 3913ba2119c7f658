// Small caches and checks that the cache tests share.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <vector>

#include "support/harness.h"

namespace pagedkv::test {

inline constexpr int64_t kPageSize = 4;
inline constexpr int64_t kPageBytes = 256;  ///< In `plain`.

/// Two query heads on one KV head of 8, in float16.
Layer small_layer(std::optional<int64_t> window = {});
Layer chunked_layer(int64_t chunk, std::optional<int64_t> window = {});

/// Two full layers, in a pool of exactly `pages` pages.
CacheOptions plain(int64_t pages = 1024);
/// A full layer and a windowed one.
CacheOptions windowed(int64_t window, int64_t rewind = 0);
/// A full layer and a recurrent state.
CacheOptions recurrent(int64_t rewind = 0);
/// States and no layer, as in a state-space model.
CacheOptions states_only(int64_t rewind = 0);
/// Full, windowed, chunked, latent, shared and by-rank layers of different shapes and formats.
CacheOptions mixed(bool with_states, int64_t rewind = 0, int64_t page_size = kPageSize);

/// Of `plain`.
int64_t used_pages(Harness& harness);
int64_t cached_pages(Harness& harness);

/// Every figure of `stats`, to compare before and after.
std::array<int64_t, 7> figures(const Cache& cache);

/// The runs of positions that `read` accepts, found by trying each.
std::vector<Range> readable(const Harness& harness, const Twin& twin, int64_t layer = 0);

/// Checks `twin`, and that it goes on as the model does.
void expect_intact(Harness& harness, const Twin& twin);

/// No sequence may be left open.
void expect_nothing_held(Cache& cache);

}  // namespace pagedkv::test

namespace pagedkv {

inline void PrintTo(const Range& range, std::ostream* out) {
  *out << "[" << range.start << ", " << range.stop << ")";
}

}  // namespace pagedkv
