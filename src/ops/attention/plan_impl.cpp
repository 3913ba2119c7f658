#include "ops/attention/plan_impl.h"

#include "backend/attend_arguments.h"
#include "base/check.h"
#include "ops/call_context.h"

namespace pagedkv {

void ops::check_on_host(std::string_view call, std::initializer_list<Named> tensors) {
  for (const Named& tensor : tensors) {
    require(!is_gpu({call, tensor.name}, tensor.view.device), call, ": ", tensor.name, " is on ",
            tensor.view.device, ", but this operator does not run on CUDA; pass tensors on the ",
            "host, or let a Cache own the keys and values");
  }
}

int64_t ops::AttentionPlan::tokens() const {
  return std::ssize(detail::PlanImpl::of("tokens", *this).plan.queries);
}

namespace detail {

PlanImpl& PlanImpl::of(std::string_view call, const ops::AttentionPlan& plan) {
  require(plan.impl_ != nullptr, call, ": the plan has been moved from; make another");
  return *plan.impl_;
}

void PlanImpl::check_blocks(Argument cache, int64_t blocks, int64_t tokens_per_block) const {
  require(tokens_per_block == block_size, cache, " has blocks of ", tokens_per_block,
          " tokens, but the plan's block_size is ", block_size, "; they must agree");
  require(highest.block < blocks, cache.call, ": the plan's block_tables[", highest.request, ", ",
          highest.index, "] is ", highest.block, ", but ", cache.name, " has ", blocks, " blocks");
}

void PlanImpl::attend(const Call& call, const KvView& kv, const cpu::KernelSet& kernels,
                      const ops::Options& options) {
  const TensorView& q = call.q;
  const ops::AttentionOptions& attention = call.attention;
  ops::check_rank({call.name, "q"}, q, 3, "[tokens, query_heads, head_dim]");
  require(q.shape[0] >= std::ssize(plan.queries), call.name, ": q has ", q.shape[0],
          " rows, but the plan has ", plan.queries.size(), " tokens; pass a row for each");
  require(q.shape[1] > 0 && q.shape[1] % kv.kv_heads == 0, call.name, ": q has ", q.shape[1],
          " heads; pass a multiple of the ", kv.kv_heads, " KV heads");
  const AttendArguments with = check_attend(
      {call.name, q.shape[0], q.shape[1], kv.keys.dim, kv.values.dim, Device()}, q, call.out,
      {attention.scale, attention.softcap, attention.sink_logits, attention.lse,
       attention.alibi_slopes});
  for (const ops::Named& cache : call.caches) {
    require(!may_overlap(with.out, cache.view), call.name, ": out overlaps ", cache.name,
            "; give each its own memory");
    require(!with.lse || !may_overlap(*with.lse, cache.view), call.name, ": lse overlaps ",
            cache.name, "; give each its own memory");
  }

  cpu::Workspace workspace(kernels, ops::executor_of(options), schedules);
  cpu::attend(kv, nullptr, plan, with, workspace);
}

}  // namespace detail
}  // namespace pagedkv
