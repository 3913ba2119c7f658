// Walks the keys of a task in blocks that the kernel takes at once.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/kv_view.h"
#include "plan/plan.h"
#include "plan/query_bounds.h"

namespace pagedkv::cpu {

/// Consecutive keys of one span, and the columns of the score matrix that they take.
struct Piece {
  const Span* span;
  int64_t slot;
  int64_t count;
  int64_t column;

  /// Where the piece starts within its span.
  [[nodiscard]] int64_t skipped() const { return slot - span->first; }
  /// Its head, in a view of one head.
  [[nodiscard]] const std::byte* in(const PlaneView& plane) const {
    return plane.head(span->page, 0);
  }
};

struct KeyBlock {
  static constexpr int64_t kMaxPieces = 32;
  static constexpr int64_t kMaxColumns = 128;

  std::array<Piece, kMaxPieces> storage;
  int64_t piece_count = 0;
  int64_t columns = 0;  // Keys, and the padding that completes their panels.
  int64_t keys = 0;
  bool masked = false;  // Some query does not see some key.

  [[nodiscard]] std::span<const Piece> pieces() const {
    return {storage.data(), static_cast<size_t>(piece_count)};
  }
};

/// Rows of scores are this far apart: a power of two would put them all in a few sets of L1.
inline constexpr int64_t kScoreStride = KeyBlock::kMaxColumns + 16;

/// Yields only keys that some query sees; for a single token, exactly those that it sees.
class KeyWalker {
 public:
  struct Shape {
    int64_t panel;        // A key's column and slot are equal modulo this power of two.
    int64_t columns;      // Of a full block.
    int64_t max_columns;  // The last block may grow to this, to spare a short one after it.
    bool by_rank;  // A block then holds only keys that need the same rotation of the queries.
  };

  KeyWalker(const AttentionPlan& plan, std::span<const int32_t> tokens, std::span<const Span> spans,
            Shape shape);

  /// At the end, the block is left with no pieces.
  void next(KeyBlock& block);

 private:
  void skip_unseen_nodes(const Span& span, int64_t& start, int64_t& stop) const;

  const AttentionPlan& plan_;
  std::span<const int32_t> tokens_;
  std::span<const Span> spans_;
  Shape shape_;
  QueryBounds bounds_;
  int64_t done_ = 0;  // Keys of the first span.
};

/// The columns [start, stop) of `piece` that `query` sees, or, in a tree, may see.
struct Columns {
  int64_t start;
  int64_t stop;
};
Columns seen_columns(const Piece& piece, const Query& query);

/// Sets the scores in `columns` that `query` does not see to minus infinity.
void hide_unseen(const AttentionPlan& plan, const KeyBlock& block, const Query& query,
                 Columns columns, float* scores);

}  // namespace pagedkv::cpu
