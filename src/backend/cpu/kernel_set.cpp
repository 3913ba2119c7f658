#include "backend/cpu/kernel_set.h"

#include <algorithm>
#include <cstdlib>
#include <string>
#include <string_view>

#include "backend/cpu/attention/task.h"
#include "base/check.h"

#if !defined(__x86_64__)
#include "backend/cpu/highway_config.h"

#include <hwy/highway.h>
#endif

namespace pagedkv::cpu {

// Highway compiles each kernel file once for each target, into a namespace of that target's. Its
// own dispatch would need its library; this table needs only its headers.
#define PAGEDKV_DECLARE_KERNELS(target)     \
  namespace target {                        \
  extern const AttentionKernels kAttention; \
  extern const TileKernels kTiles;          \
  extern const TileKernels kVnniTiles;      \
  extern const RowTileKernels kRowTiles;    \
  extern const RowKernels kRows;            \
  extern const MoveKernels kMoves;          \
  }
#define PAGEDKV_KERNELS(target, tiles) \
  target::kAttention, target::tiles, target::kRowTiles, target::kRows, target::kMoves

#if defined(__x86_64__)
PAGEDKV_DECLARE_KERNELS(N_AVX3)
PAGEDKV_DECLARE_KERNELS(N_AVX2)
PAGEDKV_DECLARE_KERNELS(N_SSE2)
constexpr KernelSet kKernelSets[] = {
#if !defined(PAGEDKV_ONLY_AVX2)
    {"avx512vnni", InstructionSet::kAvx512Vnni, PAGEDKV_KERNELS(N_AVX3, kVnniTiles)},
    {"avx512", InstructionSet::kAvx512, PAGEDKV_KERNELS(N_AVX3, kTiles)},
#endif
#if !defined(PAGEDKV_ONLY_AVX512)
    {"avx2", InstructionSet::kAvx2, PAGEDKV_KERNELS(N_AVX2, kTiles)},
#endif
#if !defined(PAGEDKV_ONLY_AVX512) && !defined(PAGEDKV_ONLY_AVX2)
    {"portable", InstructionSet::kBaseline, PAGEDKV_KERNELS(N_SSE2, kTiles)},
#endif
};
#else
PAGEDKV_DECLARE_KERNELS(HWY_NAMESPACE)
constexpr KernelSet kKernelSets[] = {
    {HWY_ARCH_ARM_A64 ? "neon" : "portable", InstructionSet::kBaseline,
     PAGEDKV_KERNELS(HWY_NAMESPACE, kTiles)},
};
#endif

std::span<const KernelSet> supported_kernel_sets() {
  static const KernelSet* const best = std::ranges::find_if(
      kKernelSets, [widest = detect_instruction_set()](auto& set) { return set.needs <= widest; });
  require(best != std::end(kKernelSets),
          "this pagedkv was built with PAGEDKV_NATIVE=ON on another CPU, and has no kernels for "
          "this one; build it again here, in an empty folder");
  return {best, std::end(kKernelSets)};
}

const KernelSet& choose_kernel_set(int64_t max_panel) {
  const char* variable = std::getenv("PAGEDKV_CPU_TARGET");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view forced = variable != nullptr ? variable : "";
  const std::span<const KernelSet> sets = supported_kernel_sets();
  for (const KernelSet& set : sets) {
    if (forced.empty() ? set.attention.panel <= max_panel : forced == set.name) return set;
  }
  // "portable" means the baseline everywhere, though on Arm that is called "neon".
  const bool has_baseline = sets.back().needs == InstructionSet::kBaseline;
  if (forced.empty() || (forced == "portable" && has_baseline)) return sets.back();
  std::string names;
  for (const KernelSet& set : sets) names += concat(" ", set.name);
  fail("PAGEDKV_CPU_TARGET is '", forced, "'; unset it, or name one that this CPU runs:", names);
}

}  // namespace pagedkv::cpu
