// Attention on a GPU, over keys and values that anyone may own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <utility>

#include "backend/cuda/attention/schedule.h"
#include "backend/cuda/attention/tiling.h"
#include "backend/cuda/layout.h"
#include "backend/cuda/runtime/uploads.h"
#include "backend/kv_view.h"
#include "plan/plan.h"

namespace pagedkv::cuda {

class Workspace;

/// Enqueues attention on the workspace's stream. Unless `workspace` is prepared for such a call, it
/// first makes a schedule and uploads it.
///
/// The rows of `kv` are each in one piece, aligned to their elements, and have at most `kMaxDim`
/// channels. Any strides will do, but only multiples of 16 bytes reach the tensor cores. `rope` is
/// `{}` if the caller has rotated the queries.
void attend(const KvView& kv, const RopeLayout& rope, const AttentionPlan& plan,
            const AttendArguments& with, Workspace& workspace);

/// What the `attend` calls of one batch share: plans and schedules on the GPU, and memory for
/// partial results. It knows a plan by its address, so plans must outlive it unchanged. Its GPU
/// must be the current one whenever it is used or destroyed.
class Workspace {
 public:
  /// An array that has been added. `operator[]` gives its address once it is uploaded.
  template <class T>
  struct Array {
    size_t upload = 0;
    UploadOffset<T> offset;
  };

  /// Every page number in the plans must be a multiple of `page_multiple`. A caller whose pages are
  /// numbered by byte address tells their alignment with it.
  Workspace(UploadPool& pool, int device, cudaStream_t stream, int64_t page_multiple = 1);

  /// Does the host's share of a later `attend`. A caller that prepares every layer and then calls
  /// `upload` pays for one copy, and its `attend` calls only launch kernels.
  void prepare(const LayerLayout& layer, int64_t query_heads, const AttentionPlan& plan) {
    find_or_add(layer, query_heads, plan);
  }

  /// Lets an array of the caller's travel in the same copy. `items` must last until `upload`.
  template <class Items>
  Array<typename Items::value_type> add(const Items& items) {
    must_upload_ = true;
    return {uploads_.size(), waiting_.add(items)};
  }

  /// Sends all that was prepared or added since the last call, if there is anything.
  void upload();

  template <class T>
  [[nodiscard]] const T* operator[](Array<T> array) const {
    return uploads_[array.upload][array.offset];
  }

 private:
  friend void attend(const KvView& kv, const RopeLayout& rope, const AttentionPlan& plan,
                     const AttendArguments& with, Workspace& workspace);

  struct PlanArrays {
    PlanArrays(const AttentionPlan& plan, Workspace& workspace)
        : queries(workspace.add(plan.queries)), spans(workspace.add(plan.spans)) {}

    Array<Query> queries;
    Array<Span> spans;
  };

  struct ScheduleArrays {
    ScheduleArrays(const AttentionPlan& plan, JobShape shape, Workspace& workspace)
        : schedule(plan, shape),
          jobs(workspace.add(schedule.jobs)),
          entries(workspace.add(schedule.entries)),
          merges(workspace.add(schedule.merges)) {}

    Schedule schedule;
    Array<Job> jobs;
    Array<JobToken> entries;
    Array<Merge> merges;
  };

  /// What one call needs. Its scratch memory holds `part_floats`, then a flag for each block.
  struct Prepared {
    std::optional<Variant> variant;
    JobShape shape;
    const PlanArrays& plan;
    const ScheduleArrays& arrays;
    int64_t part_floats;
  };

  Prepared find_or_add(const LayerLayout& layer, int64_t query_heads, const AttentionPlan& plan);

  UploadPool& pool_;
  cudaStream_t stream_;
  int64_t page_multiple_;
  Chip chip_;
  std::map<const AttentionPlan*, PlanArrays> plans_;
  std::map<std::pair<const PlanArrays*, JobShape>, ScheduleArrays> schedules_;
  UploadList waiting_;
  int64_t scratch_bytes_ = 0;  // The most that any call needs. The last upload has that much.
  bool must_upload_ = false;
  std::deque<Upload> uploads_;
};

}  // namespace pagedkv::cuda
