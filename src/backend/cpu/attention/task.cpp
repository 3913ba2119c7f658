#include "backend/cpu/attention/task.h"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "backend/cpu/attention/block_runs.h"
#include "backend/cpu/attention/key_blocks.h"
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
#include "backend/cpu/attention/results-inl.h"
#include "backend/cpu/attention/scorer-inl.h"
#include "backend/cpu/attention/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {
namespace {

KeyWalker walk_keys(const AttentionCall& call, std::span<const int32_t> tokens,
                    std::span<const Span> spans, const Staging& staging) {
  const bool by_rank = call.angles != nullptr && call.rotation->by_rank;
  const int64_t panel = std::max(call.kv.keys.panel, call.kv.values.panel);
  return {call.plan, tokens, spans, {panel, staging.columns, staging.max_columns, by_rank}};
}

/// Adds what the task for `share` reads first.
void look_ahead_to_start(const AttentionCall& call, const Share& share, Lookahead& lookahead) {
  const Job& job = *share.job;
  const Staging staging(call.kv, share.heads.count, std::ssize(job.tokens) * call.heads_per_kv,
                        job.keys);
  KeyBlock block;
  walk_keys(call, job.tokens, job.spans, staging).next(block);
  const auto look_ahead = staging.streamed ? look_ahead_to_keys : look_ahead_to_head;
  look_ahead(heads_of(call.kv, share.heads), block, lookahead);
}

/// The query heads of some KV heads, for some tokens. Its rows are [KV head][token][query head].
/// The heads take each block in turns, except that streamed ones all share one turn.
class Task {
 public:
  Task(const AttentionCall& call, const Job& job, std::span<const int32_t> tokens, HeadRange heads,
       Lookahead& lookahead)
      : call_(call),
        job_(job),
        tokens_(tokens),
        heads_(heads),
        group_(call.heads_per_kv),
        head_rows_(std::ssize(tokens) * group_),
        rows_(heads.count * head_rows_),
        state_(call.kernels, call.kv, heads, head_rows_, job.keys, lookahead),
        first_turn_(state_.kv),
        turns_(heads.count / state_.kv.kv_heads),
        chunk_rows_(state_.staging.streamed ? rows_ : std::min(head_rows_, kChunkRows)),
        scorer_(make_scorer(state_, scorer_room_)),
        accumulator_(make_accumulator(state_, accumulator_room_)),
        sum_stride_(accumulator_.sum_stride()) {
    borrow_scratch({{&scorer_.queries, rows_ * scorer_.query_stride()},
                    {&scorer_.extra, scorer_.extra_floats()},
                    {&scores_, round_up(chunk_rows_, kLanes) * kScoreStride},
                    {&maxima_, rows_},
                    {&offsets_, rows_},
                    {&row_to_write_, writes() ? call.new_rows->scratch_floats() : 0},
                    {&totals_, rows_ * kLanes},
                    {&sums_, rows_ * sum_stride_},
                    {&scorer_.keys, scorer_.key_floats()},
                    {&accumulator_.values, accumulator_.value_floats()}});
    if (call.kv.latent) accumulator_.values = scorer_.keys;
    std::fill_n(maxima_, rows_, kNoMaximum);
    std::fill_n(offsets_, rows_, 0.0F);
    std::fill_n(totals_, rows_ * kLanes, 0.0F);
    std::fill_n(sums_, rows_ * sum_stride_, 0.0F);
  }

  /// The lookahead holds the task's start. `look_further` adds what follows its end.
  void attend(const std::function<void()>& look_further) {
    const bool by_rank = call_.angles != nullptr && call_.rotation->by_rank;
    KeyWalker walker = walk_keys(call_, tokens_, job_.spans, state_.staging);
    std::array<KeyBlock, 2> blocks;
    walker.next(blocks[0]);
    state_.lookahead.fetch_all();
    if (turns_ > 1) look_ahead_to(blocks[0], blocks[0]);
    const Span* rotated_for = nullptr;
    for (size_t i = 0; blocks[i].piece_count > 0; i ^= 1) {
      const KeyBlock& block = blocks[i];
      const Span& span = *block.storage[0].span;
      if (rotated_for == nullptr || (by_rank && !span.ranks_like(*rotated_for))) {
        load_queries(span);
        rotated_for = &span;
      }
      KeyBlock& next = blocks[i ^ 1];
      walker.next(next);
      const bool last = next.piece_count == 0;
      masked_ |= block.masked;
      for (int64_t turn = 0; turn < turns_; ++turn) {
        if (turn + 1 < turns_) {
          state_.lookahead.repeat((turn + 1) * first_turn_.keys.head_stride);
        } else {
          look_ahead_to(block, next);
          if (last) look_further();
        }
        if (last && writes()) write_own_row(turn);
        attend_turn(block, turn);
        // After the very last turn, the next task's start arrives while the results are stored.
        if (!last || turn + 1 < turns_) state_.lookahead.fetch_all();
      }
    }
  }

