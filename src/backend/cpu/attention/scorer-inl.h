// Queries x keys, block by block. Compiled once for each target.
#if defined(PAGEDKV_SCORER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_SCORER_INL_H
#undef PAGEDKV_SCORER_INL_H
#else
#define PAGEDKV_SCORER_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <variant>

#include "backend/cpu/attention/staging-inl.h"
#include "backend/cpu/attention/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// Each subclass is one way to multiply, with the form of the queries that it needs.
class Scorer {
 public:
  explicit Scorer(TaskState& task) : task_(task), plane_(task.kv.keys) {}
  virtual ~Scorer() = default;

  [[nodiscard]] int64_t query_stride() const { return round_up(plane_.dim, kPanel); }
  [[nodiscard]] int64_t key_floats() const {
    return task_.staging.keys ? task_.staging.columns * task_.staging.key_stride : 0;
  }
  [[nodiscard]] virtual int64_t extra_floats() const { return 0; }

  /// Called whenever `queries` has been filled with floats.
  virtual void prepare_queries() {}
  virtual void start(const KeyBlock& block) = 0;
  /// Scores `count` rows from `first` on. `columns` are whole panels; padding gets any value.
  /// `scores` has room for a multiple of `kLanes` rows.
  virtual void score(int64_t first, int64_t count, Columns columns, float* scores) = 0;

  // The task points these at its scratch memory.
  float* queries = nullptr;  // [row][query_stride]
  float* extra = nullptr;    // `extra_floats`
  float* keys = nullptr;     // `key_floats`

 protected:
  TaskState& task_;
  const PlaneView& plane_;
};

/// For interleaved keys, which fill the lanes, so that a score needs no horizontal sum.
class PanelScorer : public Scorer {
 public:
  explicit PanelScorer(TaskState& task, int64_t channels_per_step = 1)
      : Scorer(task),
        depth_(plane_.dim / channels_per_step),
        step_bytes_(kPanel * (task.staging.keys ? 4 : plane_.slot_stride / depth_)),
        multiply_(task.staging.keys ? task.staged
                                    : task.tiles.keys[static_cast<size_t>(plane_.format)]) {}

  [[nodiscard]] int64_t extra_floats() const override {
    return ceil_div(depth_, kChunkDepth) * task_.rows * kScoreStride;
  }

  /// Tiles take queries at a fixed stride, so long ones are cut up: [chunk][row][step].
  void prepare_queries() override {
    float* to = extra;
    for (int64_t done = 0; done < depth_; done += kChunkDepth) {
      for (int64_t row = 0; row < task_.rows; ++row, to += kScoreStride) {
        std::memcpy(to, queries + row * query_stride() + done,
                    std::min(kChunkDepth, depth_ - done) * sizeof(float));
      }
    }
  }

  void start(const KeyBlock& block) override {
    for (const Piece& piece : block.pieces()) {
      int64_t column = piece.column & -kPanel;
      for (int64_t slot = piece.slot & -kPanel; slot < piece.slot + piece.count; slot += kPanel) {
        const std::byte* panel = piece.in(plane_) + plane_.codes_at(slot);
        if (task_.staging.keys) panel = stage(panel, keys + column * task_.staging.key_stride);
        if (column == 0) first_panel_ = panel;
        panel_offsets_[column / kPanel] = panel - first_panel_;
        column += kPanel;
      }
    }
  }

  void score(int64_t first, int64_t count, Columns columns, float* scores) override {
    std::array<Segment, ceil_div(kMaxLayerSize, kChunkDepth)> segments;
    size_t chunks = 0;
    for (int64_t done = 0; done < depth_; done += kChunkDepth, ++chunks) {
      segments[chunks] = {first_panel_ + done * step_bytes_,
                          done / kChunkDepth * task_.rows * kScoreStride,
                          std::min(kChunkDepth, depth_ - done)};
    }
    multiply_({.a = extra + first * kScoreStride,
               .segments = {segments.data(), chunks},
               .b_stride = step_bytes_,
               .panel_offsets = &panel_offsets_[columns.start / kPanel],
               .vectors = (columns.stop - columns.start) / kLanes,
               .c = scores + columns.start,
               .c_stride = kScoreStride,
               .lookahead = &task_.lookahead},
              count);
  }

 private:
  static constexpr int64_t kChunkDepth = kMaxColumns;

  const std::byte* stage(const std::byte* panel, float* to) const {
    with_format(plane_.format, [&](auto format) HWY_ATTR {
      if constexpr (!is_integer(format())) {  // Integer panels are never staged.
        Codec<format()>::stage(panel, nullptr, plane_.dim * kPanel, to);
      }
    });
    return reinterpret_cast<const std::byte*>(to);
  }

