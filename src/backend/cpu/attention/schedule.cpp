#include "backend/cpu/attention/schedule.h"

#include <algorithm>
#include <functional>

#include "base/check.h"
#include "plan/query_bounds.h"

namespace pagedkv::cpu {
namespace {

// Rows (tokens x query heads of a group) in a job: enough to pay for converting each key once, few
// enough that their queries and sums stay in L2.
constexpr int64_t kMaxRows = 288;
// Reading a key from memory takes about as long as multiplying it with this many rows.
constexpr int64_t kRowsPerRead = 4;
// Two tasks for each thread of a 64-core machine.
constexpr int64_t kWantedTasks = 128;
// Below this a task's cold start and its partial result cost more than a few per cent.
constexpr int64_t kMinKeys = 1024;
// A task of several heads starts about as slowly as it reads this many keys of one head.
constexpr int64_t kJoinedStartKeys = 512;
// Its partial results are as many times larger, so it cannot go much below this.
constexpr int64_t kMinJoinedKeys = 128;
// Streamed values may be added straight to a job's sums, whose rounding then grows with its keys.
constexpr int64_t kMaxStreamedKeys = 8192;
// With more heads, the keys and values of a block would not stay in L2.
constexpr int64_t kMaxJoinedHeads = 32;
// Heads that are taken in turn gain nothing past this many.
constexpr int64_t kMaxHeadsInTurn = 8;

int64_t keys_in(const QueryBounds& bounds, const Span& span) {
  return std::max<int64_t>(0, bounds.stop(span) - bounds.start(span));
}

/// A job before its keys are split.
struct WholeJob {
  std::span<const int32_t> tokens;
  std::span<const Span> spans;
  QueryBounds bounds;
  int64_t keys = 0;
  int64_t cost_per_key = 0;
  bool alone = false;  // Its pass has one token.
};

std::vector<WholeJob> cut_rows(const AttentionPlan& plan, int64_t heads_per_kv) {
  const int64_t max_tokens = std::max<int64_t>(1, kMaxRows / heads_per_kv);
  std::vector<WholeJob> wholes;
  for (const Pass& pass : plan.passes) {
    auto rest = std::span(plan.tokens).subspan(pass.first_token, pass.token_count);
    for (int64_t left = ceil_div(std::ssize(rest), max_tokens); left > 0; --left) {
      const auto tokens = rest.first(ceil_div(std::ssize(rest), left));
      rest = rest.subspan(tokens.size());
      WholeJob whole{.tokens = tokens,
                     .spans = std::span(plan.spans).subspan(pass.first_span, pass.span_count),
                     .bounds = QueryBounds(plan, tokens),
                     .cost_per_key = std::max(kRowsPerRead, std::ssize(tokens) * heads_per_kv),
                     .alone = pass.token_count == 1};
      for (const Span& span : whole.spans) whole.keys += keys_in(whole.bounds, span);
      if (whole.keys > 0) wholes.push_back(whole);
    }
  }
  return wholes;
}

void cut_keys(const WholeJob& whole, int64_t least_heads, int64_t most_heads, int64_t pieces,
              std::vector<Job>& jobs) {
  auto span = whole.spans.begin();
  for (int64_t left = whole.keys; left > 0; --pieces) {
    while (keys_in(whole.bounds, *span) == 0) ++span;
    const auto first = span;
    const int64_t wanted = ceil_div(left, pieces);
    int64_t keys = 0;
    while (keys < wanted) keys += keys_in(whole.bounds, *span++);
    jobs.push_back({whole.tokens,
                    {first, span},
                    {},
                    least_heads,
                    most_heads,
                    keys,
                    keys * whole.cost_per_key});
    left -= keys;
  }
}

/// As many as fit, since a token-major cache is read fastest in whole tokens, in equal shares.
int64_t joined_heads(int64_t kv_heads, int64_t rows) {
  return ceil_div(kv_heads, ceil_div(kv_heads, std::min(kMaxJoinedHeads, kMaxRows / rows)));
}

/// How many tasks of several heads a batch of that cost is worth. More keep more threads busy, and
/// each pays for its start, so their number and their size grow alike.
int64_t joined_tasks(int64_t cost) {
  const int64_t starts = cost / (kJoinedStartKeys * kRowsPerRead);
  int64_t tasks = 1;
  while (tasks < kWantedTasks && (tasks + 1) * (tasks + 1) <= starts) tasks *= 2;
  return tasks;
}

/// The tokens of a sequence share their passes, so one that is alone in a pass has no fellows.
bool ends_with_own_key(const AttentionPlan& plan, const WholeJob& whole) {
  const Span& last = whole.spans.back();
  return whole.alone && !last.in_tree() &&
         last.position + last.count == plan.queries[whole.tokens[0]].position + 1;
}

}  // namespace

Schedule::Schedule(const AttentionPlan& plan, int64_t kv_head_count, int64_t heads_per_kv,
                   JoinedRows joined)
    : kv_heads(kv_head_count) {
  const std::vector<WholeJob> wholes = cut_rows(plan, heads_per_kv);
  for (const WholeJob& whole : wholes) cost += whole.keys * whole.cost_per_key * kv_heads;
  const int64_t task_cost = ceil_div(cost, kWantedTasks);
  const int64_t joined_cost = ceil_div(cost, joined_tasks(cost));
  for (const WholeJob& whole : wholes) {
    const int64_t rows = std::ssize(whole.tokens) * heads_per_kv;
    const int64_t heads = rows <= joined.together ? joined_heads(kv_heads, rows) : 1;
    const int64_t wanted = heads > 1 ? joined_cost : task_cost;
    const int64_t pieces = (heads * whole.keys * whole.cost_per_key + wanted / 2) / wanted;
    const int64_t most = whole.keys / (heads > 1 ? kMinJoinedKeys : kMinKeys);
    const int64_t least = rows <= joined.together ? ceil_div(whole.keys, kMaxStreamedKeys) : 1;
    const bool in_turn = rows > joined.together && rows <= joined.in_turn;
    cut_keys(whole, heads, in_turn ? kMaxHeadsInTurn : heads,
             std::max(least, std::min(pieces, most)), jobs);
    jobs.back().ends_with_own_key = ends_with_own_key(plan, whole);
  }

  std::vector<int64_t> counts(plan.queries.size(), 0);
  for (const Job& job : jobs) {
    for (const int32_t token : job.tokens) ++counts[token];
  }
  std::vector<Part> next_part(counts.size());
  for (int64_t token = 0; token < std::ssize(counts); ++token) {
    if (counts[token] == 1) continue;
    next_part[token] = {std::ssize(merges), part_count};
    merges.push_back({token, part_count, counts[token]});
    part_count += counts[token];
  }
  for (Job& job : jobs) {
    job.parts.reserve(job.tokens.size());
    for (const int32_t token : job.tokens) {
      job.parts.push_back(next_part[token]);
      ++next_part[token].index;
    }
  }
  std::ranges::stable_sort(jobs, std::greater(),
                           [](const Job& job) { return job.least_heads * job.head_cost; });
  int64_t left = cost;
  for (Job& job : jobs) {
    job.later_cost = left -= job.head_cost * kv_heads;
    most_tasks += ceil_div(kv_heads, job.least_heads);
  }
  decodes = std::ranges::count_if(jobs, &Job::ends_with_own_key) == std::ssize(plan.queries);
}

}  // namespace pagedkv::cpu