  /// Whether a value that the token must not see may have reached its result. Such a value has
  /// weight 0, which is enough unless it is infinite or NaN. Each KV head is judged by itself, so
  /// that it does not matter which of them share a task.
  [[nodiscard]] bool may_be_tainted(int64_t index, int64_t kv_head) const {
    if (!masked_) return false;
    VF poison = hn::Zero(DF());
    const int64_t dim = call_.kv.values.dim;
    const int64_t first = first_row_of(index, kv_head);
    for (int64_t row = first; row < first + group_; ++row) {
      for (int64_t i = 0; i < dim; i += kLanes) {
        const VF sum = hn::LoadN(DF(), sums_ + row * sum_stride_ + i, static_cast<size_t>(dim - i));
        poison = hn::Or(poison, hn::VecFromMask(DF(), hn::Not(hn::IsFinite(sum))));
      }
    }
    return !hn::AllFalse(DF(), hn::MaskFromVec(poison));
  }

  void finish(int64_t index, int64_t kv_head, Part part) {
    const int64_t dim = call_.kv.values.dim;
    for (int64_t i = 0; i < group_; ++i) {
      const int64_t row = first_row_of(index, kv_head) + i;
      const int64_t head = kv_head * group_ + i;
      float* sums = sums_ + row * sum_stride_;
      const float total = hn::ReduceSum(DF(), hn::LoadU(DF(), totals_ + row * kLanes));
      const float maximum = maxima_[row] + (scores_take_offsets() ? 0 : offsets_[row]);
      if (part.merge == Part::kWhole) {
        emit(call_, tokens_[index], head, sums, maximum, total);
      } else {
        float* to = std::copy_n(sums, dim, call_.part(part.index, head));
        to[0] = maximum;
        to[1] = total;
      }
    }
  }

 private:
  [[nodiscard]] bool writes() const { return call_.new_rows != nullptr && job_.ends_with_own_key; }
  /// A softmax ignores what is added to all its scores, so the offsets can wait for `finish`. Only
  /// a soft cap needs them sooner.
  [[nodiscard]] bool scores_take_offsets() const {
    return call_.with.score.softcap > 0 && call_.kv.normalization.is_set();
  }
  [[nodiscard]] const Query& query_of(int64_t row) const {
    return call_.plan.queries[tokens_[row % head_rows_ / group_]];
  }
  [[nodiscard]] int64_t query_head_of(int64_t row) const {
    return (heads_.first + row / head_rows_) * group_ + row % group_;
  }
  /// `index` counts the task's tokens.
  [[nodiscard]] int64_t first_row_of(int64_t index, int64_t kv_head) const {
    return (kv_head - heads_.first) * head_rows_ + index * group_;
  }

  /// Names what to prefetch while `block` is multiplied for the last time.
  void look_ahead_to(const KeyBlock& block, const KeyBlock& next) {
    state_.lookahead.reset(state_.staging.pace,
                           state_.staging.dots ? Lookahead::kRowStreams : Lookahead::kStreams);
    if (!state_.staging.streamed) return look_ahead_to_head(first_turn_, next, state_.lookahead);
    // Blocks of several heads are large, so each plane is fetched while the other is multiplied.
    look_ahead_to_values(first_turn_, block, state_.lookahead);
    look_ahead_to_keys(first_turn_, next, state_.lookahead);
  }

  void write_own_row(int64_t turn) {
    for (int64_t head = 0; head < first_turn_.kv_heads; ++head) {
      call_.new_rows->write(tokens_[0], heads_.first + turn + head, row_to_write_);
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
        if (call_.kv.normalization.is_set()) spread_query(row + i, head / group_, rows);
        call_.kernels.rows.mix(keys, rows);
        scale_row(rows, keys.dim, hn::Set(DF(), scale));
      }
    }
    scorer_.prepare_queries();
  }

  void spread_query(int64_t row, int64_t kv_head, float* query) {
    const int64_t dim = call_.kv.keys.dim;
    const float offset =
        call_.with.score.factor() *
        call_.kernels.rows.spread_query(call_.kv.normalization.head(kv_head, dim), dim, query);
    // A `by_rank` query gets a new offset for each run of keys. The maximum so far is kept without
    // the offset, so it moves by the difference.
    if (!scores_take_offsets()) maxima_[row] += offsets_[row] - offset;
    offsets_[row] = offset;
  }

