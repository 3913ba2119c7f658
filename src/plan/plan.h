// What a step asks of a back end, as plain data. A "token" is an index among the new tokens of the
// whole batch. A page's number is multiplied by the page stride of a view (backend/kv_view.h). A
// `Cache` has pages of several sizes, so it numbers them by byte address, with a stride of 1.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace pagedkv {

struct Slot {
  int64_t page = 0;
  int64_t index = 0;
};

/// The first `slots` tokens of a page, for every layer of the group.
struct PageCopy {
  size_t group = 0;
  int64_t from = 0;
  int64_t to = 0;
  int64_t slots = 0;
};

/// A whole page or snapshot that gets another address.
struct PageMove {
  int64_t from = 0;
  int64_t to = 0;
  int64_t bytes = 0;
};

/// One token, for every layer of the group. Moves run in order.
struct SlotMove {
  size_t group = 0;
  Slot from;
  Slot to;
};

/// In place of a snapshot's address: the states have their initial values.
inline constexpr int64_t kInitialStates = -1;

/// Where the new tokens go.
struct WritePlan {
  std::vector<int64_t> positions;        // [token]
  std::vector<std::vector<Slot>> slots;  // [group][token]
  std::vector<int64_t> states_before;    // [sequence]: the address of its latest snapshot.
  std::vector<int64_t> states_after;     // [sequence], or [token] in a `per_token` step.
};

/// Consecutive keys within one page.
struct Span {
  static constexpr int32_t kNoTree = -1;

  int64_t page = 0;
  int64_t position = 0;       // Of the first key. Tree nodes have theirs in their `Query`.
  int64_t hidden_before = 0;  // The earlier keys that `keep` hid.
  int32_t first = 0;          // The slot of the first key.
  int32_t count = 0;
  int32_t token = kNoTree;  // For nodes of a tree: the token of the first key.
  bool sink = false;        // These keys outlast the slide.

  auto operator<=>(const Span&) const = default;  // NOLINT(modernize-use-nullptr)

  [[nodiscard]] constexpr bool in_tree() const { return token != kNoTree; }

  /// Whether `Query::rank` is the same for both.
  [[nodiscard]] bool ranks_like(const Span& other) const {
    return sink == other.sink && hidden_before == other.hidden_before;
  }
};

/// Where one token stands, and the bounds of what it sees. plan/mask.h applies them.
struct Query {
  int64_t position = 0;      // For RoPE, and as a key in a tree.
  int64_t first_sink = 0;    // The first position that it sees in sink spans.
  int64_t first_recent = 0;  // The first one in other spans.
  int64_t last_visible = 0;  // Negative if, and only if, it sees no key at all.
  // Added to a span's `hidden_before`: the position to rotate this query to, so that its distance
  // from those keys counts visible keys only.
  int64_t sink_rank = 0;
  int64_t recent_rank = 0;
  // In a tree, the depth-first numbers that this node and its descendants take.
  int32_t enter = 0;
  int32_t leave = 0;

  [[nodiscard]] constexpr int64_t rank(const Span& span) const {
    return (span.sink ? sink_rank : recent_rank) + span.hidden_before;
  }
};

/// A set of tokens that attend over a list of spans together, so that those keys are read once.
/// A token's attention is the merge of the results of all its passes.
struct Pass {
  size_t first_span = 0;
  size_t span_count = 0;
  size_t first_token = 0;  // In `AttentionPlan::tokens`.
  size_t token_count = 0;
};

/// The attention of one batch. It serves every layer that has the same pages and window.
struct AttentionPlan {
  std::vector<Query> queries;  // [token]
  std::vector<Span> spans;
  std::vector<int32_t> tokens;  // Those of a pass rise.
  std::vector<Pass> passes;
};

/// The most that the arrays of an `AttentionPlan` hold, however often it is made again.
struct PlanCapacity {
  int64_t queries = 0;
  int64_t spans = 0;
  int64_t shared_tokens = 0;  // The entries of `tokens` that name a token with several passes.
};

}  // namespace pagedkv
