#include "backend/cuda/attention/workspace.h"

#include <algorithm>
#include <optional>

namespace pagedkv::cuda {

Workspace::ScheduleArrays::ScheduleArrays(const AttentionPlan& plan, JobShape shape,
                                          Workspace& workspace)
    : schedule(plan, shape, shape.reserved_parts()),
      plan_arrays(workspace.plans_.try_emplace(&plan, plan, workspace).first->second),
      rounds(workspace.add(schedule.rounds)),
      jobs(workspace.add(schedule.jobs)),
      entries(workspace.add(schedule.entries)),
      merges(workspace.add(schedule.merges)) {
  workspace.most_blocks_ =
      std::max<int64_t>(workspace.most_blocks_, schedule.rounds.back().stop_block);
}

const Workspace::ScheduleArrays& Workspace::find_or_add(const Launcher& launcher,
                                                        const AttentionPlan& plan) {
  const JobShape shape = launcher.shape();
  const ScheduleArrays& arrays =
      schedules_.try_emplace({&plan, shape}, plan, shape, *this).first->second;
  const int64_t parts = std::max(shape.reserved_parts(), arrays.schedule.part_count);
  parts_.reserve(launcher.part_bytes(parts));
  return arrays;
}

void Workspace::upload() {
  if (!must_upload_) return;
  uploads_.emplace_back(pool_, waiting_, stream_, most_blocks_ * int64_t{sizeof(int32_t)});
  waiting_ = {};
  must_upload_ = false;
}

void Workspace::move_to(cudaStream_t stream) {
  stream_ = stream;
  for (Upload& each : uploads_) each.move_to(stream);
}

void Workspace::attend(const Launcher& launcher, const AttentionPlan& plan,
                       const AttendArguments& with, const OperatorArguments& from_operator) {
  const ScheduleArrays& arrays = find_or_add(launcher, plan);
  upload();
  std::optional<PartMemory::Use> parts;
  if (arrays.schedule.part_count > 0) parts.emplace(parts_, stream_);
  ScheduleOnGpu on_gpu{.queries = (*this)[arrays.plan_arrays.queries],
                       .spans = (*this)[arrays.plan_arrays.spans],
                       .round = (*this)[arrays.rounds],
                       .jobs = (*this)[arrays.jobs],
                       .entries = (*this)[arrays.entries],
                       .merges = (*this)[arrays.merges],
                       .redo = reinterpret_cast<int32_t*>(uploads_.back().scratch()),
                       .parts = parts ? parts->data() : nullptr};
  for (const Round& round : arrays.schedule.rounds) {
    launcher.launch(round, on_gpu, with, from_operator, stream_);
    ++on_gpu.round;
  }
}

}  // namespace pagedkv::cuda
