// Weights x values, block by block. Compiled once for each target.
#if defined(PAGEDKV_ACCUMULATOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_ACCUMULATOR_INL_H
#undef PAGEDKV_ACCUMULATOR_INL_H
#else
#define PAGEDKV_ACCUMULATOR_INL_H
#endif

#include <algorithm>
#include <array>
#include <variant>

#include "backend/cpu/attention/staging-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// Each subclass is one way to multiply.
class ValueAccumulator {
 public:
  explicit ValueAccumulator(TaskState& task)
      : task_(task),
        plane_(task.kv.values),
        multiply_(task.tiles.values[static_cast<size_t>(plane_.format)]),
        row_bytes_(plane_.panel * plane_.slot_stride),
        panel_bytes_(plane_.scattered() ? plane_.unit_stride
                                        : plane_.panel * code_bytes(plane_.format, kPanel)) {}
  virtual ~ValueAccumulator() = default;

  [[nodiscard]] int64_t sum_stride() const { return round_up(plane_.dim, kLanes); }
  [[nodiscard]] virtual int64_t value_floats() const { return 0; }

  virtual void start(const KeyBlock& /*block*/) {}
  /// Adds to `count` rows of `sums`. It may overwrite the weights.
  virtual void add(const KeyBlock& block, float* weights, int64_t count, Columns columns,
                   float* sums) = 0;

  /// The task points it at `value_floats` of scratch, or in a latent layer at the scorer's keys.
  float* values = nullptr;

 protected:
  /// Multiplies by `segment_of(piece, slot, start, stop)` for the part of each piece in `columns`.
  /// Other slots are left out, since they may hold NaN.
  template <class SegmentOf>
  HWY_INLINE void multiply(const KeyBlock& block, const float* weights, int64_t count,
                           Columns columns, float* sums, const RoundedRow* rounded,
                           const SegmentOf& segment_of) {
    std::array<Segment, KeyBlock::kMaxPieces> segments;
    Segment* end = segments.data();
    for (const Piece& piece : block.pieces()) {
      const int64_t start = std::max(piece.column, columns.start);
      const int64_t stop = std::min(piece.column + piece.count, columns.stop);
      if (start >= stop) continue;
      const Segment next = segment_of(piece, piece.slot + start - piece.column, start, stop);
      const bool carries_on =
          task_.staging.values && end != segments.data() && end[-1].column + end[-1].depth == start;
      if (carries_on) {
        end[-1].depth += next.depth;
      } else {
        *end++ = next;
      }
    }
    multiply_({.a = weights,
               .segments = {segments.data(), end},
               .b_stride = row_bytes_,
               .panel_stride = panel_bytes_,
               .vectors = sum_stride() / kLanes,
               .c = sums,
               .c_stride = sum_stride(),
               .accumulate = true,
               .rounded = rounded,
               .lookahead = &task_.lookahead},
              count);
  }

  TaskState& task_;
  const PlaneView& plane_;
  Multiply multiply_;
  int64_t row_bytes_;
  int64_t panel_bytes_;
};

/// Reads float values where they lie.
class DirectAccumulator final : public ValueAccumulator {
 public:
  explicit DirectAccumulator(TaskState& task) : ValueAccumulator(task) {}

  void add(const KeyBlock& block, float* weights, int64_t count, Columns columns,
           float* sums) override {
    multiply(block, weights, count, columns, sums, nullptr,
             [&](const Piece& piece, int64_t slot, int64_t start, int64_t stop) HWY_ATTR {
               return Segment{piece.in(plane_) + plane_.codes_at(slot), start, stop - start};
             });
  }
};

/// Reads float values where they lie, for all the heads of a task together.
class StreamedAccumulator final : public ValueAccumulator {
 public:
  explicit StreamedAccumulator(TaskState& task) : ValueAccumulator(task) {}

  void start(const KeyBlock& block) override { list_rows(plane_, block, rows_); }

  void add(const KeyBlock& block, float* weights, int64_t count, Columns columns,
           float* sums) override {
    task_.row_tiles.add[RowTileKernels::place_of(plane_)](
        {.rows = &rows_[columns.start],
         .count = std::min(columns.stop, block.columns) - columns.start,
         .dim = plane_.dim,
         .heads = task_.kv.kv_heads,
         .head_stride = plane_.head_stride,
         .slot_stride = plane_.slot_stride,
         .height = count / task_.kv.kv_heads,
         .channels = sums,
         .channel_stride = sum_stride(),
         .scores = weights + columns.start,
         .lookahead = &task_.lookahead});
  }

