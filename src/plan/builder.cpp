#include "plan/builder.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "plan/bidirectional.h"

namespace pagedkv {
namespace {

// Back ends split work between spans, so a large page yields several.
constexpr int64_t kMaxSpan = 256;
// A plan of fixed capacity reserves a partial result for each, so a very large batch shares less.
constexpr int64_t kMaxSharedTokens = 2048;

// In a larger tree, multiplying every node with every earlier one would be mostly waste. Its nodes
// go in groups, each of which meets only its own ancestors.
constexpr int64_t kMaxDenseTree = 256;
constexpr int64_t kTreeGroup = 64;
// Masking a shorter gap between ancestors costs less than one more span.
constexpr int64_t kMinTreeGap = 16;

/// The nodes of `group` and their ancestors, with short gaps filled. `marks` has an item for each
/// node, and is kept from one group to the next.
std::vector<Range> with_ancestors(std::span<const int64_t> parents, Range group,
                                  std::vector<int64_t>& marks) {
  std::vector<int64_t> nodes;
  for (int64_t node = group.start; node < group.stop; ++node) {
    for (int64_t at = node; at >= 0 && marks[at] != group.stop; at = parents[at]) {
      marks[at] = group.stop;
      nodes.push_back(at);
    }
  }
  std::ranges::sort(nodes);
  std::vector<Range> runs;
  for (const int64_t node : nodes) {
    if (runs.empty() || node - runs.back().stop >= kMinTreeGap) runs.push_back({node, node});
    runs.back().stop = node + 1;
  }
  return runs;
}

/// Counts the hidden positions below a given one.
class HiddenCounter {
 public:
  explicit HiddenCounter(const RangeSet& hidden) : ranges_(hidden.ranges()) {
    for (const Range range : ranges_) totals_.push_back(total() + range.stop - range.start);
  }

  [[nodiscard]] int64_t below(int64_t position) const {
    const auto count =
        std::ranges::lower_bound(ranges_, position, {}, &Range::start) - ranges_.begin();
    if (count == 0) return 0;
    return totals_[count - 1] - std::max<int64_t>(0, ranges_[count - 1].stop - position);
  }

  [[nodiscard]] int64_t total() const { return totals_.empty() ? 0 : totals_.back(); }

 private:
  std::span<const Range> ranges_;
  std::vector<int64_t> totals_;
};

/// Numbers a forest depth first, so that ancestry is a test on intervals.
void number_tree(std::span<const int64_t> parents, std::span<Query> nodes) {
  std::vector<int32_t> sizes(parents.size(), 1);
  for (size_t i = parents.size(); i-- > 0;) {
    if (parents[i] >= 0) sizes[parents[i]] += sizes[i];
  }
  int32_t next_root = 0;
  for (size_t i = 0; i < parents.size(); ++i) {
    int32_t& next = parents[i] < 0 ? next_root : nodes[parents[i]].leave;
    nodes[i].enter = next;
    nodes[i].leave = next + 1;  // Reaches its final value as the children are numbered.
    next += sizes[i];
  }
}

/// Adds the keys of `range` as copies of `span`, cut where pages end.
void add_keys(Range range, Span span, int64_t page_size, const PageFinder& page_at,
              std::vector<Span>& spans) {
  for (span.position = range.start; span.position < range.stop; span.position += span.count) {
    const int64_t slot = span.position % page_size;
    span.page = page_at(span.position / page_size);
    span.first = static_cast<int32_t>(slot);
    span.count = static_cast<int32_t>(
        std::min({range.stop - span.position, page_size - slot, kMaxSpan - slot % kMaxSpan}));
    spans.push_back(span);
    if (span.in_tree()) span.token += span.count;
  }
}

/// Adds the queries and the spans of one request.
class RequestPlanner {
 public:
  RequestPlanner(const PlanRequest& request, const Visibility& visibility, int64_t page_size,
                 Window window, AttentionPlan& plan)
      : page_size_(page_size),
        window_(window),
        request_(request),
        visibility_(visibility),
        hidden_(visibility.hidden),
        plan_(plan) {}

  void add_queries() {
    for (const int64_t position : request_.positions) {
      const int64_t slid = visibility_.first_recent(position, {});
      const int64_t slid_out =
          slid - visibility_.sinks - (hidden_.below(slid) - hidden_.below(visibility_.sinks));
      const int64_t rank = position - hidden_.total();
      plan_.queries.push_back({.position = position,
                               .first_sink = window_.first_key(position),
                               .first_recent = visibility_.first_recent(position, window_),
                               .last_visible = last_visible(position),
                               .sink_rank = rank - slid_out,
                               .recent_rank = rank});
    }
    if (!request_.parents.empty()) {
      number_tree(request_.parents, std::span(plan_.queries).last(request_.positions.size()));
    }
  }

