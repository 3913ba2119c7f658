#include "backend/cpu/attention/task.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <utility>
#include <vector>

#include "backend/cpu/attention/key_blocks.h"
#include "backend/cpu/attention/row_runs.h"
#include "backend/cpu/attention/tiles.h"
#include "backend/cpu/formats/rows.h"
#include "backend/cpu/highway_config.h"
#include "backend/cpu/scratch.h"
#include "base/check.h"
#include "base/views.h"
#include "plan/mask.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/attention/task.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/attention/accumulator-inl.h"
#include "backend/cpu/attention/alibi-inl.h"
#include "backend/cpu/attention/scorer-inl.h"
#include "backend/cpu/attention/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {
namespace {

/// Writes the result of one query head from its whole state. `sums` is padded, and is overwritten.
void emit(const AttentionCall& call, int64_t token, int64_t head, float* sums, float maximum,
          float total) {
  const bool empty = sees_nothing(call.plan.queries[token]);
  float factor = 1;
  if (call.sink_logits != nullptr && !empty) {
    const float sink = call.sink_logits[head] * kLog2E;
    const float larger = std::max(maximum, sink);
    factor = std::exp2(maximum - larger);
    total = total * factor + std::exp2(sink - larger);
    maximum = larger;
  }
  const int64_t dim = call.kv.values.dim;
  const MutableTensorView& out = call.with.out;
  const float unit = unit_of(call.kv.values) * call.kv.values.head_scale(head / call.heads_per_kv);
  scale_row(sums, dim, hn::Set(DF(), empty ? 0 : factor / total * unit));
  call.kernels.rows.unmix(call.kv.values, sums);
  call.kernels.rows.store(sums, dim, out.dtype, address(out, token, head), out.strides[2]);
  if (call.with.lse) {
    *reinterpret_cast<float*>(address(*call.with.lse, token, head)) =
        (maximum + std::log2(total)) * std::numbers::ln2_v<float>;
  }
}

/// The query heads of some KV heads, for some tokens. Its rows are [KV head][token][query head].
class Task {
 public:
  Task(const AttentionCall& call, std::span<const int32_t> tokens, HeadRange heads)
      : call_(call),
        tokens_(tokens),
        heads_(heads),
        group_(call.heads_per_kv),
        head_rows_(std::ssize(tokens) * group_),
        rows_(heads.count * head_rows_),
        state_(call.kernels, call.kv, heads, head_rows_),
        chunk_rows_(state_.staging.streamed ? rows_ : std::min(rows_, kChunkRows)),
        scorer_(make_scorer(state_, scorer_room_)),
        accumulator_(make_accumulator(state_, accumulator_room_)),
        sum_stride_(accumulator_.sum_stride()) {
    borrow_scratch({{&scorer_.queries, rows_ * scorer_.query_stride()},
                    {&scorer_.extra, scorer_.extra_floats()},
                    {&scores_, round_up(chunk_rows_, kLanes) * kScoreStride},
                    {&maxima_, rows_},
                    {&totals_, rows_ * kLanes},
                    {&sums_, rows_ * sum_stride_},
                    {&scorer_.keys, scorer_.key_floats()},
                    {&accumulator_.values, accumulator_.value_floats()}});
    if (call.kv.latent) accumulator_.values = scorer_.keys;
    std::fill_n(maxima_, rows_, kNoMaximum);
    std::fill_n(totals_, rows_ * kLanes, 0.0F);
    std::fill_n(sums_, rows_ * sum_stride_, 0.0F);
  }

  void attend(std::span<const Span> spans) {
    const bool by_rank = call_.angles != nullptr && call_.rotation->by_rank;
    const int64_t panel = std::max(call_.kv.keys.panel, call_.kv.values.panel);
    KeyWalker walker(call_.plan, tokens_, spans, {panel, state_.staging.columns, by_rank});
    std::array<KeyBlock, 2> blocks;
    walker.next(blocks[0]);
    aim_lookahead(blocks[1], blocks[0]);
    state_.lookahead.fetch_all();
    const Span* rotated_for = nullptr;
    for (size_t i = 0; blocks[i].piece_count > 0; i ^= 1) {
      const KeyBlock& block = blocks[i];
      const Span& span = *block.storage[0].span;
      if (rotated_for == nullptr || (by_rank && !span.ranks_like(*rotated_for))) {
        load_queries(span);
        rotated_for = &span;
      }
      walker.next(blocks[i ^ 1]);
      aim_lookahead(block, blocks[i ^ 1]);
      scorer_.start(block);
      accumulator_.start(block);
      masked_ |= block.masked;
      for (int64_t row = 0; row < rows_; row += chunk_rows_) {
        attend_chunk(block, row, std::min(chunk_rows_, rows_ - row));
      }
    }
  }

