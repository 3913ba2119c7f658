// The micro-kernels for few queries over keys and values in plain rows. They take a block of tokens
// through all the heads of a task, so that a token-major cache is fetched in long runs.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cpu/attention/key_blocks.h"
#include "backend/cpu/attention/lookahead.h"
#include "backend/kv_view.h"
#include "base/format.h"

namespace pagedkv::cpu {

/// Keys are scored this many at once.
inline constexpr int64_t kKeysPerTile = 4;

/// The keys or the values of one block, and the rows of floats that they meet.
struct RowProduct {
  const std::byte* const* rows = nullptr;  // Of the first head.
  int64_t count = 0;                       // At least one.
  int64_t dim = 0;                         // At least one vector.
  int64_t heads = 1;
  int64_t head_stride = 0;    // In bytes.
  int64_t slot_stride = 0;    // Between the values of one page.
  int64_t height = 0;         // The rows of floats of each head. Those of the next head follow.
  float* channels = nullptr;  // The queries, or the sums.
  int64_t channel_stride = 0;
  float* scores = nullptr;  // Or the weights.
  Lookahead* lookahead = nullptr;
};

using MultiplyRows = void (*)(const RowProduct& product);

/// [`place_of` a plane], for the float formats and q8_0.
struct RowTileKernels {
  /// Formats are numbered from 1, which leaves the first place to q8_0.
  static size_t place_of(const PlaneView& plane) {
    return plane.q8_0 ? 0 : static_cast<size_t>(plane.format);
  }

  /// Sets the scores. `rows` and the scores go on to a multiple of `kKeysPerTile`.
  std::array<MultiplyRows, kFormatCount + 1> score;
  /// Adds the weighted rows to the sums.
  std::array<MultiplyRows, kFormatCount + 1> add;
};

}  // namespace pagedkv::cpu
