// What an `ops::AttentionPlan` holds, and the attention that both forms of cache run with it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "backend/cpu/attention/attend.h"
#include "ops/arguments.h"
#include "pagedkv/paged_attention.h"
#include "plan/plan.h"

namespace pagedkv::ops {

/// Refuses tensors that are not on the host.
void check_on_host(std::string_view call, std::initializer_list<Named> tensors);

}  // namespace pagedkv::ops

namespace pagedkv::detail {

struct PlanImpl {
  /// An entry of `block_tables`.
  struct Entry {
    int64_t block = -1;
    int64_t request = 0;
    int64_t index = 0;
  };

  /// The tensors of one call. `caches` are only checked against the outputs.
  struct Call {
    std::string_view name;
    const TensorView& q;
    const MutableTensorView& out;
    const ops::AttentionOptions& attention;
    std::initializer_list<ops::Named> caches;
  };

  static ops::AttentionPlan wrap(std::shared_ptr<PlanImpl> impl) {
    return ops::AttentionPlan(std::move(impl));
  }
  /// Errors: InvalidArgument for a plan that was moved from.
  static PlanImpl& of(std::string_view call, const ops::AttentionPlan& plan);

  /// Refuses a cache whose blocks have another size, or that lacks a block of the plan's.
  void check_blocks(Argument cache, int64_t blocks, int64_t tokens_per_block) const;

  /// Checks the rest of the call, and runs it.
  void attend(const Call& call, const KvView& kv, const cpu::KernelSet& kernels,
              const ops::Options& options);

  AttentionPlan plan;
  int64_t block_size = 0;
  std::optional<int64_t> window;
  std::optional<int64_t> chunk;
  Entry highest;  // Of those that the plan reads.
  cpu::Schedules schedules;
};

}  // namespace pagedkv::detail

// It is inline so that a shared library does not export it.
inline pagedkv::ops::AttentionPlan::AttentionPlan(std::shared_ptr<detail::PlanImpl> impl)
    : impl_(std::move(impl)) {}