  /// Whether a value that the token must not see may have reached its result. Such a value has
  /// weight 0, which is enough unless it is infinite or NaN.
  [[nodiscard]] bool may_be_tainted(int64_t index) const {
    if (!masked_) return false;
    VF poison = hn::Zero(DF());
    const int64_t dim = call_.kv.values.dim;
    for (int64_t head = 0; head < heads_.count * group_; ++head) {
      const int64_t row = row_of(index, head);
      for (int64_t i = 0; i < dim; i += kLanes) {
        const VF sum = hn::LoadN(DF(), sums_ + row * sum_stride_ + i, static_cast<size_t>(dim - i));
        poison = hn::Or(poison, hn::VecFromMask(DF(), hn::Not(hn::IsFinite(sum))));
      }
    }
    return !hn::AllFalse(DF(), hn::MaskFromVec(poison));
  }

  void finish(int64_t index, int64_t part) {
    const int64_t dim = call_.kv.values.dim;
    for (int64_t i = 0; i < heads_.count * group_; ++i) {
      const int64_t row = row_of(index, i);
      const int64_t head = heads_.first * group_ + i;
      float* sums = sums_ + row * sum_stride_;
      const float total = hn::ReduceSum(DF(), hn::LoadU(DF(), totals_ + row * kLanes));
      if (part == Job::kWhole) {
        emit(call_, tokens_[index], head, sums, maxima_[row], total);
      } else {
        float* to = std::copy_n(sums, dim, call_.part(part, head));
        to[0] = maxima_[row];
        to[1] = total;
      }
    }
  }

 private:
  [[nodiscard]] const Query& query_of(int64_t row) const {
    return call_.plan.queries[tokens_[row % head_rows_ / group_]];
  }
  [[nodiscard]] int64_t query_head_of(int64_t row) const {
    return (heads_.first + row / head_rows_) * group_ + row % group_;
  }
  /// The token and the query head are counted from the task's first.
  [[nodiscard]] int64_t row_of(int64_t index, int64_t head) const {
    return head / group_ * head_rows_ + index * group_ + head % group_;
  }

  /// Names what to prefetch while `block` is multiplied.
  void aim_lookahead(const KeyBlock& block, const KeyBlock& next) {
    state_.lookahead.reset(state_.staging.pace);
    if (state_.staging.streamed) {
      // Blocks of several heads are large, so each plane is fetched while the other is multiplied.
      look_ahead_to_values(state_.kv, block, state_.lookahead);
      look_ahead_to_keys(state_.kv, next, state_.lookahead);
      return;
    }
    for (const Piece& piece : next.pieces()) {
      look_ahead(state_.kv.keys, piece, state_.lookahead);
      if (!call_.kv.latent) look_ahead(state_.kv.values, piece, state_.lookahead);
    }
  }

  void load_queries(const Span& span) {
    const TensorView& q = call_.with.q;
    const PlaneView& keys = call_.kv.keys;
    const int64_t stride = scorer_.query_stride();
    const float unit = unit_of(keys);
    float* rows = scorer_.queries;
    for (int64_t row = 0; row < rows_; row += group_) {
      const int32_t token = tokens_[row % head_rows_ / group_];
      const int64_t head = query_head_of(row);
      const float scale = call_.with.score.factor(unit * keys.head_scale(head / group_));
      for (int64_t i = 0; i < group_; ++i) {
        call_.kernels.rows.load(q.dtype, address(q, token, head + i), q.strides[2], keys.dim,
                                rows + i * stride);
      }
      if (call_.angles != nullptr) {
        const Query& query = call_.plan.queries[token];
        const int64_t position = call_.rotation->by_rank ? query.rank(span) : query.position;
        call_.angles->rotate(*call_.rotation, token, position, rows, group_, stride);
      }
      for (int64_t i = 0; i < group_; ++i, rows += stride) {
        call_.kernels.rows.mix(keys, rows);
        scale_row(rows, keys.dim, hn::Set(DF(), scale));
      }
    }
    scorer_.prepare_queries();
  }

