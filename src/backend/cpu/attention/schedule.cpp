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
                     .cost_per_key = std::max(kRowsPerRead, std::ssize(tokens) * heads_per_kv)};
      for (const Span& span : whole.spans) whole.keys += keys_in(whole.bounds, span);
      if (whole.keys > 0) wholes.push_back(whole);
    }
  }
  return wholes;
}

void cut_keys(const WholeJob& whole, int64_t pieces, std::vector<Job>& jobs) {
  auto span = whole.spans.begin();
  for (int64_t left = whole.keys; left > 0; --pieces) {
    while (keys_in(whole.bounds, *span) == 0) ++span;
    const auto first = span;
    const int64_t wanted = ceil_div(left, pieces);
    int64_t keys = 0;
    while (keys < wanted) keys += keys_in(whole.bounds, *span++);
    jobs.push_back({whole.tokens, {first, span}, {}, keys * whole.cost_per_key});
    left -= keys;
  }
}

}  // namespace

Schedule::Schedule(const AttentionPlan& plan, int64_t kv_heads, int64_t heads_per_kv) {
  const std::vector<WholeJob> wholes = cut_rows(plan, heads_per_kv);
  for (const WholeJob& whole : wholes) cost += whole.keys * whole.cost_per_key * kv_heads;
  const int64_t task_cost = ceil_div(cost, kWantedTasks);
  for (const WholeJob& whole : wholes) {
    const int64_t pieces = (whole.keys * whole.cost_per_key + task_cost / 2) / task_cost;
    cut_keys(whole, std::max<int64_t>(1, std::min(pieces, whole.keys / kMinKeys)), jobs);
  }

  std::vector<int64_t> next_part(plan.queries.size(), 0);
  for (const Job& job : jobs) {
    for (const int32_t token : job.tokens) ++next_part[token];
  }
  for (int64_t token = 0; token < std::ssize(next_part); ++token) {
    const int64_t count = next_part[token];
    next_part[token] = count == 1 ? Job::kWhole : part_count;
    if (count == 1) continue;
    merges.push_back({token, part_count, count});
    part_count += count;
  }
  for (Job& job : jobs) {
    job.parts.reserve(job.tokens.size());
    for (const int32_t token : job.tokens) {
      job.parts.push_back(next_part[token] == Job::kWhole ? Job::kWhole : next_part[token]++);
    }
  }
  std::ranges::stable_sort(jobs, std::greater(), &Job::cost);
}

}  // namespace pagedkv::cpu
