// A movement of rows between the caller's tensors, as plain data that any back end can run.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "pagedkv/tensor.h"

namespace pagedkv {

/// A row of a paged tensor. A tensor without pages is all block 0.
struct RowPlace {
  int64_t block = 0;
  int64_t row = 0;
};

/// As a source block: the rows are filled with zeros.
inline constexpr int64_t kZeroBlock = -1;

/// Rows that follow each other within one block on both sides.
struct RowRun {
  RowPlace from;
  RowPlace to;
  int64_t count = 0;
};

/// A row is [heads, chunks, width]. These are its sizes or its strides.
using RowAxes = std::array<int64_t, 3>;

/// Where the elements of each row lie. Strides count elements.
template <class Void>
struct RowLayout {
  Void* data = nullptr;
  DType dtype = DType::kUInt8;
  int64_t block_stride = 0;
  int64_t row_stride = 0;
  RowAxes strides{};
};

/// What happens to each element. Scaling is done in float32, between FP8 on one side and float32,
/// float16 or bfloat16 on the other. Dividing and multiplying by the reciprocal round differently.
enum class Scaling : uint8_t { kNone, kDivide, kMultiply };

/// Scales that only a GPU can read.
struct ScaleList {
  const char* name = "";  ///< A literal, for messages.
  const float* data = nullptr;
  int64_t stride = 0;  ///< From head to head.
};

/// One pair of tensors that a move's runs apply to: the keys, say.
struct MovePart {
  RowLayout<const void> from;
  RowLayout<void> to;
  RowAxes shape{};
  Scaling scaling = Scaling::kNone;  ///< `kNone` copies bits between elements of one size.
  std::vector<float> scales{};       ///< One, or one for each head.
  ScaleList gpu_scales{};            ///< In their place.
};

/// Every run, for every part. All places are in bounds, and no element that is written is read or
/// written again, so the order is free.
struct Move {
  std::vector<MovePart> parts{};
  std::vector<RowRun> runs{};

  /// Adds `run`, as part of the last one if it carries on from there.
  void add(const RowRun& run) {
    if (!runs.empty()) {
      RowRun& last = runs.back();
      const auto follows = [&](RowPlace start, RowPlace next) {
        return next.block == start.block && next.row == start.row + last.count;
      };
      if (follows(last.from, run.from) && follows(last.to, run.to)) {
        last.count += run.count;
        return;
      }
    }
    runs.push_back(run);
  }
};

}  // namespace pagedkv
