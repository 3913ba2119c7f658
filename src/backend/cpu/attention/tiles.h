// The main micro-kernel, C = A x B in tiles of a few rows. It gives both scores and weighted
// values.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/cpu/attention/lookahead.h"
#include "base/format.h"

namespace pagedkv::cpu {

/// Part of the inner dimension: `depth` rows of B, which meet the columns of A from `column` on.
struct Segment {
  const std::byte* b;
  int64_t column;
  int64_t depth;
};

/// A row of A that was rounded to int16: what one unit is worth, and what the zero points of B add.
struct RoundedRow {
  float unit;
  float bias;
};

/// A is float, or pairs of int16 for an integer format, and is broadcast. B is in a storage format
/// and is loaded as vectors, two to a panel.
struct Product {
  const void* a = nullptr;
  // In elements, which have 4 bytes either way. A B that is read in place needs this stride.
  int64_t a_stride = kScoreStride;
  std::span<const Segment> segments{};
  int64_t b_stride = 0;  // Bytes between rows of B. 8-bit and 4-bit rows are dense.
  const int64_t* panel_offsets = nullptr;  // Bytes from a segment's `b` to each panel.
  int64_t panel_stride = 0;                // Without those, the bytes between panels.
  int64_t vectors = 0;                     // The width of B and C.
  float* c = nullptr;
  int64_t c_stride = 0;
  bool accumulate = false;
  const RoundedRow* rounded = nullptr;  // For each row, to accumulate in an integer format.
  Lookahead* lookahead = nullptr;
};

using Multiply = void (*)(const Product& product, int64_t rows);

/// One kernel for each thing that B can be.
struct TileKernels {
  Multiply staged;                                // A block that was converted to float.
  Multiply reused;                                // The same, for many rows.
  std::array<Multiply, kFormatCount + 1> keys;    // [format]: interleaved keys, in place.
  std::array<Multiply, kFormatCount + 1> values;  // [format]
};

}  // namespace pagedkv::cpu
