#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pagedkv/export.h"

namespace pagedkv {

/// Describes this build and the machine that it runs on. `pagedkv info` prints it.
struct BuildInfo {
  std::string version;  ///< The version of the library in use, as "major.minor.patch".
  /// The instruction set of the kernels in use. The environment variable PAGEDKV_CPU_TARGET picks
  /// another of `cpu_targets` for the caches that are made after it is set.
  std::string cpu_target;
  /// The instruction sets that this CPU can run, the best first.
  std::vector<std::string> cpu_targets;
  std::vector<std::string> back_ends;  ///< The kinds of `device` that this build has.
  /// The number of CPUs that this process may run on, or its cgroup's CPU quota if that is less.
  /// The thread pool that caches share starts with this many threads.
  int64_t available_cpus = 0;
  /// The bytes of physical memory, or the cgroup's memory limit if that is less. A CPU cache with a
  /// larger `memory` is accepted, but the system may kill the process as it fills.
  int64_t memory_limit = 0;
};

/// Returns the description of this build.
/// Errors: InvalidArgument if PAGEDKV_CPU_TARGET names a target that this CPU cannot run.
/// Threads: calls may overlap.
[[nodiscard]] PAGEDKV_API BuildInfo build_info();

}  // namespace pagedkv
