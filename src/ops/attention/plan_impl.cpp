#include "ops/attention/plan_impl.h"

#include <algorithm>

#include "backend/attend_arguments.h"
#include "base/check.h"
#include "ops/call_context.h"

namespace pagedkv {

int64_t ops::AttentionPlan::tokens() const { return detail::PlanImpl::of("tokens", *this).tokens; }

namespace detail {

PlanImpl& PlanImpl::of(std::string_view call, const ops::AttentionPlan& plan) {
  require(plan.impl_ != nullptr, call, ": the plan has been moved from; make another");
  return *plan.impl_;
}

void PlanImpl::check_block_size(Argument cache, int64_t tokens_per_block) const {
  require(tokens_per_block == block_size, cache, " has blocks of ", tokens_per_block,
          " tokens, but the plan's block_size is ", block_size, "; they must agree");
}

void PlanImpl::replace(std::unique_ptr<Batch> next, Stream stream) {
  const std::scoped_lock lock(batch_mutex_);
  for (const auto& [device, gpu] : gpus_) gpu->refill(next->plan, next->highest.block + 1, stream);
  batch_ = std::move(next);
  tokens = std::ssize(batch_->plan.queries);
}

std::optional<Device> PlanImpl::gpu() {
  const std::scoped_lock lock(gpus_mutex_);
  return gpus_.empty() ? std::nullopt : std::optional(Device::cuda(gpus_.begin()->first));
}

cuda::GpuPlan& PlanImpl::on_gpu(std::string_view call, int device, Stream stream) {
  const std::scoped_lock lock(gpus_mutex_);
  if (const auto found = gpus_.find(device); found != gpus_.end()) return *found->second;
  if (capacity && !gpus_.empty()) {
    fail(call, ": the caches are on cuda:", device,
         ", but the plan is in use on cuda:", gpus_.begin()->first,
         "; a plan with max_tokens serves one GPU, so make another");
  }
  auto made = cuda::make_gpu_plan(call, batch_->plan, capacity, device, stream);
  return *gpus_.emplace(device, std::move(made)).first->second;
}

void PlanImpl::attend(const Call& call, const KvView& kv, const cpu::KernelSet& kernels,
                      const ops::Options& options) {
  const std::shared_lock lock(batch_mutex_);
  auto& [plan, highest, schedules] = *batch_;
  int64_t blocks = INT64_MAX;
  for (const auto& [name, cache] : call.caches) {
    blocks = std::min(blocks, cache.shape[0]);
    require(highest.block < blocks, call.name, ": the plan's block_tables[", highest.request, ", ",
            highest.index, "] is ", highest.block, ", but ", name, " has ", blocks, " blocks");
  }
  const Device device = call.caches.begin()->view.device;
  const TensorView& q = call.q;
  const ops::AttentionOptions& attention = call.attention;
  ops::check_rank({call.name, "q"}, q, 3, "[tokens, query_heads, head_dim]");
  require(q.shape[0] >= std::ssize(plan.queries), call.name, ": q has ", q.shape[0],
          " rows, but the plan has ", plan.queries.size(), " tokens; pass a row for each");
  require(q.shape[1] > 0 && q.shape[1] % kv.kv_heads == 0, call.name, ": q has ", q.shape[1],
          " heads; pass a multiple of the ", kv.kv_heads, " KV heads");
  const AttendArguments with = check_attend(
      {call.name, q.shape[0], q.shape[1], kv.keys.dim, kv.values.dim, device}, q, call.out,
      {attention.scale, attention.softcap, attention.sink_logits, attention.lse,
       attention.alibi_slopes});
  for (const ops::Named& cache : call.caches) {
    require(!may_overlap(with.out, cache.view), call.name, ": out overlaps ", cache.name,
            "; give each its own memory");
    require(!with.lse || !may_overlap(*with.lse, cache.view), call.name, ": lse overlaps ",
            cache.name, "; give each its own memory");
  }

  if (device == Device()) {
    cpu::Workspace workspace(kernels, ops::executor_of(options), schedules);
    cpu::attend(kv, nullptr, plan, with, workspace);
  } else {
    on_gpu(call.name, device.index, options.stream)
        .attend(plan, highest.block + 1,
                {call.name, kv, blocks, call.key_scales, call.value_scales, with}, options.stream);
  }
}

}  // namespace detail
}  // namespace pagedkv