  const int64_t depth_;
  const int64_t step_bytes_;
  const Multiply multiply_;
  const std::byte* first_panel_ = nullptr;
  std::array<int64_t, kMaxColumns / kPanel> panel_offsets_;
};

/// For interleaved integer keys. Queries are rounded to int16, and meet the codes in pairs.
class IntegerScorer final : public PanelScorer {
 public:
  explicit IntegerScorer(TaskState& task) : PanelScorer(task, 2) {}

  [[nodiscard]] int64_t extra_floats() const override {
    return PanelScorer::extra_floats() + 2 * task_.rows;
  }

  void prepare_queries() override {
    for (int64_t row = 0; row < task_.rows; ++row) {
      rounded()[row] = round_query(queries + row * query_stride(), plane_.dim, plane_.format);
    }
    PanelScorer::prepare_queries();
  }

  void start(const KeyBlock& block) override {
    PanelScorer::start(block);
    affines_.load(plane_, block);
  }

  void score(int64_t first, int64_t count, Columns columns, float* scores) override {
    PanelScorer::score(first, count, columns, scores);
    Prefetcher<kPassBytes> ahead(task_.lookahead, count * (columns.stop - columns.start) / kPanel);
    for (int64_t row = 0; row < count; ++row) {
      apply_key_affines(scores + row * kScoreStride, columns.start, columns.stop,
                        rounded()[first + row], affines_, ahead);
    }
  }

 private:
  [[nodiscard]] RoundedRow* rounded() const {
    return reinterpret_cast<RoundedRow*>(extra + PanelScorer::extra_floats());
  }

  ColumnAffines<kMaxColumns> affines_;
};

/// For keys in rows and few queries. Channels fill the lanes, and each score is a sum across them.
class DotScorer final : public Scorer {
 public:
  explicit DotScorer(TaskState& task)
      : Scorer(task),
        dim_(std::max(plane_.dim, kLanes)),
        multiply_(task.row_tiles.score[task.staging.keys ? static_cast<size_t>(Format::kFloat32)
                                                         : RowTileKernels::place_of(plane_)]) {}

  /// A row that is shorter than a vector is always copied, and both sides are padded with zeros.
  void prepare_queries() override {
    for (int64_t row = 0; row < task_.rows; ++row) pad(queries + row * query_stride());
  }

  void start(const KeyBlock& block) override {
    block_columns_ = block.columns;
    if (task_.staging.keys) {
      const int64_t stride = task_.staging.key_stride;
      for (const Piece& piece : block.pieces()) stage_rows(plane_, piece, keys, stride);
      for (int64_t i = 0; i < block.columns; ++i) {
        pad(keys + i * stride);
        rows_[i] = reinterpret_cast<const std::byte*>(keys + i * stride);
      }
    } else {
      list_rows(plane_, block, rows_);
    }
    // The last tile scores a key over again, since a slot that is not in use may not be there.
    for (int64_t i = block.columns; i % kKeysPerTile != 0; ++i) rows_[i] = rows_[0];
  }

  void score(int64_t first, int64_t count, Columns columns, float* scores) override {
    multiply_({.rows = &rows_[columns.start],
               .count = std::min(columns.stop, block_columns_) - columns.start,
               .dim = dim_,
               .heads = task_.kv.kv_heads,
               .head_stride = plane_.head_stride,
               .height = count / task_.kv.kv_heads,
               .channels = queries + first * query_stride(),
               .channel_stride = query_stride(),
               .scores = scores + columns.start,
               .lookahead = &task_.lookahead});
  }

 private:
  void pad(float* row) const { std::fill(row + plane_.dim, row + dim_, 0.0F); }

  const int64_t dim_;
  const MultiplyRows multiply_;
  int64_t block_columns_ = 0;
  RowPointers rows_;
};

/// For keys in rows and many queries. The two swap roles, so that queries fill the lanes, and the
/// scores come out transposed.
class RowScorer final : public Scorer {
 public:
  explicit RowScorer(TaskState& task) : Scorer(task) {}

  [[nodiscard]] int64_t extra_floats() const override {
    return query_panel_floats() + kMaxColumns * kChunkRows;
  }

  void prepare_queries() override {
    const int64_t stride = query_stride();
    for (int64_t row = 0; row < round_up(task_.rows, kPanel); ++row) {
      float* to = extra + (row & -kPanel) * plane_.dim + row % kPanel;
      for (int64_t i = 0; i < plane_.dim; ++i) {
        to[i * kPanel] = row < task_.rows ? queries[row * stride + i] : 0;
      }
    }
  }

