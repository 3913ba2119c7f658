// What an `ops::AttentionPlan` holds, and the attention that both forms of cache run with it.
#pragma once

#include <atomic>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string_view>
#include <utility>

#include "backend/cpu/attention/attend.h"
#include "backend/cuda/operators.h"
#include "ops/arguments.h"
#include "pagedkv/paged_attention.h"
#include "plan/plan.h"

namespace pagedkv::detail {

struct PlanImpl {
  /// An entry of `block_tables`.
  struct Entry {
    int64_t block = -1;
    int64_t request = 0;
    int64_t index = 0;
  };

  /// All that a refill replaces.
  struct Batch {
    AttentionPlan plan;
    Entry highest;  // Of those that the plan reads.
    cpu::Schedules schedules;
  };

  /// The tensors of one call. It runs where its `caches` lie.
  struct Call {
    std::string_view name;
    const TensorView& q;
    const MutableTensorView& out;
    const ops::AttentionOptions& attention;
    std::initializer_list<ops::Named> caches;
    cuda::HeadScales key_scales{};
    cuda::HeadScales value_scales{};
  };

  static ops::AttentionPlan wrap(std::shared_ptr<PlanImpl> impl) {
    return ops::AttentionPlan(std::move(impl));
  }
  /// Errors: InvalidArgument for a plan that was moved from.
  static PlanImpl& of(std::string_view call, const ops::AttentionPlan& plan);

  /// Refuses a cache whose blocks have another size.
  void check_block_size(Argument cache, int64_t tokens_per_block) const;

  /// Checks the rest of the call, and runs it. `kernels` are for the CPU.
  void attend(const Call& call, const KvView& kv, const cpu::KernelSet& kernels,
              const ops::Options& options);

  /// Puts `next` in the place of the batch, on the GPU too.
  void replace(std::unique_ptr<Batch> next, Stream stream);

  /// The first GPU that has used the plan, if any.
  std::optional<Device> gpu();

  int64_t block_size = 0;
  ops::PlanOptions rule;  // Without its `visible`.
  bool has_visible = false;
  std::optional<PlanCapacity> capacity;
  std::atomic<int64_t> tokens = 0;  // Those of the batch.

 private:
  cuda::GpuPlan& on_gpu(std::string_view call, int device, Stream stream);

  std::shared_mutex batch_mutex_;
  std::unique_ptr<Batch> batch_;
  std::mutex gpus_mutex_;
  std::map<int, std::unique_ptr<cuda::GpuPlan>> gpus_;  // They refer to `batch_`.
};

}  // namespace pagedkv::detail

// It is inline so that a shared library does not export it.
inline pagedkv::ops::AttentionPlan::AttentionPlan(std::shared_ptr<detail::PlanImpl> impl)
    : impl_(std::move(impl)) {}
