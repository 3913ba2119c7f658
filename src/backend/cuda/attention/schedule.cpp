#include "backend/cuda/attention/schedule.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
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

std::vector<UnsplitJob> unsplit_jobs(const AttentionPlan& plan, JobShape shape, Range chosen) {
  const int64_t max_tokens = shape.max_rows / shape.slice_heads();
  std::vector<UnsplitJob> unsplit;
  for (const Pass& pass : plan.passes) {
    auto rest = std::span(plan.tokens).subspan(pass.first_token, pass.token_count);
    rest = {std::ranges::lower_bound(rest, chosen.start),
            std::ranges::lower_bound(rest, chosen.stop)};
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

int64_t places_for_jobs(JobShape shape, bool wide) {
  return std::max(shape.places(wide) / shape.blocks_per_job(), 1);
}

/// The jobs of some tokens, with their pieces chosen.
std::vector<UnsplitJob> cut_jobs(const AttentionPlan& plan, JobShape shape, Range tokens) {
  std::vector<UnsplitJob> unsplit = unsplit_jobs(plan, shape, tokens);
  for (const bool wide : {false, true}) {
    std::vector<UnsplitJob*> launched;
    for (UnsplitJob& whole : unsplit) {
      if ((whole.rows > kNarrowRows) == wide) launched.push_back(&whole);
    }
    choose_pieces(std::move(launched), places_for_jobs(shape, wide));
  }
  return unsplit;
}

/// The most jobs that cutting makes of one round's wide or narrow ones.
int64_t most_pieces(JobShape shape, bool wide) {
  if (shape.job_tokens(wide) == 0) return 0;
  // The target of `cut_into_waves` is rounded down, by less than one part in `kMinKeys`.
  const int64_t pieces = kMaxWaves * places_for_jobs(shape, wide);
  return pieces + pieces / kMinKeys;
}

/// The most partial results that those pieces have, in a batch of that many `tokens`.
int64_t most_cut_parts(JobShape shape, int64_t tokens) {
  const auto parts = [&](bool wide) {
    return most_pieces(shape, wide) * std::min<int64_t>(shape.job_tokens(wide), tokens);
  };
  return parts(false) + parts(true);
}

}  // namespace

int64_t JobShape::reserved_parts() const {
  // Tokens that share a prefix have partial results without any cut. They get one wave's worth.
  const int64_t cut = most_cut_parts(*this, max_rows);
  return cut + cut / kMaxWaves;
}

// Before any cut, a token is in one job for each of its passes.
ScheduleCapacity::ScheduleCapacity(PlanCapacity plan, JobShape shape)
    : parts(plan.shared_tokens + most_cut_parts(shape, plan.queries)),
      jobs(plan.queries + plan.shared_tokens + most_pieces(shape, false) +
           most_pieces(shape, true)),
      entries(plan.queries + parts) {}

Schedule::Schedule(const AttentionPlan& plan, JobShape shape, int64_t most_parts) {
  add_rounds(plan, shape, {0, std::ssize(plan.queries)}, most_parts);
  require(std::in_range<int32_t>(entries.size()) && std::in_range<int32_t>(plan.spans.size()) &&
              std::in_range<int32_t>(std::ssize(jobs) * shape.blocks_per_job()),
          "the batch sees more pages than 32 bits can count; split it");
}

// NOLINTNEXTLINE(misc-no-recursion): each level halves the tokens.
void Schedule::add_rounds(const AttentionPlan& plan, JobShape shape, Range tokens,
                          int64_t most_parts) {
  std::vector<UnsplitJob> unsplit = cut_jobs(plan, shape, tokens);
  std::vector<int64_t> counts(tokens.stop - tokens.start);
  for (const UnsplitJob& whole : unsplit) {
    const int64_t pieces = ceil_div(whole.keys, whole.piece);
    for (const int32_t token : whole.tokens) counts[token - tokens.start] += pieces;
  }
  int64_t parts = 0;
  for (const int64_t count : counts) parts += count > 1 ? count : 0;
  if (parts > most_parts && counts.size() > 1) {
    const int64_t middle = std::midpoint(tokens.start, tokens.stop);
    add_rounds(plan, shape, {tokens.start, middle}, most_parts);
    add_rounds(plan, shape, {middle, tokens.stop}, most_parts);
    return;
  }
  part_count = std::max(part_count, parts);

  Round& round = rounds.emplace_back();
  round.first_merge = static_cast<int32_t>(merges.size());
  std::vector<int32_t> next_part(counts.size(), JobToken::kWhole);
  for (int32_t i = 0, first = 0; i < std::ssize(counts); ++i) {
    const auto count = static_cast<int32_t>(counts[i]);
    if (count == 1) continue;
    next_part[i] = first;
    merges.push_back({static_cast<int32_t>(tokens.start + i), first, count});
    first += count;
    ++round.merges;
    round.most_parts = std::max(round.most_parts, count);
  }

  const int64_t first_job = std::ssize(jobs);
  for (UnsplitJob& whole : unsplit) {
    round.most_rows = std::max(round.most_rows, static_cast<int32_t>(whole.rows));
    while (whole.keys > 0) {
      Job& job = jobs.emplace_back(take_job(plan, whole, std::min(whole.piece, whole.keys)));
      job.first_entry = static_cast<int32_t>(entries.size());
      for (const int32_t token : whole.tokens) {
        int32_t& next = next_part[token - tokens.start];
        entries.push_back({token, next == JobToken::kWhole ? next : next++});
      }
      round.hides_keys |= job.hides_keys();
    }
  }
  const auto is_wide = [&](const Job& job) { return job.tokens > shape.job_tokens(false); };
  const auto added = std::span(jobs).subspan(first_job);
  std::ranges::stable_sort(added, std::greater(),
                           [&](const Job& job) { return std::pair(is_wide(job), job.keys); });
  const auto block_of = [&](int64_t job) {
    return static_cast<uint32_t>(job * shape.blocks_per_job());
  };
  round.first_wide_block = block_of(first_job);
  round.first_narrow_block = block_of(first_job + std::ranges::count_if(added, is_wide));
  round.stop_block = block_of(std::ssize(jobs));
}

}  // namespace pagedkv::cuda
