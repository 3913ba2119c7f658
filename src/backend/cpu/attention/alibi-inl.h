// ALiBi: a score falls with the distance between its query and its key. Compiled once for each
// target.
#if defined(PAGEDKV_ALIBI_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_ALIBI_INL_H
#undef PAGEDKV_ALIBI_INL_H
#else
#define PAGEDKV_ALIBI_INL_H
#endif

#include <cmath>
#include <cstdint>

#include "backend/cpu/attention/key_blocks.h"
#include "backend/cpu/formats/convert-inl.h"
#include "plan/mask.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// Takes `slope` times its key's distance from each score that `query` may see. Positions are
/// subtracted as integers, so a near key's distance is exact however long the context is.
inline void subtract_distances(const AttentionPlan& plan, const KeyBlock& block, const Query& query,
                               float slope, float* scores) {
  const DF d;
  for (const Piece& piece : block.pieces()) {
    const Span& span = *piece.span;
    const int64_t first_key = piece.skipped() - piece.column;  // What column 0 would hold.
    const auto offset = [&](int64_t column) {
      const int64_t position = key_position(span, first_key + column, plan.queries.data());
      return static_cast<float>(position - query.position);
    };
    const Columns seen = seen_columns(piece, query);
    int64_t i = seen.start;
    for (; !span.in_tree() && i + kLanes <= seen.stop; i += kLanes) {
      const VF distances = hn::Abs(hn::Add(hn::Set(d, offset(i)), hn::Iota(d, 0)));
      hn::StoreU(hn::NegMulAdd(hn::Set(d, slope), distances, hn::LoadU(d, scores + i)), d,
                 scores + i);
    }
    for (; i < seen.stop; ++i) scores[i] -= slope * std::abs(offset(i));
  }
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
