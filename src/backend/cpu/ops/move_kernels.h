// The two innermost loops of a move.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cache_line.h"
#include "plan/ops/move.h"

namespace pagedkv::cpu {

/// Pieces from this size up fill whole cache lines, however they are aligned.
inline constexpr int64_t kLongPiece = 2 * kCacheLine;

/// One loop: its count, the bytes that each side advances by, and the step through the scales.
struct Loop {
  int64_t count = 1;
  int64_t from = 0;
  int64_t to = 0;
  int64_t scale = 0;
};

/// A grid of pieces, each of them contiguous on both sides.
struct Grid {
  Loop outer;
  Loop inner;
  int64_t piece = 0;  ///< In bytes of the destination.
};

using GridKernel = void (*)(Grid grid, const std::byte* from, std::byte* to, const float* scales);

struct MoveKernels {
  /// With `stream`, stores may bypass the caches, and the thread must call `finish_streaming`.
  GridKernel (*copy)(const Grid& grid, bool stream);
  GridKernel (*scale)(DType from, DType to, Scaling scaling);
  GridKernel zero;
  /// Makes this thread's streamed stores visible to others.
  void (*finish_streaming)();
};

}  // namespace pagedkv::cpu
