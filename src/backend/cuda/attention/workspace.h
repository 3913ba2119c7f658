// Attention on a GPU for one batch, over keys and values that anyone may own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <utility>

#include "backend/cuda/attention/launcher.h"
#include "backend/cuda/attention/part_memory.h"
#include "backend/cuda/runtime/uploads.h"
#include "plan/plan.h"

namespace pagedkv::cuda {

/// What the calls of one batch share: plans and schedules on the GPU. It knows a plan by its
/// address, so plans must outlive it unchanged. Its GPU must be the current one whenever it is used
/// or destroyed.
class Workspace {
 public:
  /// An array that has been added. `operator[]` gives its address once it is uploaded.
  template <class T>
  struct Array {
    size_t upload = 0;
    UploadOffset<T> offset;
  };

  Workspace(UploadPool& pool, PartMemory& parts, cudaStream_t stream)
      : pool_(pool), parts_(parts), stream_(stream) {}

  /// Does the host's share of a later `attend`. A caller that prepares every layer and then calls
  /// `upload` pays for one copy, and its `attend` calls only launch kernels.
  void prepare(const Launcher& launcher, const AttentionPlan& plan) { find_or_add(launcher, plan); }

  /// Enqueues attention. Unless it is prepared for such a call, it first uploads a schedule.
  void attend(const Launcher& launcher, const AttentionPlan& plan, const AttendArguments& with,
              const OperatorArguments& from_operator = {});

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

  /// `stream` takes the place of the workspace's own, whose work so far it must be waiting for.
  void move_to(cudaStream_t stream);

 private:
  struct PlanArrays {
    PlanArrays(const AttentionPlan& plan, Workspace& workspace)
        : queries(workspace.add(plan.queries)), spans(workspace.add(plan.spans)) {}

    Array<Query> queries;
    Array<Span> spans;
  };

  struct ScheduleArrays {
    ScheduleArrays(const AttentionPlan& plan, JobShape shape, Workspace& workspace);

    Schedule schedule;
    const PlanArrays& plan_arrays;
    Array<Round> rounds;
    Array<Job> jobs;
    Array<JobToken> entries;
    Array<Merge> merges;
  };

  const ScheduleArrays& find_or_add(const Launcher& launcher, const AttentionPlan& plan);

  UploadPool& pool_;
  PartMemory& parts_;
  cudaStream_t stream_;
  std::map<const AttentionPlan*, PlanArrays> plans_;
  std::map<std::pair<const AttentionPlan*, JobShape>, ScheduleArrays> schedules_;
  UploadList waiting_;
  int64_t most_blocks_ = 0;  // In any schedule. The last upload has a `redo` flag for each.
  bool must_upload_ = false;
  std::deque<Upload> uploads_;
};

}  // namespace pagedkv::cuda
