#include "backend/cuda/schedule.h"

#include <algorithm>
#include <functional>
#include <span>
#include <utility>

#include "base/check.h"
#include "plan/query_bounds.h"

namespace pagedkv::cuda {
namespace {

// Two waves of three blocks on each of an H100's 132 multiprocessors.
constexpr int64_t kWantedBlocks = 792;
// Below this a block's start and its partial result cost too much. Wide blocks write more of those.
constexpr int64_t kMinKeys = 256;
constexpr int64_t kMinKeysPerRow = 8;
constexpr int64_t kMaxKeys = 1 << 24;
// Cuts fall on multiples of every tile, so that only the last tile of a run is short.
constexpr int64_t kCutKeys = 64;

/// A job before its keys are split.
struct Run {
  std::span<const int32_t> tokens;
  QueryBounds bounds;
  size_t span = 0;
  int64_t skipped = 0;
  int64_t keys = 0;
};

/// A run goes from a key that some token sees to another, and stays within one rank.
void add_runs(const AttentionPlan& plan, const Pass& pass, std::span<const int32_t> tokens,
              bool by_rank, std::vector<Run>& runs) {
  const QueryBounds bounds(plan, tokens);
  bool joins = false;  // Whether the last run reaches up to this span.
  for (size_t i = pass.first_span; i < pass.first_span + pass.span_count; ++i) {
    const Span& span = plan.spans[i];
    const int64_t start = bounds.start(span);
    const int64_t stop = bounds.stop(span);
    if (start < stop) {
      if (!joins || start > 0 || (by_rank && !span.ranks_like(plan.spans[i - 1]))) {
        runs.push_back({tokens, bounds, i, start});
      }
      runs.back().keys += stop - start;
    }
    joins = start < stop && stop == span.count;
  }
}

std::vector<Run> cut_rows(const AttentionPlan& plan, JobShape shape) {
  const int64_t max_tokens = shape.max_rows / shape.slice_heads();
  std::vector<Run> runs;
  for (const Pass& pass : plan.passes) {
    auto rest = std::span(plan.tokens).subspan(pass.first_token, pass.token_count);
    while (!rest.empty()) {
      const auto tokens = rest.first(std::min(max_tokens, std::ssize(rest)));
      rest = rest.subspan(tokens.size());
      add_runs(plan, pass, tokens, shape.by_rank, runs);
    }
  }
  return runs;
}

/// Takes the first `keys` of `run`, and finds the longest stretch of them that needs no mask.
Job take_job(const AttentionPlan& plan, Run& run, int64_t keys) {
  Job job{.tokens = static_cast<int32_t>(run.tokens.size()),
          .first_span = static_cast<int32_t>(run.span),
          .skipped = static_cast<int32_t>(run.skipped)};
  int32_t open_since = 0;
  while (job.keys < keys) {
    const Span& span = plan.spans[run.span];
    const int64_t count = std::min(span.count - run.skipped, keys - job.keys);
    job.keys += static_cast<int32_t>(count);
    if (!run.bounds.all_see(span, run.skipped, run.skipped + count)) open_since = job.keys;
    if (job.keys - open_since > job.open_stop - job.open_start) {
      job.open_start = open_since;
      job.open_stop = job.keys;
    }
    run.skipped += count;
    if (run.skipped == span.count) {
      ++run.span;
      run.skipped = 0;
    }
  }
  run.keys -= keys;
  return job;
}

}  // namespace

Schedule::Schedule(const AttentionPlan& plan, JobShape shape) {
  std::vector<Run> runs = cut_rows(plan, shape);
  int64_t total = 0;
  for (const Run& run : runs) total += run.keys;
  const int64_t share = ceil_div(total * shape.blocks_per_job(), kWantedBlocks);
  for (Run& run : runs) {
    const auto rows = static_cast<int32_t>(run.tokens.size()) * shape.slice_heads();
    most_rows = std::max(most_rows, rows);
    const int64_t least = std::max({share, kMinKeys, rows * kMinKeysPerRow});
    const int64_t pieces = std::max(run.keys / least, ceil_div(run.keys, kMaxKeys));
    const int64_t piece = round_up(ceil_div(run.keys, pieces), kCutKeys);
    while (run.keys > 0) {
      Job& job = jobs.emplace_back(take_job(plan, run, std::min(piece, run.keys)));
      job.first_entry = static_cast<int32_t>(entries.size());
      for (const int32_t token : run.tokens) entries.push_back({token});
      hides_keys |= job.hides_keys();
    }
  }
  require(std::in_range<int32_t>(entries.size()) && std::in_range<int32_t>(plan.spans.size()),
          "step: the batch sees more pages than 32 bits can count; split it");

  std::vector<int32_t> next_part(plan.queries.size(), 0);
  for (const Entry& entry : entries) ++next_part[entry.token];
  for (int32_t token = 0; token < std::ssize(next_part); ++token) {
    const int32_t count = std::exchange(next_part[token], Entry::kWhole);
    if (count == 1) continue;
    next_part[token] = static_cast<int32_t>(part_count);
    merges.push_back({token, next_part[token], count});
    part_count += count;
    most_parts = std::max(most_parts, count);
  }
  for (Entry& entry : entries) {
    if (next_part[entry.token] != Entry::kWhole) entry.part = next_part[entry.token]++;
  }

  const auto is_wide = [&](const Job& job) {
    return job.tokens * shape.slice_heads() > kNarrowRows;
  };
  std::ranges::stable_sort(jobs, std::greater(),
                           [&](const Job& job) { return std::pair(is_wide(job), job.keys); });
  wide_jobs = std::ranges::count_if(jobs, is_wide);
}

}  // namespace pagedkv::cuda
