// Launches the attention kernels. Pointers are the GPU's.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "backend/cuda/attention/schedule.h"
#include "backend/cuda/attention/tiling.h"
#include "backend/cuda/layout.h"
#include "backend/cuda/ops/fault.h"
#include "backend/score.h"
#include "plan/ops/move.h"
#include "plan/plan.h"

namespace pagedkv::cuda {

/// What only the operators add to a call.
struct OperatorArguments {
  const char* name = "";          // A literal.
  FaultRecord* record = nullptr;  // For faults that only the GPU can find.
  int64_t tokens = 0;             // The rows of `q`.
  int64_t pages = 0;
  /// [kv_head]: further factors of FP8 codes, if they have data.
  ScaleList key_scales{};
  ScaleList value_scales{};
};

struct AttentionCall {
  LayerLayout layer;
  JobShape shape;
  OperatorArguments from_operator{};
  const Round* round = nullptr;
  const Query* queries = nullptr;
  const Span* spans = nullptr;
  const Job* jobs = nullptr;
  const JobToken* entries = nullptr;
  const Merge* merges = nullptr;
  Rows q;
  Rows out;
  Rows lse{};          // Its data is null if the caller wants none.
  Rows sink_logits{};  // [query head]. Its data is null if there are none.
  ScoreTransform score;
  float score_factor = 1;  // `score.factor()`, worked out on the host.
  /// [part][query head]: the weighted sum of values, the largest score and the sum of weights.
  float* parts = nullptr;
  /// [block]. The tensor cores hide a key by giving it weight 0, which fails if its value is
  /// infinite or NaN. A block in which that may have happened writes no results and sets this flag,
  /// and the plain kernel then does its work again.
  int32_t* redo = nullptr;

  /// If not, the kernels do nothing but report it.
  [[nodiscard]] constexpr bool fits() const {
    return round->tokens <= from_operator.tokens && round->pages <= from_operator.pages;
  }

  [[nodiscard]] static constexpr int64_t part_floats(const LayerLayout& layer) {
    return layer.values.dim + 2;
  }
  [[nodiscard]] constexpr float* part(int64_t index, int head) const {
    return parts + (index * shape.query_heads() + head) * part_floats(layer);
  }
};

// A launch may have any positive number of `blocks`, which share out the work of `call.round`. With
// a negative number, the kernel is only loaded.

/// A multiprocessor runs at least this many blocks of the plain kernel at once.
inline constexpr int kPlainBlocks = 4;

/// Computes in float32, and takes any layer. Given `call.redo`, it runs only the flagged blocks.
/// `alibi_slopes` are [query head], and their data is null if there are none.
void launch_plain_attention(const AttentionCall& call, const Rows& alibi_slopes, int64_t blocks,
                            int most_rows, cudaStream_t stream);

struct TensorCall {
  AttentionCall call;  // Its `q` and `out` have 16 bits.
  Variant variant;
  float key_centre = 0;  // `Codec::kCentre`
  float value_centre = 0;
  bool stores_pairs = false;
};

/// For jobs of at most `kNarrowRows` rows. Each kind of operands is compiled in a file of its own.
template <Operands kOperands>
void launch_narrow_attention(const TensorCall& tensor, int64_t blocks, cudaStream_t stream);

/// For the other jobs, on any GPU.
template <Operands kOperands>
void launch_wide_attention(const TensorCall& tensor, int64_t blocks, cudaStream_t stream);

/// The same on Hopper's warpgroups.
template <Operands kOperands>
void launch_warpgroup_attention(const TensorCall& tensor, int64_t blocks, cudaStream_t stream);

inline constexpr int kMergeWarps = 16;  // The most in a block.
inline constexpr int kPartsPerWarp = 4;

/// How many warps share the partial results of one row.
constexpr int warps_per_merge(const Round& round) {
  return std::clamp((round.most_parts + kPartsPerWarp - 1) / kPartsPerWarp, 1, int{kMergeWarps});
}

/// A block has at least the round's `warps_per_merge`. The kernel also reports the call's faults.
void launch_part_merge(const AttentionCall& call, int64_t blocks, int warps, cudaStream_t stream);

}  // namespace pagedkv::cuda
