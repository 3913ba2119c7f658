// Which keys a query sees. This is the only definition: the schedules and the kernels of every
// device call it.
#pragma once

#include <cstdint>

#include "plan/plan.h"

namespace pagedkv {

/// Keys [start, stop), counted from the first of a span. They may reach past either end of it.
struct KeyRange {
  int64_t start;
  int64_t stop;
};

constexpr int64_t first_visible(const Query& query, const Span& span) {
  return span.sink ? query.first_sink : query.first_recent;
}

/// The keys of `span` that `query` sees. For a tree it is the whole span, and `sees` picks nodes.
constexpr KeyRange keys_in_view(const Query& query, const Span& span) {
  if (span.in_tree()) return {0, span.count};
  return {first_visible(query, span) - span.position, query.last_visible + 1 - span.position};
}

/// Whether `query` sees key `index` of `span`. `queries` are those of the whole plan.
constexpr bool sees(const Query& query, const Span& span, int64_t index, const Query* queries) {
  if (span.in_tree()) {
    const Query& node = queries[span.token + index];
    const bool is_ancestor = node.enter <= query.enter && query.enter < node.leave;
    return is_ancestor && node.position >= first_visible(query, span);
  }
  const KeyRange keys = keys_in_view(query, span);
  return keys.start <= index && index < keys.stop;
}

/// The position of key `index` of `span`. In a tree it follows from the node's depth.
constexpr int64_t key_position(const Span& span, int64_t index, const Query* queries) {
  return span.in_tree() ? queries[span.token + index].position : span.position + index;
}

/// Such a query gets zeros and a log-sum-exp of minus infinity, where the softmax would be 0 / 0.
constexpr bool sees_nothing(const Query& query) { return query.last_visible < 0; }

}  // namespace pagedkv