  void start(const KeyBlock& block) override {
    block_columns_ = block.columns;
    for (const Piece& piece : block.pieces()) {
      stage_rows(plane_, piece, keys, task_.staging.key_stride);
    }
  }

  void score(int64_t first, int64_t count, Columns columns, float* scores) override {
    const int64_t key_count = std::min(columns.stop, block_columns_) - columns.start;
    const int64_t lanes = round_up(count, kLanes);
    float* transposed = extra + query_panel_floats();
    const Segment segment{reinterpret_cast<std::byte*>(extra + first * plane_.dim), 0, plane_.dim};
    task_.staged({.a = keys + columns.start * task_.staging.key_stride,
                  .a_stride = task_.staging.key_stride,
                  .segments = {&segment, 1},
                  .b_stride = kPanel * 4,
                  .panel_stride = plane_.dim * kPanel * 4,
                  .vectors = lanes / kLanes,
                  .c = transposed,
                  .c_stride = lanes,
                  .lookahead = &task_.lookahead},
                 key_count);
    for (int64_t row = 0; row < lanes; row += kLanes) {
      for (int64_t key = 0; key < key_count; key += kBlockLanes) {
        const float* from = transposed + key * lanes + row;
        store_columns([&](int64_t i) HWY_ATTR { return hn::LoadU(DF(), from + i * lanes); },
                      scores + row * kScoreStride + columns.start + key, kScoreStride);
      }
    }
  }

 private:
  [[nodiscard]] int64_t query_panel_floats() const {
    return round_up(task_.rows, kPanel) * plane_.dim;
  }

  int64_t block_columns_ = 0;
};

/// For keys in rows and more queries than channels. Turning each block of keys into panels then
/// moves fewer floats than turning its scores would.
class TransposingScorer final : public Scorer {
 public:
  explicit TransposingScorer(TaskState& task)
      : Scorer(task), panel_floats_(round_up(plane_.dim, kLanes) * kPanel) {}

  [[nodiscard]] int64_t extra_floats() const override {
    return task_.staging.columns / kPanel * panel_floats_;
  }

  void start(const KeyBlock& block) override {
    const int64_t stride = task_.staging.key_stride;
    for (const Piece& piece : block.pieces()) stage_rows(plane_, piece, keys, stride);
    for (int64_t key = 0; key < round_up(block.columns, kPanel); key += kBlockLanes) {
      float* to = extra + key / kPanel * panel_floats_ + key % kPanel;
      // The last key fills up its panel, since stale floats could be slow subnormals.
      const float* rows[kBlockLanes];
      for (int64_t i = 0; i < kBlockLanes; ++i) {
        rows[i] = keys + std::min(key + i, block.columns - 1) * stride;
      }
      for (int64_t channel = 0, dim = plane_.dim; channel < dim; channel += kLanes) {
        store_columns([&](int64_t i) HWY_ATTR { return hn::LoadU(DF(), rows[i] + channel); },
                      to + channel * kPanel, kPanel);
      }
    }
  }

  void score(int64_t first, int64_t count, Columns columns, float* scores) override {
    const float* panels = extra + columns.start / kPanel * panel_floats_;
    const Segment segment{reinterpret_cast<const std::byte*>(panels), 0, plane_.dim};
    task_.staged({.a = queries + first * query_stride(),
                  .a_stride = query_stride(),
                  .segments = {&segment, 1},
                  .b_stride = kPanel * 4,
                  .panel_stride = panel_floats_ * 4,
                  .vectors = (columns.stop - columns.start) / kLanes,
                  .c = scores + columns.start,
                  .c_stride = kScoreStride,
                  .lookahead = &task_.lookahead},
                 count);
  }

 private:
  const int64_t panel_floats_;
};

/// Room for a scorer, so that a task allocates nothing.
using AnyScorer = std::variant<std::monostate, PanelScorer, IntegerScorer, DotScorer, RowScorer,
                               TransposingScorer>;

inline Scorer& make_scorer(TaskState& task, AnyScorer& room) {
  if (task.staging.dots) return room.emplace<DotScorer>(task);
  if (!task.kv.keys.interleaved()) {
    if (task.rows > task.kv.keys.dim) return room.emplace<TransposingScorer>(task);
    return room.emplace<RowScorer>(task);
  }
  if (is_integer(task.kv.keys.format)) return room.emplace<IntegerScorer>(task);
  return room.emplace<PanelScorer>(task);
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