 private:
  RowPointers rows_;
};

/// Reads a float copy of each block, in strips if the values lie so, and otherwise in rows.
class StagedAccumulator final : public ValueAccumulator {
 public:
  explicit StagedAccumulator(TaskState& task) : ValueAccumulator(task), strips_(in_strips(plane_)) {
    multiply_ = task.staged;
    row_bytes_ = 4 * (strips_ ? kPanel : task.staging.value_stride);
    panel_bytes_ = 4 * kPanel * (strips_ ? task.staging.columns : 1);
  }

  [[nodiscard]] int64_t value_floats() const override {
    return task_.kv.latent ? 0 : task_.staging.columns * task_.staging.value_stride;
  }

  void start(const KeyBlock& block) override {
    if (task_.kv.latent) return;
    for (const Piece& piece : block.pieces()) {
      if (strips_) {
        stage_strips(plane_, piece, values, panel_bytes_ / 4);
      } else {
        stage_rows(plane_, piece, values, task_.staging.value_stride);
      }
    }
  }

  void add(const KeyBlock& block, float* weights, int64_t count, Columns columns,
           float* sums) override {
    const auto* copy = reinterpret_cast<const std::byte*>(values);
    multiply(block, weights, count, columns, sums, nullptr,
             [&](const Piece& /*piece*/, int64_t /*slot*/, int64_t start, int64_t stop) HWY_ATTR {
               return Segment{copy + start * row_bytes_, start, stop - start};
             });
  }

 private:
  const bool strips_;
};

/// For integer values that interleave in pairs. Weights are rounded to int16, and meet the codes.
class IntegerAccumulator final : public ValueAccumulator {
 public:
  explicit IntegerAccumulator(TaskState& task) : ValueAccumulator(task) {}

  void start(const KeyBlock& block) override { affines_.load(plane_, block); }

  void add(const KeyBlock& block, float* weights, int64_t count, Columns columns,
           float* sums) override {
    std::array<RoundedRow, kChunkRows> rounded;
    round_weights(weights, count, columns, rounded.data());
    // A code cannot be NaN, so the unused half of a pair may come along, with weight 0.
    multiply(block, weights, count, columns, sums, rounded.data(),
             [&](const Piece& piece, int64_t slot, int64_t start, int64_t stop) HWY_ATTR {
               return Segment{piece.in(plane_) + plane_.codes_at(slot & -2), start / 2,
                              (stop + 1) / 2 - start / 2};
             });
  }

 private:
  void round_weights(float* weights, int64_t count, Columns columns, RoundedRow* rounded) const {
    const int64_t width = columns.stop - columns.start;
    Prefetcher<kPassBytes> ahead(task_.lookahead, 2 * count * width / kPanel);
    for (int64_t row = 0; row < count; ++row) {
      rounded[row] =
          scale_weights(weights + row * kScoreStride, columns.start, columns.stop, affines_, ahead);
    }
    // In a loop of its own, the rounding does not wait for each row's reductions.
    for (int64_t row = 0; row < count; ++row) {
      float* first = weights + row * kScoreStride;
      round_to_words(first + columns.start, width, rounded[row].unit, first + columns.start / 2,
                     [&] { ahead.end_round(); });
    }
  }

  ColumnAffines<kMaxColumns> affines_;
};

/// Room for an accumulator, so that a task allocates nothing.
using AnyAccumulator = std::variant<std::monostate, DirectAccumulator, StreamedAccumulator,
                                    StagedAccumulator, IntegerAccumulator>;

inline ValueAccumulator& make_accumulator(TaskState& task, AnyAccumulator& room) {
  if (task.staging.streamed) return room.emplace<StreamedAccumulator>(task);
  if (task.staging.values) return room.emplace<StagedAccumulator>(task);
  if (task.kv.values.interleaved()) return room.emplace<IntegerAccumulator>(task);
  return room.emplace<DirectAccumulator>(task);
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
