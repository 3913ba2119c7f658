// The operators on CUDA. This needs no CUDA header, and a build without nvcc has it too.
// `call` names the operator in messages. It must be a string literal, because a kernel's fault is
// reported after the operator has returned.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "backend/kv_view.h"
#include "pagedkv/device.h"
#include "pagedkv/tensor.h"
#include "plan/ops/move.h"
#include "plan/ops/route.h"
#include "plan/plan.h"

namespace pagedkv::cuda {

/// The first step of an operator.
/// Errors: InvalidArgument if GPU `device` cannot be used, or has a fault to report.
void begin_operator(std::string_view call, int device);

void synchronize_operators(int device, Stream stream);

/// Where GPU `device` can address the data of a checked view of host memory; null unless pinned.
void* pinned_address(const TensorView& view, int device);

/// Waits for `stream`, and returns a view of a copy in `bytes`. `view` is checked, and on a GPU.
TensorView download(std::string_view call, const TensorView& view, std::vector<std::byte>& bytes,
                    Stream stream);

/// Enqueues the move of `parts` along `route`. Its lists on the host have been checked as far as
/// they can be, and are uploaded.
void run_move(std::string_view call, std::span<MovePart> parts, const Route& route, int device,
              Stream stream);

/// Copies blocks to or from host memory that is not pinned, which no kernel can address. `move` has
/// been checked, and each of its runs is one row of bytes.
void run_transfer(std::string_view call, const Move& move, int device, Stream stream);

/// `merge_states`, for checked arguments.
void run_merge(std::span<const TensorView> outs, std::span<const TensorView> lses,
               const MutableTensorView& out, const MutableTensorView& lse, Stream stream);

/// Enqueues the encoding of `k` and `v` into the slots of `route`. A latent layer has no `v`. Here
/// and below, `kv.normalization` is in the host's memory.
void run_write(std::string_view call, const KvView& kv, SlotRoute route, const TensorView& k,
               const TensorView* v, int device, Stream stream);

/// The FP8 scales of a plane's heads, unless its `scale` is all there is.
struct HeadScales {
  std::vector<float> on_host;
  ScaleList on_gpu;
};

/// A checked call of an attention operator.
struct BlockAttention {
  std::string_view call;
  const KvView& kv;
  int64_t blocks;  // In the caches.
  const HeadScales& key_scales;
  const HeadScales& value_scales;
  const AttendArguments& with;
};

/// What one GPU keeps of an operator's plan. Each `plan` below is the latest one, and reads only
/// blocks below `blocks`.
/// Threads: calls may overlap.
class GpuPlan {
 public:
  virtual ~GpuPlan() = default;

  virtual void attend(const AttentionPlan& plan, int64_t blocks, const BlockAttention& attention,
                      Stream stream) = 0;
  /// Only for a plan with a capacity.
  virtual void refill(const AttentionPlan& plan, int64_t blocks, Stream stream) = 0;
};

std::unique_ptr<GpuPlan> make_gpu_plan(std::string_view call, const AttentionPlan& plan,
                                       std::optional<PlanCapacity> capacity, int device,
                                       Stream stream);

}  // namespace pagedkv::cuda
