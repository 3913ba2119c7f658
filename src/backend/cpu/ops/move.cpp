// Turns a move into nests of loops, and shares them out among threads.
#include "backend/cpu/ops/move.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdlib>
#include <optional>
#include <vector>

#include "backend/cpu/kernel_set.h"
#include "backend/cpu/ops/move_kernels.h"
#include "base/dtype.h"
#include "platform/thread_pool.h"

namespace pagedkv::cpu {
namespace {

// A move is cut into about `kTasks` tasks, within these bounds on the bytes that each one touches.
constexpr int64_t kTasks = 16;
constexpr int64_t kLeastTaskBytes = int64_t{32} << 10;
constexpr int64_t kMostTaskBytes = int64_t{1} << 20;
/// A move that writes this much would push its own output out of the caches.
constexpr int64_t kStreamBytes = int64_t{16} << 20;
/// Scaling fewer contiguous elements than this wastes the vectors.
constexpr int64_t kShortestScaled = 16;

struct Choices {
  const MoveKernels* kernels;
  bool stream;
};

/// The loops that move some consecutive rows of one part.
class LoopNest {
 public:
  /// A nest for `many_rows` takes any count of them; otherwise it takes one.
  LoopNest(const MovePart& part, bool many_rows, Choices choices) {
    const int64_t from_size = size_of(part.from.dtype);
    const int64_t to_size = size_of(part.to.dtype);
    // Until `run` sets it, the count of the loop over rows is 0.
    loops_[0] = {many_rows ? 0 : 1, part.from.row_stride * from_size, part.to.row_stride * to_size};
    for (size_t i = 0; i < part.shape.size(); ++i) {
      loops_[i + 1] = {part.shape[i], part.from.strides[i] * from_size,
                       part.to.strides[i] * to_size, i == 0 && part.scales.size() > 1 ? 1 : 0};
    }
    // Fold what is contiguous on both sides into the piece.
    for (size_t i = loops_.size(); i-- > 0;) {
      Loop& loop = loops_[i];
      const bool contiguous =
          loop.from == elements_ * from_size && loop.to == elements_ * to_size && loop.scale == 0;
      if (!contiguous && loop.count != 1) continue;
      if (loop.count != 0) elements_ *= loop.count;
      rows_in_piece_ = loop.count == 0;
      loop = {};
    }
    piece_ = elements_ * to_size;
    order_loops(reinterpret_cast<intptr_t>(part.to.data) % kCacheLine == 0);
    // Where the piece grows with the rows, only a kernel for pieces of any size will do.
    const Grid grid{loops_[2], loops_[3], rows_in_piece_ ? std::max(piece_, kLongPiece) : piece_};
    kernel_ = part.scaling == Scaling::kNone
                  ? choices.kernels->copy(grid, choices.stream)
                  : choices.kernels->scale(part.from.dtype, part.to.dtype, part.scaling);
  }

  [[nodiscard]] int64_t contiguous_elements() const { return elements_; }

  void run(int64_t rows, const std::byte* from, std::byte* to, const float* scales) const {
    run_with(kernel_, rows, from, to, scales);
  }

  void run_with(GridKernel kernel, int64_t rows, const std::byte* from, std::byte* to,
                const float* scales) const {
    const auto sized = [&](size_t i) {
      Loop loop = loops_[i];
      if (loop.count == 0) loop.count = rows;
      return loop;
    };
    const Loop a = sized(0);
    const Loop b = sized(1);
    const Grid grid{sized(2), sized(3), rows_in_piece_ ? piece_ * rows : piece_};
    for (int64_t i = 0; i < a.count; ++i) {
      for (int64_t j = 0; j < b.count; ++j) {
        kernel(grid, from + i * a.from + j * b.from, to + i * a.to + j * b.to,
               scales + i * a.scale + j * b.scale);
      }
    }
  }

 private:
  /// Long pieces go in the order of the source, which the hardware then prefetches. Short ones
  /// share cache lines: innermost are the loops along which either side has the smallest step.
  /// So do long pieces that join up in a destination whose lines they straddle, as in NumPy.
  void order_loops(bool aligned) {
    const auto by = [](int64_t Loop::*side) {
      return [side](const Loop& a, const Loop& b) {
        const auto step = [&](const Loop& loop) {
          return loop.count == 1 ? INT64_MAX : std::abs(loop.*side);
        };
        return step(a) > step(b);
      };
    };
    const bool join_up = std::ranges::count(loops_, piece_, &Loop::to) > 0;
    if (piece_ < kLongPiece || (join_up && !aligned)) {
      std::ranges::sort(loops_, by(&Loop::to));
      std::sort(loops_.begin(), loops_.end() - 1, by(&Loop::from));
    } else {
      std::ranges::sort(loops_, by(&Loop::from));
    }
  }