  /// Adds all keys but the nodes of a tree.
  void add_spans() {
    const int64_t before = request_.length - std::ssize(request_.positions);
    const bool tree = !request_.parents.empty();
    const RangeSet visible = RangeSet({0, tree ? before : request_.length})
                                 .without(visibility_.hidden)
                                 .without(visibility_.passed(before, window_));
    for (const Range range : visible.ranges()) {
      const int64_t hidden_before = hidden_.below(range.start);
      const int64_t middle = std::clamp(visibility_.sinks, range.start, range.stop);
      add({range.start, middle}, {.hidden_before = hidden_before, .sink = true});
      add({middle, range.stop}, {.hidden_before = hidden_before});
    }
  }

  void add_nodes(int64_t first_token, Range nodes) {
    const std::span<const int64_t> positions = request_.positions;
    const int64_t before = request_.length - std::ssize(positions);
    for (int64_t node = nodes.start; node < nodes.stop;) {
      const int64_t first = node;
      const bool sink = positions[first] < visibility_.sinks;
      while (node < nodes.stop && (positions[node] < visibility_.sinks) == sink) ++node;
      add({before + first, before + node}, {.hidden_before = hidden_.total(),
                                            .token = static_cast<int32_t>(first_token + first),
                                            .sink = sink});
    }
  }

 private:
  [[nodiscard]] int64_t last_visible(int64_t position) const {
    const std::span<const Range> later = ranges_after(request_.bidirectional, position);
    if (later.empty() || position < later.front().start) return position;
    return std::min(later.front().stop, window_.chunk_start(position) + window_.chunk) - 1;
  }

  void add(Range range, Span span) {
    add_keys(range, span, page_size_, request_.page_at, plan_.spans);
  }

  int64_t page_size_;
  Window window_;
  const PlanRequest& request_;
  const Visibility& visibility_;
  HiddenCounter hidden_;
  AttentionPlan& plan_;
};

}  // namespace

void PlanBuilder::reserve(size_t requests, size_t tokens) {
  readers_.reserve(requests);
  plan_.queries.reserve(tokens);
}

PlanCapacity PlanBuilder::capacity(int64_t queries, int64_t pages) const {
  return {.queries = queries,
          .spans = pages * ceil_div(page_size_, kMaxSpan) + queries,
          .shared_tokens = std::min(queries * (kMaxSharedLevels + 1), kMaxSharedTokens)};
}

void PlanBuilder::add(const PlanRequest& request) {
  if (request.positions.empty()) return;
  const int64_t first_token = std::ssize(plan_.queries);
  const int64_t count = std::ssize(request.positions);
  size_t first_span = plan_.spans.size();
  const auto add_reader = [&](Range tokens) {
    readers_.push_back({.first_token = static_cast<size_t>(first_token + tokens.start),
                        .token_count = static_cast<size_t>(tokens.stop - tokens.start),
                        .first_span = first_span,
                        .span_count = plan_.spans.size() - first_span});
    first_span = plan_.spans.size();
  };
  const Visibility everything;
  RequestPlanner planner(request, request.visibility != nullptr ? *request.visibility : everything,
                         page_size_, window_, plan_);
  planner.add_queries();
  planner.add_spans();
  const int64_t nodes = std::ssize(request.parents);
  if (nodes <= kMaxDenseTree) planner.add_nodes(first_token, {0, nodes});
  add_reader({0, count});
  if (nodes <= kMaxDenseTree) return;
  std::vector<int64_t> marks(nodes);
  for (int64_t start = 0; start < nodes; start += kTreeGroup) {
    const Range group{start, std::min(start + kTreeGroup, nodes)};
    for (const Range run : with_ancestors(request.parents, group, marks)) {
      planner.add_nodes(first_token, run);
    }
    add_reader(group);
  }
}

void PlanBuilder::add(const QueryGroup& group, const PageFinder& page_at) {
  Reader reader{.first_token = plan_.queries.size(),
                .token_count = group.queries().size(),
                .first_span = plan_.spans.size()};
  plan_.queries.insert(plan_.queries.end(), group.queries().begin(), group.queries().end());
  for (const Range range : group.keys().ranges())
    add_keys(range, {}, page_size_, page_at, plan_.spans);
  reader.span_count = plan_.spans.size() - reader.first_span;
  if (reader.span_count > 0) readers_.push_back(reader);
}

AttentionPlan PlanBuilder::finish(int64_t shared_tokens) && {
  add_passes(readers_, plan_, shared_tokens);
  return std::move(plan_);
}

}  // namespace pagedkv
