#pragma once

#include <algorithm>
#include <cstdint>

namespace pagedkv {

/// A window or length that is never reached, and that positions can be added to.
inline constexpr int64_t kEndless = int64_t{1} << 61;

/// The keys that a layer lets a query see: those within its `window` and within its `chunk`.
struct Window {
  int64_t size = kEndless;
  int64_t chunk = kEndless;

  bool operator==(const Window&) const = default;

  /// Where the chunk that holds `position` starts. Most layers have none, and need no division.
  [[nodiscard]] int64_t chunk_start(int64_t position) const {
    return position < chunk ? 0 : position - position % chunk;
  }

  /// The first key that a query at `position` sees. It never falls as `position` grows.
  [[nodiscard]] int64_t first_key(int64_t position) const {
    return std::max(chunk_start(position), position - size + 1);
  }
};

}  // namespace pagedkv
