#include "backend/cpu/attention/key_blocks.h"

#include <algorithm>
#include <limits>

#include "plan/mask.h"

namespace pagedkv::cpu {

KeyWalker::KeyWalker(const AttentionPlan& plan, std::span<const int32_t> tokens,
                     std::span<const Span> spans, Shape shape)
    : plan_(plan), tokens_(tokens), spans_(spans), shape_(shape), bounds_(plan, tokens) {}

void KeyWalker::skip_unseen_nodes(const Span& span, int64_t& start, int64_t& stop) const {
  const Query& query = plan_.queries[tokens_[0]];
  const auto seen = [&](int64_t i) { return sees(query, span, i, plan_.queries.data()); };
  while (start < stop && !seen(start)) ++start;
  int64_t end = start;
  while (end < stop && seen(end)) ++end;
  stop = end;
}

void KeyWalker::next(KeyBlock& block) {
  block.piece_count = block.columns = block.keys = 0;
  block.masked = false;
  const bool alone = tokens_.size() == 1;
  const int64_t lane_mask = shape_.panel - 1;
  while (!spans_.empty() && block.piece_count < KeyBlock::kMaxPieces) {
    const Span& span = spans_.front();
    int64_t start = std::max(done_, bounds_.start(span));
    int64_t stop = bounds_.stop(span);
    if (alone && span.in_tree()) skip_unseen_nodes(span, start, stop);
    if (start >= stop) {
      spans_ = spans_.subspan(1);
      done_ = 0;
      continue;
    }
    if (shape_.by_rank && block.piece_count > 0 && !span.ranks_like(*block.storage[0].span)) return;
    const int64_t slot = span.first + start;
    const int64_t column = block.columns + (slot & lane_mask);
    const bool ends = spans_.size() == 1 && column + stop - start <= shape_.max_columns;
    if (!ends && block.columns >= shape_.columns) return;
    const int64_t count = ends ? stop - start : std::min(stop - start, shape_.columns - column);
    block.storage[block.piece_count++] = {&span, slot, count, column};
    block.columns = (column + count + lane_mask) & ~lane_mask;
    block.keys += count;
    block.masked |= !alone && !bounds_.all_see(span, start, start + count);
    done_ = start + count;
  }
}

Columns seen_columns(const Piece& piece, const Query& query) {
  const KeyRange keys = keys_in_view(query, *piece.span);
  const int64_t start = std::clamp<int64_t>(keys.start - piece.skipped(), 0, piece.count);
  const int64_t stop = std::clamp<int64_t>(keys.stop - piece.skipped(), start, piece.count);
  return {piece.column + start, piece.column + stop};
}

void hide_unseen(const AttentionPlan& plan, const KeyBlock& block, const Query& query,
                 Columns columns, float* scores) {
  constexpr float kHidden = -std::numeric_limits<float>::infinity();
  int64_t done = columns.start;
  for (const Piece& piece : block.pieces()) {
    const Columns seen = seen_columns(piece, query);
    if (seen.start == seen.stop) continue;
    std::fill(scores + done, scores + seen.start, kHidden);
    done = seen.stop;
    if (!piece.span->in_tree()) continue;
    for (int64_t i = 0; i < piece.count; ++i) {
      if (!sees(query, *piece.span, piece.skipped() + i, plan.queries.data()))
        scores[piece.column + i] = kHidden;
    }
  }
  std::fill(scores + done, scores + columns.stop, kHidden);
}

}  // namespace pagedkv::cpu
