// The operators that use the kernels of a `Cache` on the caller's blocks.
#include <algorithm>
#include <memory>
#include <mutex>
#include <new>
#include <optional>

#include "backend/cuda/attention/fixed_plan.h"
#include "backend/cuda/attention/workspace.h"
#include "backend/cuda/operators.h"
#include "backend/cuda/ops/host_lists.h"
#include "backend/cuda/ops/params.h"
#include "backend/cuda/ops/state.h"
#include "base/check.h"

namespace pagedkv::cuda {
namespace {

LayerLayout layout_of(std::string_view call, const KvView& kv, OperatorState& gpu) {
  const int64_t dim = std::max(kv.keys.dim, kv.values.dim);
  require(dim <= kMaxDim, call, ": heads have ", dim, " channels; on CUDA, ", kMaxDim,
          " is the most");
  LayerLayout layer(kv, {});
  if (const KeyNormalization& given = kv.normalization; given.is_set()) {
    const auto count = static_cast<size_t>(kv.kv_heads * kv.keys.dim);
    layer.normalization = {gpu.constants({given.center, count}),
                           gpu.constants({given.spread, count})};
  }
  return layer;
}

class OperatorPlan final : public GpuPlan {
 public:
  OperatorPlan(OperatorState& gpu, int device, const AttentionPlan& plan,
               std::optional<PlanCapacity> capacity)
      : gpu_(gpu), device_(device), chip_(device) {
    if (capacity) {
      gpu.holds.collect();
      fixed_ = std::make_shared<FixedPlan>(gpu.staging, *capacity, plan);
    } else {
      turns_.emplace();
      workspace_.emplace(gpu.uploads, gpu.parts, gpu.releases.get());
    }
  }
  OperatorPlan(const OperatorPlan&) = delete;
  OperatorPlan& operator=(const OperatorPlan&) = delete;

  ~OperatorPlan() override {
    const DeviceScope scope(device_, std::nothrow);
    if (workspace_) {
      // The stream that used it last may be gone by now, or under capture.
      turns_->precede(gpu_.releases.get());
      workspace_->move_to(gpu_.releases.get());
    }
    workspace_.reset();
    turns_.reset();
    if (fixed_) gpu_.holds.collect();
    fixed_.reset();
  }

  void attend(const AttentionPlan& plan, int64_t blocks, const BlockAttention& attention,
              Stream stream) override {
    const DeviceScope scope(device_);
    const AttendArguments& with = attention.with;
    const Launcher launcher(layout_of(attention.call, attention.kv, gpu_), with.q.shape[1], 1,
                            chip_);
    OperatorArguments arguments{.name = attention.call.data(),
                                .record = gpu_.record,
                                .tokens = with.q.shape[0],
                                .pages = attention.blocks,
                                .key_scales = attention.key_scales.on_gpu,
                                .value_scales = attention.value_scales.on_gpu};
    HostLists lists;
    lists.add(attention.key_scales.on_host, arguments.key_scales);
    lists.add(attention.value_scales.on_host, arguments.value_scales);
    lists.send(attention.call, gpu_, stream);
    if (fixed_) {
      if (is_captured(stream)) gpu_.holds.add(fixed_, stream);
      const std::scoped_lock lock(fixed_mutex_);
      return fixed_->attend(launcher, plan, blocks, with, arguments, stream);
    }
    check_not_captured(attention.call, stream,
                       "make the plan with max_tokens and max_blocks, so that it can be refilled");
    const Turns::Turn turn(*turns_, stream);
    workspace_->move_to(stream);
    workspace_->attend(launcher, plan, with, arguments);
  }

  void refill(const AttentionPlan& plan, int64_t blocks, Stream stream) override {
    constexpr std::string_view kCall = "refill";
    report_fault(device_);
    const DeviceScope scope(device_);
    check_not_captured(kCall, stream, "refill the plan before each replay, outside the graph");
    const std::scoped_lock lock(fixed_mutex_);
    fixed_->refill(plan, blocks, stream);
  }

 private:
  OperatorState& gpu_;
  int device_;
  Chip chip_;
  // A plan with a capacity has memory of its own, which its graphs hold too.
  std::mutex fixed_mutex_;
  std::shared_ptr<FixedPlan> fixed_;
  // Any other is made for each step, and so takes memory from the pool.
  std::optional<Turns> turns_;
  std::optional<Workspace> workspace_;
};

}  // namespace

std::unique_ptr<GpuPlan> make_gpu_plan(std::string_view call, const AttentionPlan& plan,
                                       std::optional<PlanCapacity> capacity, int device,
                                       Stream stream) {
  const DeviceScope scope(device);
  return std::make_unique<OperatorPlan>(state_for(call, device, stream), device, plan, capacity);
}

void run_write(std::string_view call, const KvView& kv, SlotRoute route, const TensorView& k,
               const TensorView* v, int device, Stream stream) {
  const DeviceScope scope(device);
  OperatorState& gpu = state_for(call, device, stream);
  const int64_t tokens = route.slots.shape[0];
  const bool may_repeat = route.slots.on_gpu && tokens > 1;
  WriteParams params{
      .layer = layout_of(call, kv, gpu),
      .route = route,
      .keys = Rows(k),
      .values = v != nullptr ? Rows(*v) : Rows(),
      .call = call.data(),
      .record = gpu.record,
      .searches = may_repeat ? ceil_div(route.blocks * route.block_size, kSlotsPerSearch) : 0};
  HostLists lists;
  lists.add(params.route.slots);
  lists.send(call, gpu, stream);
  launch_write(params, stream);
}

}  // namespace pagedkv::cuda
