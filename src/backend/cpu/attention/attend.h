// The CPU's one entry to attention, for a `Cache` and for operators on the caller's memory alike.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <tuple>
#include <vector>

#include "backend/cpu/attention/schedule.h"
#include "backend/cpu/kernel_set.h"
#include "backend/cpu/rope.h"
#include "backend/cpu/write.h"
#include "backend/kv_view.h"
#include "pagedkv/executor.h"
#include "plan/plan.h"

namespace pagedkv::cpu {

/// The schedules of some plans, which outlive it. Each is made when it is first needed, and then
/// never changes. Threads may share it.
class Schedules {
 public:
  const Schedule& find(const AttentionPlan& plan, int64_t kv_heads, int64_t heads_per_kv,
                       JoinedRows joined);

 private:
  std::mutex mutex_;
  std::map<std::tuple<const AttentionPlan*, int64_t, int64_t, JoinedRows>, Schedule> schedules_;
};

/// What the layers of one batch have in common, each made when it is first needed. One call uses
/// it at a time. All that it is given outlives it, plans and rotations too.
class Workspace {
 public:
  /// `positions` are those of the batch's tokens. Only a layer with a rotation needs them.
  Workspace(const KernelSet& kernel_set, Executor& threads, std::span<const int64_t> positions = {})
      : kernels(kernel_set), executor(threads), positions_(positions) {}
  /// For a call whose plan lasts longer than its scratch memory should.
  Workspace(const KernelSet& kernel_set, Executor& threads, Schedules& shared)
      : kernels(kernel_set), executor(threads), schedules_(shared) {}

  /// Null if there is nothing to rotate. A result lasts until it is asked for another rotation.
  const Angles* angles_for(const Rotation* rotation);
  const Schedule& schedule_for(const AttentionPlan& plan, const KvView& kv, int64_t query_heads);
  float* partial_results(int64_t floats);

  const KernelSet& kernels;
  Executor& executor;

 private:
  std::span<const int64_t> positions_;
  std::vector<Angles> angles_;
  Schedules own_schedules_;
  Schedules& schedules_ = own_schedules_;
  std::unique_ptr<float[]> parts_;
  int64_t part_capacity_ = 0;
};

/// Attends for the tokens of `plan`. `rotation` is applied to the queries, unless it is null. The
/// rows of `kv` are aligned like their elements, and slots that no span names may hold anything.
/// Any `new_rows` are those of the plan's tokens, and are written before they are read.
void attend(const KvView& kv, const Rotation* rotation, const AttentionPlan& plan,
            const AttendArguments& with, Workspace& workspace, const NewRows* new_rows = nullptr);

}  // namespace pagedkv::cpu
