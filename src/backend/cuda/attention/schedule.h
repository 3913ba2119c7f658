// Cuts a plan into the work of CUDA blocks. The cuts follow from shapes and the model of GPU
// alone, so the same state and batch give the same bits.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "pagedkv/sequence.h"
#include "plan/plan.h"

namespace pagedkv::cuda {

/// The rows of one tensor-core tile. A row is one query head of one token.
inline constexpr int kNarrowRows = 16;

/// A token of a job, and where its partial result goes.
struct JobToken {
  static constexpr int32_t kWhole = -1;  // The job sees all of the token's keys.

  int32_t token = 0;
  int32_t part = kWhole;
};

/// The attention of some tokens over a run of consecutive keys, all of which need the same rotation
/// of a query. A job takes one CUDA block for each slice of the query heads of each KV head.
struct Job {
  int32_t first_entry = 0;
  int32_t tokens = 0;
  int32_t first_span = 0;
  int32_t spans = 0;
  int32_t skipped = 0;  // The keys of the first span that come before the run.
  int32_t keys = 0;
  int32_t unmasked_start = 0;  // Every token sees these keys of the run, so they need no mask.
  int32_t unmasked_stop = 0;

  [[nodiscard]] constexpr bool hides_keys() const { return unmasked_stop - unmasked_start < keys; }
};

/// The partial results of a token, which lie side by side. A token that no job holds has none.
struct Merge {
  int32_t token = 0;
  int32_t first_part = 0;
  int32_t part_count = 0;
};

/// The work of one launch of each kernel. Kernels read it from the GPU's memory, so the launches
/// that a CUDA graph has captured can serve another batch each time.
struct Round {
  // Blocks are counted through all jobs of the schedule. The wide ones come first.
  uint32_t first_wide_block = 0;
  uint32_t first_narrow_block = 0;
  uint32_t stop_block = 0;
  int32_t first_merge = 0;
  int32_t merges = 0;
  int32_t most_rows = 0;   // In any block.
  int32_t most_parts = 0;  // Of any token.
  bool hides_keys = false;
  // The rows and the pages that a call's tensors must have. They are 0 if the host checks that.
  int64_t tokens = 0;
  int64_t pages = 0;
};

/// What a schedule depends on, besides the plan.
struct JobShape {
  int32_t kv_heads = 0;
  int32_t heads_per_kv = 0;
  int32_t max_rows = 0;       // In a block.
  int32_t narrow_places = 0;  // How many blocks of `kNarrowRows` rows the GPU runs at once.
  int32_t wide_places = 0;    // The same for larger blocks.
  bool by_rank = false;

  auto operator<=>(const JobShape&) const = default;  // NOLINT(modernize-use-nullptr)

  [[nodiscard]] constexpr int32_t query_heads() const { return kv_heads * heads_per_kv; }
  [[nodiscard]] constexpr int32_t slices() const { return (heads_per_kv - 1) / max_rows + 1; }
  [[nodiscard]] constexpr int32_t slice_heads() const { return (heads_per_kv - 1) / slices() + 1; }
  [[nodiscard]] constexpr int32_t blocks_per_job() const { return kv_heads * slices(); }

  /// The most tokens in a wide or a narrow job. It is 0 if there can be no such job.
  [[nodiscard]] constexpr int32_t job_tokens(bool wide) const {
    const int32_t tokens = (wide ? max_rows : kNarrowRows) / slice_heads();
    return !wide || tokens * slice_heads() > kNarrowRows ? tokens : 0;
  }
  [[nodiscard]] constexpr int32_t places(bool wide) const {
    return wide ? wide_places : narrow_places;
  }
  /// The partial results that memory is reserved for, whatever the batch.
  [[nodiscard]] int64_t reserved_parts() const;
};

/// The most that a schedule of one round holds, if each token sees one run of keys in each pass.
struct ScheduleCapacity {
  ScheduleCapacity(PlanCapacity plan, JobShape shape);

  int64_t parts;
  int64_t jobs;
  int64_t entries;
};

struct Schedule {
  /// A batch with more than `most_parts` partial results takes several rounds, each for some of its
  /// tokens. Only a round of one token can exceed that.
  Schedule(const AttentionPlan& plan, JobShape shape, int64_t most_parts);

  std::vector<Round> rounds;  // At least one.
  std::vector<Job> jobs;      // In each round, the wide ones first; then the longest first.
  std::vector<JobToken> entries;
  std::vector<Merge> merges;
  int64_t part_count = 0;  // The most in any round.

 private:
  void add_rounds(const AttentionPlan& plan, JobShape shape, Range tokens, int64_t most_parts);
};

}  // namespace pagedkv::cuda
