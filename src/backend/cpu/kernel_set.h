// The kernels as compiled for each instruction set, and the choice among them at run time.
#pragma once

#include <cstdint>
#include <span>

#include "platform/cpu_features.h"

namespace pagedkv::cpu {

struct AttentionKernels;
struct MoveKernels;
struct RowKernels;
struct RowTileKernels;
struct TileKernels;

/// All the code that depends on the instruction set. Sets may share some of their parts.
struct KernelSet {
  const char* name;  // For PAGEDKV_CPU_TARGET.
  InstructionSet needs;
  const AttentionKernels& attention;
  const TileKernels& tiles;
  const RowTileKernels& row_tiles;
  const RowKernels& rows;
  const MoveKernels& moves;
};

/// The sets of this build that this CPU can run, the best first.
/// Errors: InvalidArgument if there is none, as when a PAGEDKV_NATIVE build is moved.
std::span<const KernelSet> supported_kernel_sets();

/// The one that PAGEDKV_CPU_TARGET names, or else the best whose panel is at most `max_panel`.
/// Errors: InvalidArgument if the variable names one that this CPU cannot run.
const KernelSet& choose_kernel_set(int64_t max_panel = INT64_MAX);

}  // namespace pagedkv::cpu
