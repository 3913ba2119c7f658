// Chooses the attention kernels of a layer, and launches them for one round of a schedule.
#pragma once

#include <cstdint>
#include <optional>

#include "backend/cuda/attention/kernels.h"
#include "backend/kv_view.h"

namespace pagedkv::cuda {

/// A plan and a schedule in the GPU's memory, with the memory that their kernels write.
struct ScheduleOnGpu {
  const Query* queries = nullptr;
  const Span* spans = nullptr;
  const Round* round = nullptr;
  const Job* jobs = nullptr;
  const JobToken* entries = nullptr;
  const Merge* merges = nullptr;
  int32_t* redo = nullptr;  // [block]
  float* parts = nullptr;
};

class Launcher {
 public:
  /// Every page number must be a multiple of `page_multiple`. A caller whose pages are numbered by
  /// byte address tells their alignment with it.
  Launcher(const LayerLayout& layer, int64_t query_heads, int64_t page_multiple, const Chip& chip);

  [[nodiscard]] JobShape shape() const { return shape_; }
  /// The memory for that many partial results.
  [[nodiscard]] int64_t part_bytes(int64_t parts) const;

  /// Loads every kernel that a launch may need, so that none allocates later.
  void load_kernels() const;

  /// `round` is the host's copy of `schedule.round`, so each grid can have the exact size.
  void launch(const Round& round, const ScheduleOnGpu& schedule, const AttendArguments& with,
              const OperatorArguments& from_operator, cudaStream_t stream) const;

  /// For a CUDA graph: launches that serve whatever `schedule` holds when they run. Their grids
  /// suit a batch of that many `tokens`.
  void launch_for_any_round(int64_t tokens, const ScheduleOnGpu& schedule,
                            const AttendArguments& with, const OperatorArguments& from_operator,
                            cudaStream_t stream) const;

 private:
  /// The CUDA blocks of each kernel.
  struct Grids {
    int64_t wide = 0;
    int64_t narrow = 0;
    int64_t redo = 0;
    int64_t merge = 0;
    int merge_warps = kMergeWarps;
    int most_rows = 0;
  };

  void launch_grids(Grids grids, const ScheduleOnGpu& schedule, const AttendArguments& with,
                    const OperatorArguments& from_operator, cudaStream_t stream) const;

  LayerLayout layer_;
  std::optional<Variant> variant_;
  JobShape shape_;
  int processors_;
};

}  // namespace pagedkv::cuda