  /// The whole panels in which these rows see something.
  [[nodiscard]] Columns columns_for(const KeyBlock& block, int64_t first, int64_t count) const {
    if (!block.masked) return {0, round_up(block.columns, kPanel)};
    Columns all{block.columns, 0};
    first %= head_rows_;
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

  void attend_turn(const KeyBlock& block, int64_t turn) {
    state_.kv.keys.data = first_turn_.keys.head(0, turn);
    state_.kv.values.data = first_turn_.values.head(0, turn);
    scorer_.start(block);
    accumulator_.start(block);
    const int64_t turn_rows = first_turn_.kv_heads * head_rows_;
    for (int64_t row = 0; row < turn_rows; row += chunk_rows_) {
      attend_chunk(block, turn * turn_rows + row, std::min(chunk_rows_, turn_rows - row));
    }
  }

  void attend_chunk(const KeyBlock& block, int64_t first, int64_t count) {
    const Columns columns = columns_for(block, first, count);
    const int64_t width = columns.stop - columns.start;
    if (width == 0) return;
    scorer_.score(first, count, columns, scores_);
    const bool hides = block.masked || block.keys != width;
    const bool changes = hides || call_.with.score.softcap > 0 || call_.alibi_slopes != nullptr;
    for (int64_t row = first; changes && row < first + count; ++row) {
      float* scores = scores_ + (row - first) * kScoreStride;
      ScoreRow computed{scores + columns.start, width};
      if (scores_take_offsets()) computed.add(offsets_[row]);
      call_.with.score.apply(computed);
      if (call_.alibi_slopes != nullptr) {
        const float slope = call_.alibi_slopes[query_head_of(row)] * kLog2E;
        subtract_distances(call_.plan, block, query_of(row), slope, scores);
      }
      if (hides) hide_unseen(call_.plan, block, query_of(row), columns, scores);
    }
    weigh_scores(
        scores_ + columns.start, count, width,
        {maxima_ + first, totals_ + first * kLanes, sums_ + first * sum_stride_, sum_stride_},
        state_.lookahead);
    accumulator_.add(block, scores_, count, columns, sums_ + first * sum_stride_);
  }

  const AttentionCall& call_;
  const Job& job_;
  const std::span<const int32_t> tokens_;
  const HeadRange heads_;
  const int64_t group_;
  const int64_t head_rows_;
  const int64_t rows_;
  TaskState state_;
  const KvView first_turn_;
  const int64_t turns_;
  const int64_t chunk_rows_;
  AnyScorer scorer_room_;
  AnyAccumulator accumulator_room_;
  Scorer& scorer_;
  ValueAccumulator& accumulator_;
  const int64_t sum_stride_;
  bool masked_ = false;
  float* scores_ = nullptr;
  float* row_to_write_ = nullptr;
  float* maxima_ = nullptr;
  float* offsets_ = nullptr;  // What the keys' center adds to each score of a row.
  float* totals_ = nullptr;
  float* sums_ = nullptr;
};

/// Returns the thread's next share, which it claims early so that its reads never pause.
Share run(const AttentionCall& call, ShareQueue& queue, const Share& share, Lookahead& lookahead) {
  const Job& job = *share.job;
  std::optional<Share> next;
  const auto claim_next = [&] {
    next = queue.claim(share);
    if (next->job != nullptr) look_ahead_to_start(call, *next, lookahead);
  };
  Task task(call, job, job.tokens, share.heads, lookahead);
  task.attend(std::cref(claim_next));
  if (!next) claim_next();  // The walker found no key that a query sees.
  std::vector<std::pair<int64_t, int64_t>> tainted;
  for (int64_t i = 0; i < std::ssize(job.tokens); ++i) {
    for (int64_t head = share.heads.first; head < share.heads.stop(); ++head) {
      if (task.may_be_tainted(i, head)) {
        tainted.emplace_back(i, head);
      } else {
        task.finish(i, head, job.parts[i]);
      }
    }
  }
  // A task for a single token loads only the keys that it sees.
  for (const auto& [i, head] : tainted) {
    Task alone(call, job, job.tokens.subspan(i, 1), {head, 1}, lookahead);
    alone.attend([] {});
    alone.finish(0, head, job.parts[i]);
  }
  return *next;
}

void work(const AttentionCall& call, ShareQueue& queue) {
  Share share = queue.claim();
  if (share.job == nullptr) return;
  Lookahead lookahead;
  look_ahead_to_start(call, share, lookahead);
  while (share.job != nullptr) {
    const Share done = std::exchange(share, run(call, queue, share, lookahead));
    for (const Part& part : done.job->parts) {
      if (part.merge == Part::kWhole) continue;
      for (int64_t head = done.heads.first; head < done.heads.stop(); ++head) {
        if (queue.completes(part.merge, head)) merge(call, call.merges[part.merge], head);
      }
    }
    queue.check_interrupt();
  }
}

}  // namespace

extern constexpr AttentionKernels kAttention{kPanel, joined_rows, work, merge};

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
