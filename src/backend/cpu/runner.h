#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernel_set.h"
#include "backend/kv_view.h"
#include "pagedkv/executor.h"

namespace pagedkv::cpu {

/// What all steps of a cache share.
struct CpuContext {
  const Model& model;
  const KernelSet& kernels;
  std::byte* memory;
  std::vector<KvView> layers;
  std::shared_ptr<Executor> executor;
};

/// `context` outlives it.
std::unique_ptr<StepRunner> make_runner(const CpuContext& context, const StepWork& work);

}  // namespace pagedkv::cpu
