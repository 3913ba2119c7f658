#include "backend/cuda/attention/schedule.h"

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
// With fewer keys than this, starting a block and writing its partial results cost too much. A
// block with more rows writes more results, and so needs more keys.
constexpr int64_t kMinKeys = 256;
constexpr int64_t kMinKeysPerRow = 8;
constexpr int64_t kMaxKeys = 1 << 24;
// Cuts fall on multiples of every tile, so that only the last job of a split has a short tile.
constexpr int64_t kCutKeys = 64;

/// A job before its keys are split.
struct UnsplitJob {
  std::span<const int32_t> tokens;
  QueryBounds bounds;
  size_t span = 0;
  int64_t skipped = 0;
  int64_t keys = 0;
};

/// Adds one job for each stretch of keys that some of `tokens` may see. With `by_rank`, a job also
/// ends where the queries need another rotation.
void add_unsplit_jobs(const AttentionPlan& plan, const Pass& pass, std::span<const int32_t> tokens,
                      bool by_rank, std::vector<UnsplitJob>& unsplit) {
  const QueryBounds bounds(plan, tokens);
  bool joins = false;  // Whether the last job reaches up to this span.
  for (size_t i = pass.first_span; i < pass.first_span + pass.span_count; ++i) {
    const Span& span = plan.spans[i];
    const int64_t start = bounds.start(span);
    const int64_t stop = bounds.stop(span);
    if (start < stop) {
      if (!joins || start > 0 || (by_rank && !span.ranks_like(plan.spans[i - 1]))) {
        unsplit.push_back({tokens, bounds, i, start});
      }
      unsplit.back().keys += stop - start;
    }
    joins = start < stop && stop == span.count;
  }
}

std::vector<UnsplitJob> unsplit_jobs(const AttentionPlan& plan, JobShape shape) {
  const int64_t max_tokens = shape.max_rows / shape.slice_heads();
  std::vector<UnsplitJob> unsplit;
  for (const Pass& pass : plan.passes) {
    auto rest = std::span(plan.tokens).subspan(pass.first_token, pass.token_count);
    while (!rest.empty()) {
      const auto tokens = rest.first(std::min(max_tokens, std::ssize(rest)));
      rest = rest.subspan(tokens.size());
      add_unsplit_jobs(plan, pass, tokens, shape.by_rank, unsplit);
    }
  }
  return unsplit;
}

/// Takes the first `keys` of `whole`, and finds the longest stretch of them that needs no mask.
Job take_job(const AttentionPlan& plan, UnsplitJob& whole, int64_t keys) {
  Job job{.tokens = static_cast<int32_t>(whole.tokens.size()),
          .first_span = static_cast<int32_t>(whole.span),
          .skipped = static_cast<int32_t>(whole.skipped)};
  int32_t unmasked_since = 0;
  while (job.keys < keys) {
    const Span& span = plan.spans[whole.span];
    const int64_t count = std::min(span.count - whole.skipped, keys - job.keys);
    job.keys += static_cast<int32_t>(count);
    if (!whole.bounds.all_see(span, whole.skipped, whole.skipped + count))
      unmasked_since = job.keys;
    if (job.keys - unmasked_since > job.unmasked_stop - job.unmasked_start) {
      job.unmasked_start = unmasked_since;
      job.unmasked_stop = job.keys;
    }
    whole.skipped += count;
    if (whole.skipped == span.count) {
      ++whole.span;
      whole.skipped = 0;
    }
  }
  whole.keys -= keys;
  return job;
}

}  // namespace

Schedule::Schedule(const AttentionPlan& plan, JobShape shape) {
  std::vector<UnsplitJob> unsplit = unsplit_jobs(plan, shape);
  int64_t total = 0;
  for (const UnsplitJob& whole : unsplit) total += whole.keys;
  const int64_t share = ceil_div(total * shape.blocks_per_job(), kWantedBlocks);
  for (UnsplitJob& whole : unsplit) {
    const auto rows = static_cast<int32_t>(whole.tokens.size()) * shape.slice_heads();
    most_rows = std::max(most_rows, rows);
    const int64_t least = std::max({share, kMinKeys, rows * kMinKeysPerRow});
    const int64_t pieces = std::max(whole.keys / least, ceil_div(whole.keys, kMaxKeys));
    const int64_t piece = round_up(ceil_div(whole.keys, pieces), kCutKeys);
    while (whole.keys > 0) {
      Job& job = jobs.emplace_back(take_job(plan, whole, std::min(piece, whole.keys)));
      job.first_entry = static_cast<int32_t>(entries.size());
      for (const int32_t token : whole.tokens) entries.push_back({token});
      hides_keys |= job.hides_keys();
    }
  }
  require(std::in_range<int32_t>(entries.size()) && std::in_range<int32_t>(plan.spans.size()),
          "step: the batch sees more pages than 32 bits can count; split it");

  std::vector<int32_t> next_part(plan.queries.size(), 0);
  for (const JobToken& entry : entries) ++next_part[entry.token];
  for (int32_t token = 0; token < std::ssize(next_part); ++token) {
    const int32_t count = std::exchange(next_part[token], JobToken::kWhole);
    if (count == 1) continue;
    next_part[token] = static_cast<int32_t>(part_count);
    merges.push_back({token, next_part[token], count});
    part_count += count;
    most_parts = std::max(most_parts, count);
  }
  for (JobToken& entry : entries) {
    if (next_part[entry.token] != JobToken::kWhole) entry.part = next_part[entry.token]++;
  }

  const auto is_wide = [&](const Job& job) {
    return job.tokens * shape.slice_heads() > kNarrowRows;
  };
  std::ranges::stable_sort(jobs, std::greater(),
                           [&](const Job& job) { return std::pair(is_wide(job), job.keys); });
  wide_jobs = std::ranges::count_if(jobs, is_wide);
}

}  // namespace pagedkv::cuda