  std::array<Loop, 4> loops_;  // Outermost first.
  int64_t elements_ = 1;
  int64_t piece_ = 0;
  bool rows_in_piece_ = false;
  GridKernel kernel_ = nullptr;
};

int64_t row_elements(const MovePart& part) { return part.shape[0] * part.shape[1] * part.shape[2]; }

template <class Byte, class Void>
Byte* row_address(const RowLayout<Void>& layout, int64_t element_size, RowPlace place) {
  const int64_t offset = place.block * layout.block_stride + place.row * layout.row_stride;
  return static_cast<Byte*>(layout.data) + offset * element_size;
}

/// Moves runs of one row, or of many, for one part. FP8 whose elements are scattered is scaled to
/// or from a dense buffer, and copied between that and its place.
class RunMover {
 public:
  RunMover(const MovePart& part, bool many_rows, Choices choices)
      : first_(part, many_rows, choices) {
    if (part.scaling == Scaling::kNone || first_.contiguous_elements() >= kShortestScaled) return;
    const bool storing = size_of(part.to.dtype) == 1;
    const DType float8 = storing ? part.to.dtype : part.from.dtype;
    buffer_row_ = row_elements(part);
    const RowAxes dense{part.shape[1] * part.shape[2], part.shape[2], 1};
    MovePart in = part;
    MovePart out = part;
    in.to = {nullptr, float8, 0, buffer_row_, dense};
    out.from = {nullptr, float8, 0, buffer_row_, dense};
    MovePart& copy = storing ? out : in;
    copy.scaling = Scaling::kNone;
    copy.scales.clear();
    first_ = LoopNest(in, many_rows, {choices.kernels, false});
    second_.emplace(out, many_rows, choices);
  }

  /// In elements.
  [[nodiscard]] int64_t shortest_piece() const {
    return std::min(first_.contiguous_elements(), second_.value_or(first_).contiguous_elements());
  }

  void run(int64_t rows, const std::byte* from, std::byte* to, const float* scales,
           std::vector<std::byte>& buffer) const {
    if (!second_) {
      first_.run(rows, from, to, scales);
      return;
    }
    buffer.resize(std::max(buffer.size(), static_cast<size_t>(rows * buffer_row_)));
    first_.run(rows, from, buffer.data(), scales);
    second_->run(rows, buffer.data(), to, scales);
  }

 private:
  LoopNest first_;
  std::optional<LoopNest> second_;
  int64_t buffer_row_ = 0;
};

class PartMover {
 public:
  PartMover(const MovePart& part, Choices choices)
      : part_(&part),
        from_size_(size_of(part.from.dtype)),
        to_size_(size_of(part.to.dtype)),
        kernels_(choices.kernels),
        one_(part, false, choices),
        many_(part, true, choices),
        row_bytes_(row_elements(part) * std::max(from_size_, to_size_)),
        lone_row_bytes_(row_elements(part) / one_.shortest_piece() * kCacheLine / 2) {}

  /// Roughly the bytes of cache lines that a run touches. A scattered row shares its lines with
  /// the other rows of its block, but takes whole ones even when it comes alone.
  [[nodiscard]] int64_t cost(const RowRun& run) const {
    return std::max(run.count * row_bytes_, lone_row_bytes_);
  }

  void run(const RowRun& run, std::vector<std::byte>& buffer) const {
    auto* to = row_address<std::byte>(part_->to, to_size_, run.to);
    if (run.from.block == kZeroBlock) {
      // Only the destination's layout matters.
      const RowLayout<void>& layout = part_->to;
      const MovePart fill{
          {to, layout.dtype, 0, layout.row_stride, layout.strides}, layout, part_->shape};
      LoopNest(fill, true, {kernels_, false}).run_with(kernels_->zero, run.count, to, to, nullptr);
      return;
    }
    const auto* from = row_address<const std::byte>(part_->from, from_size_, run.from);
    (run.count == 1 ? one_ : many_).run(run.count, from, to, part_->scales.data(), buffer);
  }

 private:
  const MovePart* part_;
  int64_t from_size_;
  int64_t to_size_;
  const MoveKernels* kernels_;
  RunMover one_;
  RunMover many_;
  int64_t row_bytes_;
  int64_t lone_row_bytes_;
};

}  // namespace

void run_move(const Move& move, Executor& executor) {
  int64_t rows = 0;
  for (const RowRun& run : move.runs) rows += run.count;
  int64_t written = 0;
  for (const MovePart& part : move.parts) {
    written += rows * row_elements(part) * size_of(part.to.dtype);
  }
  if (written == 0) return;

  const Choices choices{&choose_kernel_set().moves, written >= kStreamBytes};
  std::vector<PartMover> movers;
  movers.reserve(move.parts.size());
  for (const MovePart& part : move.parts) {
    if (row_elements(part) > 0) movers.emplace_back(part, choices);
  }

  int64_t work = 0;
  for (const RowRun& run : move.runs) {
    for (const PartMover& mover : movers) work += mover.cost(run);
  }
  const int64_t task_bytes = std::clamp(work / kTasks, kLeastTaskBytes, kMostTaskBytes);

  // An item is one part of one run. A task is a range of items with enough bytes in it.
  std::vector<size_t> starts{0};
  size_t items = 0;
  int64_t bytes = 0;
  for (const RowRun& run : move.runs) {
    for (const PartMover& mover : movers) {
      if (bytes >= task_bytes) {
        starts.push_back(items);
        bytes = 0;
      }
      bytes += mover.cost(run);
      ++items;
    }
  }
  starts.push_back(items);

  run_tasks(executor, std::ssize(starts) - 1, work, [&](int64_t index) {
    const auto task = static_cast<size_t>(index);
    std::vector<std::byte> buffer;
    size_t run = starts[task] / movers.size();
    size_t part = starts[task] % movers.size();
    for (size_t item = starts[task]; item < starts[task + 1]; ++item) {
      movers[part].run(move.runs[run], buffer);
      if (++part == movers.size()) {
        part = 0;
        ++run;
      }
    }
    if (choices.stream) choices.kernels->finish_streaming();
  });
}

}  // namespace pagedkv::cpu
