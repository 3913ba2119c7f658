#include "backend/cuda/attention/attend.h"

#include "backend/cuda/attention/kernels.h"

namespace pagedkv::cuda {
namespace {

/// Tensor cores round queries and weights to 16 bits, so they serve only 16-bit calls. Their
/// kernels have no registers to spare for ALiBi.
bool suits(const Variant& variant, const AttendArguments& with) {
  if (with.alibi_slopes) return false;
  if (with.q.dtype == DType::kFloat32 || with.out.dtype == DType::kFloat32) return false;
  return variant.operands != Operands::kBFloat16 || with.q.dtype == DType::kBFloat16;
}

/// Whether each lane can write its own pairs of channels, with no pass through shared memory.
bool stores_pairs(const AttentionCall& call) {
  const Rows& out = call.out;
  const int64_t offsets = reinterpret_cast<intptr_t>(out.data) | out.token_stride | out.head_stride;
  const PlaneLayout& values = call.layer.values;
  if (call.layer.latent && call.layer.normalization.is_set()) return false;
  return values.mix_block == 1 && values.dim % 2 == 0 && out.stride == 2 && offsets % 4 == 0;
}

/// Wide and narrow jobs have different kernels, and so a launch each.
template <Operands kOperands>
void launch_blocks(TensorCall tensor, const Schedule& schedule, cudaStream_t stream) {
  AttentionCall& call = tensor.call;
  const int64_t wide = schedule.wide_jobs * call.shape.blocks_per_job();
  const int64_t narrow = std::ssize(schedule.jobs) * call.shape.blocks_per_job() - wide;
  if (tensor.variant.warpgroups) {
    launch_warpgroup_attention<kOperands>(tensor, wide, stream);
  } else {
    launch_wide_attention<kOperands>(tensor, wide, stream);
  }
  call.jobs += schedule.wide_jobs;
  if (call.redo != nullptr) call.redo += wide;
  launch_narrow_attention<kOperands>(tensor, narrow, stream);
}

void launch_on_tensor_cores(const AttentionCall& call, const Variant& variant,
                            const Schedule& schedule, cudaStream_t stream) {
  const TensorCall tensor{.call = call,
                          .variant = variant,
                          .key_centre = centre_of(call.layer.keys.format),
                          .value_centre = centre_of(call.layer.values.format),
                          .stores_pairs = stores_pairs(call)};
  switch (variant.operands) {
    case Operands::kFloat16:
      return launch_blocks<Operands::kFloat16>(tensor, schedule, stream);
    case Operands::kBFloat16:
      return launch_blocks<Operands::kBFloat16>(tensor, schedule, stream);
    case Operands::kCodes:
      return launch_blocks<Operands::kCodes>(tensor, schedule, stream);
  }
}

}  // namespace

Workspace::Workspace(UploadPool& pool, int device, cudaStream_t stream, int64_t page_multiple)
    : pool_(pool), stream_(stream), page_multiple_(page_multiple), chip_(device) {}

void Workspace::upload() {
  if (!must_upload_) return;
  uploads_.emplace_back(pool_, waiting_, stream_, scratch_bytes_);
  waiting_ = {};
  must_upload_ = false;
}

Workspace::Prepared Workspace::find_or_add(const LayerLayout& layer, int64_t query_heads,
                                           const AttentionPlan& plan) {
  const std::optional<Variant> variant = choose_variant(layer, page_multiple_, chip_);
  const JobShape shape{
      .kv_heads = layer.kv_heads,
      .heads_per_kv = static_cast<int32_t>(query_heads / layer.kv_heads),
      .max_rows = variant ? variant->max_rows : kNarrowRows,
      .narrow_places = variant ? variant->narrow_places : kPlainBlocks * chip_.processors,
      .wide_places = variant ? variant->wide_places : 0,
      .by_rank = layer.rope.by_rank};
  const PlanArrays& plan_arrays = plans_.try_emplace(&plan, plan, *this).first->second;
  const ScheduleArrays& arrays =
      schedules_.try_emplace({&plan_arrays, shape}, plan, shape, *this).first->second;

  const int64_t part_floats =
      arrays.schedule.part_count * query_heads * AttentionCall::part_floats(layer);
  const int64_t blocks = std::ssize(arrays.schedule.jobs) * shape.blocks_per_job();
  const int64_t bytes = part_floats * int64_t{sizeof(float)} + blocks * int64_t{sizeof(int32_t)};
  if (bytes > scratch_bytes_) {
    scratch_bytes_ = bytes;
    must_upload_ = true;
  }
  return {variant, shape, plan_arrays, arrays, part_floats};
}

void attend(const KvView& kv, const RopeLayout& rope, const AttentionPlan& plan,
            const AttendArguments& with, Workspace& workspace) {
  const LayerLayout layer(kv, rope);
  const Workspace::Prepared prepared = workspace.find_or_add(layer, with.q.shape[1], plan);
  workspace.upload();
  AttentionCall call{.layer = layer,
                     .shape = prepared.shape,
                     .queries = workspace[prepared.plan.queries],
                     .spans = workspace[prepared.plan.spans],
                     .jobs = workspace[prepared.arrays.jobs],
                     .entries = workspace[prepared.arrays.entries],
                     .merges = workspace[prepared.arrays.merges],
                     .q = Rows(with.q),
                     .out = Rows(with.out),
                     .lse = with.lse ? Rows(*with.lse) : Rows(),
                     .sink_logits = with.sink_logits ? Rows(*with.sink_logits) : Rows(),
                     .score = with.score,
                     .score_factor = with.score.factor(),
                     .parts = reinterpret_cast<float*>(workspace.uploads_.back().scratch())};

  const Schedule& schedule = prepared.arrays.schedule;
  cudaStream_t stream = workspace.stream_;
  const bool on_tensor_cores = prepared.variant && suits(*prepared.variant, with);
  if (on_tensor_cores) {
    if (schedule.hides_keys) {
      call.redo = reinterpret_cast<int32_t*>(call.parts + prepared.part_floats);
    }
    launch_on_tensor_cores(call, *prepared.variant, schedule, stream);
  }
  if (!on_tensor_cores || schedule.hides_keys) {
    launch_plain_attention(call, with.alibi_slopes ? Rows(*with.alibi_slopes) : Rows(),
                           std::ssize(schedule.jobs), schedule.most_rows, stream);
  }
  launch_part_merge(call, std::ssize(schedule.merges), schedule.most_parts, stream);
}

}  // namespace pagedkv::cuda
