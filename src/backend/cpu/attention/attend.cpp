#include "backend/cpu/attention/attend.h"

#include <functional>
#include <optional>

#include "backend/cpu/attention/task.h"
#include "backend/cpu/formats/rows.h"
#include "platform/thread_pool.h"

namespace pagedkv::cpu {
namespace {

/// One number for each query head, or none.
std::vector<float> floats_of(const KernelSet& kernels, const std::optional<TensorView>& given) {
  if (!given) return {};
  std::vector<float> floats(given->shape[0]);
  kernels.rows.load(given->dtype, given->data, given->strides[0], given->shape[0], floats.data());
  return floats;
}

}  // namespace

const Schedule& Schedules::find(const AttentionPlan& plan, int64_t kv_heads, int64_t heads_per_kv,
                                int64_t joined_rows) {
  const std::scoped_lock lock(mutex_);
  return schedules_
      .try_emplace({&plan, kv_heads, heads_per_kv, joined_rows}, plan, kv_heads, heads_per_kv,
                   joined_rows)
      .first->second;
}

const Angles* Workspace::angles_for(const Rotation* rotation) {
  if (rotation == nullptr || rotation->frequencies.empty()) return nullptr;
  for (const Angles& angles : angles_) {
    if (angles.serves(*rotation)) return &angles;
  }
  return &angles_.emplace_back(*rotation, positions_);
}

const Schedule& Workspace::schedule_for(const AttentionPlan& plan, const KvView& kv,
                                        int64_t query_heads) {
  return schedules_.find(plan, kv.kv_heads, query_heads / kv.kv_heads,
                         kernels.attention.streamed_rows(kv));
}

float* Workspace::partial_results(int64_t floats) {
  if (floats > part_capacity_) {
    parts_ = std::make_unique_for_overwrite<float[]>(floats);
    part_capacity_ = floats;
  }
  return parts_.get();
}

void attend(const KvView& kv, const Rotation* rotation, const AttentionPlan& plan,
            const AttendArguments& with, Workspace& workspace) {
  const KernelSet& kernels = workspace.kernels;
  const int64_t heads = kv.kv_heads;
  const int64_t query_heads = with.q.shape[1];
  const Schedule& schedule = workspace.schedule_for(plan, kv, query_heads);
  const int64_t part_floats = schedule.part_count * query_heads * AttentionCall::part_floats(kv);
  const std::vector<float> sink_logits = floats_of(kernels, with.sink_logits);
  const std::vector<float> slopes = floats_of(kernels, with.alibi_slopes);
  const AttentionCall call{.kernels = kernels,
                           .kv = kv,
                           .plan = plan,
                           .with = with,
                           .heads_per_kv = query_heads / heads,
                           .rotation = rotation,
                           .angles = workspace.angles_for(rotation),
                           .sink_logits = with.sink_logits ? sink_logits.data() : nullptr,
                           .alibi_slopes = with.alibi_slopes ? slopes.data() : nullptr,
                           .parts = workspace.partial_results(part_floats)};
  const auto run = [&](int64_t i) {
    const Share& share = schedule.shares[i];
    kernels.attention.run(call, schedule.jobs[share.job], share.heads);
  };
  run_tasks(workspace.executor, std::ssize(schedule.shares),
            schedule.cost * (kv.keys.dim + kv.values.dim), std::ref(run));
  const auto merge = [&](int64_t i) {
    kernels.attention.merge(call, schedule.merges[i / heads], i % heads);
  };
  run_tasks(workspace.executor, std::ssize(schedule.merges) * heads,
            part_floats * static_cast<int64_t>(sizeof(float)), std::ref(merge));
}

}  // namespace pagedkv::cpu
