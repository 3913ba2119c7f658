#include "backend/cuda/attention/schedule.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <span>
#include <utility>

#include "base/check.h"
#include "plan/query_bounds.h"

namespace pagedkv::cuda {
namespace {

// The jobs that do not fill whole waves are cut to fill at most this many.
constexpr int64_t kMaxWaves = 3;
// With fewer keys than this, starting a block and writing its partial results cost too much. A
// block with more rows writes more results, and so needs more keys.
constexpr int64_t kMinKeys = 256;
constexpr int64_t kMinKeysPerRow = 8;
constexpr int64_t kMaxKeys = 1 << 24;
// Cuts fall on multiples of every tile, so that only the last job of a split has a short tile.
constexpr int64_t kCutKeys = 128;

/// A job before its keys are split.
struct UnsplitJob {
  std::span<const int32_t> tokens;
  QueryBounds bounds;
  size_t span = 0;
  int64_t skipped = 0;
  int64_t keys = 0;
  int64_t rows = 0;
  int64_t piece = 0;  // The keys of each job that it is cut into, except the last.

  [[nodiscard]] int64_t min_keys() const { return std::max(kMinKeys, rows * kMinKeysPerRow); }

  /// Makes the pieces about equal, and no shorter than `target`.
  void cut(int64_t target) {
    const int64_t pieces = std::max(keys / std::max(target, min_keys()), ceil_div(keys, kMaxKeys));
    piece = round_up(ceil_div(keys, pieces), kCutKeys);
  }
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
  for (UnsplitJob& whole : unsplit) whole.rows = std::ssize(whole.tokens) * shape.slice_heads();
  return unsplit;
}

int64_t total_keys(std::span<UnsplitJob* const> jobs) {
  int64_t total = 0;
  for (const UnsplitJob* whole : jobs) total += whole->keys;
  return total;
}

/// Cuts `jobs` to fill that many `waves`. Returns about how long they then take, counted in keys.
int64_t cut_into_waves(std::span<UnsplitJob* const> jobs, int64_t places, int64_t waves) {
  const int64_t target = total_keys(jobs) / (waves * places);
  int64_t pieces = 0;
  int64_t longest = 0;
  for (UnsplitJob* whole : jobs) {
    whole->cut(target);
    pieces += ceil_div(whole->keys, whole->piece);
    longest = std::max(longest, whole->piece + whole->min_keys());
  }
  return ceil_div(pieces, places) * longest;
}

/// Chooses the pieces of the jobs of one launch, of which the GPU runs `places` at once. Jobs that
/// fill whole waves stay whole. The others would leave most of the GPU idle at the end: those that
/// are longer than a fair share, and the shortest ones, which run last.
void choose_pieces(std::vector<UnsplitJob*> jobs, int64_t places) {
  for (UnsplitJob* whole : jobs) whole->cut(whole->keys);
  std::ranges::stable_sort(jobs, std::greater(), &UnsplitJob::keys);
  const auto fair =
      std::ranges::lower_bound(jobs, total_keys(jobs) / places, std::greater(), &UnsplitJob::keys);
  jobs.erase(fair, jobs.end() - (jobs.end() - fair) % places);
  int64_t best_waves = 1;
  int64_t least_time = std::numeric_limits<int64_t>::max();
  for (int64_t waves = 1; waves <= kMaxWaves; ++waves) {
    if (const int64_t time = cut_into_waves(jobs, places, waves); time < least_time) {
      least_time = time;
      best_waves = waves;
    }
  }
  cut_into_waves(jobs, places, best_waves);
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
    ++job.spans;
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
  for (const bool wide : {false, true}) {
    std::vector<UnsplitJob*> launched;
    for (UnsplitJob& whole : unsplit) {
      if ((whole.rows > kNarrowRows) == wide) launched.push_back(&whole);
    }
    const int32_t places = wide ? shape.wide_places : shape.narrow_places;
    choose_pieces(std::move(launched), std::max(places / shape.blocks_per_job(), 1));
  }
  for (UnsplitJob& whole : unsplit) {
    most_rows = std::max(most_rows, static_cast<int32_t>(whole.rows));
    while (whole.keys > 0) {
      Job& job = jobs.emplace_back(take_job(plan, whole, std::min(whole.piece, whole.keys)));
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
