// Takes the place of the CUDA back end in a build without it.
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/operators.h"
#include "base/check.h"

namespace pagedkv::cuda {
namespace {

[[noreturn]] void refuse(std::string_view call, int device) {
  fail(call, ": cuda:", device,
       " cannot be used, since pagedkv was built without CUDA; build it again with nvcc on PATH");
}

}  // namespace

bool is_built() { return false; }

std::unique_ptr<Backend> make_backend(const Model& /*model*/, int64_t /*bytes*/, int device) {
  refuse("Cache", device);
}

void begin_operator(std::string_view call, int device) { refuse(call, device); }

void synchronize_operators(int device, Stream /*stream*/) { refuse("synchronize", device); }

void* pinned_address(const TensorView& /*view*/, int device) { refuse("an operator", device); }

TensorView download(std::string_view call, const TensorView& view,
                    std::vector<std::byte>& /*bytes*/, Stream /*stream*/) {
  refuse(call, view.device.index);
}

void run_move(std::string_view call, std::span<MovePart> /*parts*/, const Route& /*route*/,
              int device, Stream /*stream*/) {
  refuse(call, device);
}

void run_transfer(std::string_view call, const Move& /*move*/, int device, Stream /*stream*/) {
  refuse(call, device);
}

void run_merge(std::span<const TensorView> /*outs*/, std::span<const TensorView> /*lses*/,
               const MutableTensorView& out, const MutableTensorView& /*lse*/, Stream /*stream*/) {
  refuse("merge_states", out.device.index);
}

void run_write(std::string_view call, const KvView& /*kv*/, SlotRoute /*route*/,
               const TensorView& /*k*/, const TensorView* /*v*/, int device, Stream /*stream*/) {
  refuse(call, device);
}

std::unique_ptr<GpuPlan> make_gpu_plan(std::string_view call, const AttentionPlan& /*plan*/,
                                       std::optional<PlanCapacity> /*capacity*/, int device,
                                       Stream /*stream*/) {
  refuse(call, device);
}

}  // namespace pagedkv::cuda
