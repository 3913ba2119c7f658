#include "backend/cuda/attention/launcher.h"

#include <algorithm>

#include "base/check.h"

namespace pagedkv::cuda {
namespace {

// A multiprocessor has the threads for this many of the largest blocks of the merge.
constexpr int64_t kMergeBlocks = 4;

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
void launch_blocks(const TensorCall& tensor, int64_t wide, int64_t narrow, cudaStream_t stream) {
  if (tensor.variant.warpgroups) {
    launch_warpgroup_attention<kOperands>(tensor, wide, stream);
  } else {
    launch_wide_attention<kOperands>(tensor, wide, stream);
  }
  launch_narrow_attention<kOperands>(tensor, narrow, stream);
}

void launch_on_tensor_cores(const AttentionCall& call, const Variant& variant, int64_t wide,
                            int64_t narrow, cudaStream_t stream) {
  const TensorCall tensor{.call = call,
                          .variant = variant,
                          .key_centre = centre_of(call.layer.keys.format),
                          .value_centre = centre_of(call.layer.values.format),
                          .stores_pairs = stores_pairs(call)};
  switch (variant.operands) {
    case Operands::kFloat16:
      return launch_blocks<Operands::kFloat16>(tensor, wide, narrow, stream);
    case Operands::kBFloat16:
      return launch_blocks<Operands::kBFloat16>(tensor, wide, narrow, stream);
    case Operands::kCodes:
      return launch_blocks<Operands::kCodes>(tensor, wide, narrow, stream);
  }
}

}  // namespace

Launcher::Launcher(const LayerLayout& layer, int64_t query_heads, int64_t page_multiple,
                   const Chip& chip)
    : layer_(layer),
      variant_(choose_variant(layer, page_multiple, chip)),
      shape_{.kv_heads = layer.kv_heads,
             .heads_per_kv = static_cast<int32_t>(query_heads / layer.kv_heads),
             .max_rows = variant_ ? variant_->max_rows : kNarrowRows,
             .narrow_places = variant_ ? variant_->narrow_places : kPlainBlocks * chip.processors,
             .wide_places = variant_ ? variant_->wide_places : 0,
             .by_rank = layer.rope.by_rank},
      processors_(chip.processors) {}

int64_t Launcher::part_bytes(int64_t parts) const {
  return parts * shape_.query_heads() * AttentionCall::part_floats(layer_) * int64_t{sizeof(float)};
}

void Launcher::load_kernels() const {
  constexpr int64_t kOnlyLoad = -1;
  const AttentionCall call{.layer = layer_, .shape = shape_, .q = {}, .out = {}, .score = {}};
  if (variant_) launch_on_tensor_cores(call, *variant_, kOnlyLoad, kOnlyLoad, nullptr);
  launch_plain_attention(call, {}, kOnlyLoad, 1, nullptr);
  launch_part_merge(call, kOnlyLoad, 1, nullptr);
}

void Launcher::launch(const Round& round, const ScheduleOnGpu& schedule,
                      const AttendArguments& with, const OperatorArguments& from_operator,
                      cudaStream_t stream) const {
  const int64_t merged_rows = int64_t{round.merges} * shape_.query_heads();
  const bool checks_scales =
      from_operator.key_scales.data != nullptr || from_operator.value_scales.data != nullptr;
  launch_grids({.wide = round.first_narrow_block - round.first_wide_block,
                .narrow = round.stop_block - round.first_narrow_block,
                .redo = round.hides_keys ? round.stop_block - round.first_wide_block : 0,
                .merge = std::max<int64_t>(merged_rows, checks_scales ? 1 : 0),
                .merge_warps = warps_per_merge(round),
                .most_rows = round.most_rows},
               schedule, with, from_operator, stream);
}

void Launcher::launch_for_any_round(int64_t tokens, const ScheduleOnGpu& schedule,
                                    const AttendArguments& with,
                                    const OperatorArguments& from_operator,
                                    cudaStream_t stream) const {
  // The worst batch has several times as many blocks. A grid for that would be mostly idle, and
  // even an idle block must wait for its shared memory.
  const auto whole_waves = [&](int64_t jobs, bool wide) {
    return round_up(jobs * shape_.blocks_per_job(), shape_.places(wide));
  };
  const int32_t narrow_tokens = shape_.job_tokens(false);
  const int32_t wide_tokens = tokens > narrow_tokens ? shape_.job_tokens(true) : 0;
  const int64_t most_tokens = std::min<int64_t>(tokens, std::max(narrow_tokens, wide_tokens));
  launch_grids(
      {.wide = wide_tokens > 0 ? whole_waves(ceil_div(tokens, wide_tokens), true) : 0,
       .narrow = narrow_tokens > 0 ? whole_waves(tokens, false) : 0,
       .redo = int64_t{kPlainBlocks} * processors_,
       .merge = std::clamp<int64_t>(tokens * shape_.query_heads(), 1, kMergeBlocks * processors_),
       .most_rows = static_cast<int>(most_tokens * shape_.slice_heads())},
      schedule, with, from_operator, stream);
}

void Launcher::launch_grids(Grids grids, const ScheduleOnGpu& schedule, const AttendArguments& with,
                            const OperatorArguments& from_operator, cudaStream_t stream) const {
  AttentionCall call{.layer = layer_,
                     .shape = shape_,
                     .from_operator = from_operator,
                     .round = schedule.round,
                     .queries = schedule.queries,
                     .spans = schedule.spans,
                     .jobs = schedule.jobs,
                     .entries = schedule.entries,
                     .merges = schedule.merges,
                     .q = Rows(with.q),
                     .out = Rows(with.out),
                     .lse = with.lse ? Rows(*with.lse) : Rows(),
                     .sink_logits = with.sink_logits ? Rows(*with.sink_logits) : Rows(),
                     .score = with.score,
                     .score_factor = with.score.factor(),
                     .parts = schedule.parts};
  int64_t plain_blocks = grids.wide + grids.narrow;
  if (variant_ && suits(*variant_, with)) {
    if (grids.redo > 0) call.redo = schedule.redo;
    launch_on_tensor_cores(call, *variant_, grids.wide, grids.narrow, stream);
    plain_blocks = grids.redo;
  }
  launch_plain_attention(call, with.alibi_slopes ? Rows(*with.alibi_slopes) : Rows(), plain_blocks,
                         grids.most_rows, stream);
  launch_part_merge(call, grids.merge, grids.merge_warps, stream);
}

}  // namespace pagedkv::cuda
