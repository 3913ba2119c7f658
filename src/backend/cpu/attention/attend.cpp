#include "backend/cpu/attention/attend.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <thread>
#include <utility>

#include "backend/cpu/attention/task.h"
#include "backend/cpu/formats/rows.h"
#include "base/views.h"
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

/// In decoding, the one task that reads a new row can store it, once its memory has been fetched.
/// By then other tasks have written outputs, so those must not lie where the rows come from.
bool tasks_can_write(const Schedule& schedule, const NewRows& rows, const AttendArguments& with) {
  const auto survives = [&](const TensorView* input) {
    return input == nullptr ||
           !(may_overlap(with.out, *input) || (with.lse && may_overlap(*with.lse, *input)));
  };
  return schedule.decodes && survives(&rows.k) && survives(rows.v);
}

}  // namespace

const Schedule& Schedules::find(const AttentionPlan& plan, int64_t kv_heads, int64_t heads_per_kv,
                                JoinedRows joined) {
  const std::scoped_lock lock(mutex_);
  return schedules_
      .try_emplace({&plan, kv_heads, heads_per_kv, joined}, plan, kv_heads, heads_per_kv, joined)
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
                         kernels.attention.joined_rows(kv));
}

float* Workspace::partial_results(int64_t floats) {
  if (floats > part_capacity_) {
    parts_ = std::make_unique_for_overwrite<float[]>(floats);
    part_capacity_ = floats;
  }
  return parts_.get();
}

void attend(const KvView& kv, const Rotation* rotation, const AttentionPlan& plan,
            const AttendArguments& with, Workspace& workspace, const NewRows* new_rows) {
  const KernelSet& kernels = workspace.kernels;
  const int64_t heads = kv.kv_heads;
  const int64_t query_heads = with.q.shape[1];
  const Schedule& schedule = workspace.schedule_for(plan, kv, query_heads);
  const int64_t part_floats = schedule.part_count * query_heads * AttentionCall::part_floats(kv);
  const std::vector<float> sink_logits = floats_of(kernels, with.sink_logits);
  const std::vector<float> slopes = floats_of(kernels, with.alibi_slopes);
  if (new_rows != nullptr && !tasks_can_write(schedule, *new_rows, with)) {
    std::exchange(new_rows, nullptr)->write_all(workspace.executor);
  }
  const AttentionCall call{.kernels = kernels,
                           .kv = kv,
                           .plan = plan,
                           .merges = schedule.merges,
                           .with = with,
                           .heads_per_kv = query_heads / heads,
                           .rotation = rotation,
                           .angles = workspace.angles_for(rotation),
                           .sink_logits = with.sink_logits ? sink_logits.data() : nullptr,
                           .alibi_slopes = with.alibi_slopes ? slopes.data() : nullptr,
                           .parts = workspace.partial_results(part_floats),
                           .new_rows = new_rows};
  for (const Merge& merge : schedule.merges) {
    // No task would finish a token that sees no key.
    for (int64_t head = 0; merge.part_count == 0 && head < heads; ++head) {
      kernels.attention.merge(call, merge, head);
    }
  }
  static const int64_t kMachineThreads = std::max(1U, std::thread::hardware_concurrency());
  ShareQueue queue(schedule, kMachineThreads);
  const auto work = [&](int64_t /*thread*/) { kernels.attention.work(call, queue); };
  run_tasks(workspace.executor, schedule.most_tasks, schedule.cost * (kv.keys.dim + kv.values.dim),
            std::ref(work));
}

}  // namespace pagedkv::cpu
