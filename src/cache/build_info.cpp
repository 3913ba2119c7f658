#include "pagedkv/build_info.h"

#include "backend/cpu/kernel_set.h"
#include "backend/cuda/cuda_backend.h"
#include "platform/limits.h"

namespace pagedkv {

BuildInfo build_info() {
  BuildInfo info{PAGEDKV_VERSION, cpu::choose_kernel_set().name, {}, {"cpu", "external"}};
  for (const cpu::KernelSet& set : cpu::supported_kernel_sets()) {
    info.cpu_targets.emplace_back(set.name);
  }
  if (cuda::is_built()) info.back_ends.emplace_back("cuda");
  info.available_cpus = available_cpus();
  info.memory_limit = memory_limit();
  return info;
}

}  // namespace pagedkv
