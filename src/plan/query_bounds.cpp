#include "plan/query_bounds.h"

#include <algorithm>

#include "plan/mask.h"

namespace pagedkv {

QueryBounds::QueryBounds(const AttentionPlan& plan, std::span<const int32_t> tokens)
    : any_(plan.queries[tokens[0]]), all_(any_) {
  for (const int64_t token : tokens) {
    const Query& query = plan.queries[token];
    any_.last_visible = std::max(any_.last_visible, query.last_visible);
    any_.first_sink = std::min(any_.first_sink, query.first_sink);
    any_.first_recent = std::min(any_.first_recent, query.first_recent);
    all_.last_visible = std::min(all_.last_visible, query.last_visible);
    all_.first_sink = std::max(all_.first_sink, query.first_sink);
    all_.first_recent = std::max(all_.first_recent, query.first_recent);
    last_token_ = std::max(last_token_, token);
  }
}

int64_t QueryBounds::start(const Span& span) const {
  return std::max<int64_t>(0, keys_in_view(any_, span).start);
}

int64_t QueryBounds::stop(const Span& span) const {
  // A node's ancestors come before it in the batch.
  const int64_t stop =
      span.in_tree() ? last_token_ - span.token + 1 : keys_in_view(any_, span).stop;
  return std::min<int64_t>(span.count, stop);
}

bool QueryBounds::all_see(const Span& span, int64_t start, int64_t stop) const {
  const KeyRange seen = keys_in_view(all_, span);
  return !span.in_tree() && seen.start <= start && stop <= seen.stop;
}

}  // namespace pagedkv