  /// The whole panels in which these rows see something.
  [[nodiscard]] Columns columns_for(const KeyBlock& block, int64_t first, int64_t count) const {
    if (!block.masked) return {0, round_up(block.columns, kPanel)};
    Columns all{block.columns, 0};
    const int64_t last = std::min(first + count, head_rows_) - 1;
    for (int64_t index = first / group_; index <= last / group_; ++index) {
      for (const Piece& piece : block.pieces()) {
        const Columns seen = seen_columns(piece, call_.plan.queries[tokens_[index]]);
        if (seen.start == seen.stop) continue;
        all = {std::min(all.start, seen.start), std::max(all.stop, seen.stop)};
      }
    }
    return all.stop == 0 ? Columns{0, 0} : Columns{all.start & -kPanel, round_up(all.stop, kPanel)};
  }

  void attend_chunk(const KeyBlock& block, int64_t first, int64_t count) {
    const Columns columns = columns_for(block, first, count);
    const int64_t width = columns.stop - columns.start;
    if (width == 0) return;
    scorer_.score(first, count, columns, scores_);
    const bool hides = block.masked || block.keys != width;
    for (int64_t row = first; row < first + count; ++row) {
      float* scores = scores_ + (row - first) * kScoreStride;
      ScoreRow computed{scores + columns.start, width};
      call_.with.score.apply(computed);
      if (call_.alibi_slopes != nullptr) {
        const float slope = call_.alibi_slopes[query_head_of(row)] * kLog2E;
        subtract_distances(call_.plan, block, query_of(row), slope, scores);
      }
      if (hides) hide_unseen(call_.plan, block, query_of(row), columns, scores);
      weigh_scores(scores + columns.start, width,
                   {maxima_ + row, totals_ + row * kLanes, sums_ + row * sum_stride_, sum_stride_});
    }
    accumulator_.add(block, scores_, count, columns, sums_ + first * sum_stride_);
  }

  const AttentionCall& call_;
  const std::span<const int32_t> tokens_;
  const HeadRange heads_;
  const int64_t group_;
  const int64_t head_rows_;
  const int64_t rows_;
  TaskState state_;
  const int64_t chunk_rows_;
  AnyScorer scorer_room_;
  AnyAccumulator accumulator_room_;
  Scorer& scorer_;
  ValueAccumulator& accumulator_;
  const int64_t sum_stride_;
  bool masked_ = false;
  float* scores_ = nullptr;
  float* maxima_ = nullptr;
  float* totals_ = nullptr;
  float* sums_ = nullptr;
};

void run(const AttentionCall& call, const Job& job, HeadRange heads) {
  std::vector<size_t> tainted;
  Task task(call, job.tokens, heads);
  task.attend(job.spans);
  for (size_t i = 0; i < job.tokens.size(); ++i) {
    if (task.may_be_tainted(static_cast<int64_t>(i))) {
      tainted.push_back(i);
    } else {
      task.finish(static_cast<int64_t>(i), job.parts[i]);
    }
  }
  // A task for a single token loads only the keys that it sees.
  for (const size_t i : tainted) {
    Task alone(call, job.tokens.subspan(i, 1), heads);
    alone.attend(job.spans);
    alone.finish(0, job.parts[i]);
  }
}

void merge(const AttentionCall& call, const Merge& merge, int64_t kv_head) {
  const int64_t dim = call.kv.values.dim;
  const int64_t group = call.heads_per_kv;
  float* sums = nullptr;
  borrow_scratch({{&sums, round_up(dim, kLanes)}});
  for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    float maximum = kNoMaximum;
    for (int64_t i = 0; i < merge.part_count; ++i) {
      maximum = std::max(maximum, call.part(merge.first_part + i, head)[dim]);
    }
    float total = 0;
    std::fill_n(sums, round_up(dim, kLanes), 0.0F);
    for (int64_t i = 0; i < merge.part_count; ++i) {
      const float* part = call.part(merge.first_part + i, head);
      const float factor = hn::GetLane(exp2_of_negative(hn::Set(DF(), part[dim] - maximum)));
      total += factor * part[dim + 1];
      for (int64_t j = 0; j < dim; ++j) sums[j] += factor * part[j];
    }
    emit(call, merge.token, head, sums, maximum, total);
  }
}

}  // namespace

extern constexpr AttentionKernels kAttention{kPanel, streamed_rows, run, merge};

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
