#include "backend/cuda/attention/fixed_plan.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/check.h"

namespace pagedkv::cuda {
namespace {

/// A graph has the launches of one round, so the memory for partial results has to suffice.
Schedule in_one_round(const AttentionPlan& plan, JobShape shape, int64_t pages) {
  Schedule schedule(plan, shape, std::numeric_limits<int64_t>::max());
  schedule.rounds.front().tokens = std::ssize(plan.queries);
  schedule.rounds.front().pages = pages;
  return schedule;
}

void check_room(int64_t count, int64_t capacity) {
  require(count <= capacity, "the batch is cut into more work than the plan has room for on the ",
          "GPU; make a plan with a larger max_tokens");
}

}  // namespace

template <class T>
void FixedPlan::Array<T>::fill(const std::vector<T>& items, UploadList& arrays) const {
  check_room(std::ssize(items), capacity);
  arrays.add(items, data());
}

FixedPlan::ShapeArrays::ShapeArrays(const Launcher& launcher, PlanCapacity capacity)
    : most(capacity, launcher.shape()),
      jobs(most.jobs),
      entries(most.entries),
      merges(capacity.queries),
      redo(most.jobs * launcher.shape().blocks_per_job()),
      parts(allocate_device(launcher.part_bytes(most.parts))) {}

void FixedPlan::ShapeArrays::fill(const Schedule& schedule, UploadList& arrays) const {
  check_room(schedule.part_count, most.parts);
  round.fill(schedule.rounds, arrays);
  jobs.fill(schedule.jobs, arrays);
  entries.fill(schedule.entries, arrays);
  merges.fill(schedule.merges, arrays);
}

FixedPlan::FixedPlan(UploadPool& pool, PlanCapacity capacity, const AttentionPlan& plan)
    : pool_(pool), capacity_(capacity), queries_(capacity.queries), spans_(capacity.spans) {
  UploadList arrays;
  queries_.fill(plan.queries, arrays);
  spans_.fill(plan.spans, arrays);
  upload_now(pool_, arrays);
}

void FixedPlan::refill(const AttentionPlan& plan, int64_t pages, cudaStream_t stream) {
  UploadList arrays;
  queries_.fill(plan.queries, arrays);
  spans_.fill(plan.spans, arrays);
  std::vector<Schedule> schedules;
  schedules.reserve(shapes_.size());
  for (const auto& [key, shape] : shapes_) {
    shape.fill(schedules.emplace_back(in_one_round(plan, key.first, pages)), arrays);
  }
  const Turns::Turn turn(turns_, stream);
  const Upload upload(pool_, arrays, stream);
  for (auto next = schedules.begin(); auto& [key, shape] : shapes_) {
    shape.on_host = next++->rounds.front();
  }
}

void FixedPlan::attend(const Launcher& launcher, const AttentionPlan& plan, int64_t pages,
                       const AttendArguments& with, const OperatorArguments& from_operator,
                       cudaStream_t stream) {
  const std::pair key(launcher.shape(), launcher.part_bytes(1));
  auto found = shapes_.find(key);
  if (found == shapes_.end()) {
    launcher.load_kernels();
    ShapeArrays added(launcher, capacity_);
    refill_bytes_ +=
        added.round.bytes() + added.jobs.bytes() + added.entries.bytes() + added.merges.bytes();
    pool_.reserve(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(refill_bytes_))));
    const Schedule schedule = in_one_round(plan, launcher.shape(), pages);
    UploadList arrays;
    added.fill(schedule, arrays);
    upload_now(pool_, arrays);
    added.on_host = schedule.rounds.front();
    found = shapes_.emplace(key, std::move(added)).first;
  }
  const ShapeArrays& shape = found->second;
  const ScheduleOnGpu on_gpu{.queries = queries_.data(),
                             .spans = spans_.data(),
                             .round = shape.round.data(),
                             .jobs = shape.jobs.data(),
                             .entries = shape.entries.data(),
                             .merges = shape.merges.data(),
                             .redo = shape.redo.data(),
                             .parts = reinterpret_cast<float*>(shape.parts.get())};
  if (is_captured(stream)) {
    launcher.launch_for_any_round(std::min(from_operator.tokens, capacity_.queries), on_gpu, with,
                                  from_operator, stream);
    return;
  }
  const Turns::Turn turn(turns_, stream);
  launcher.launch(shape.on_host, on_gpu, with, from_operator, stream);
}

}  // namespace pagedkv::cuda
