#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pagedkv/export.h"

namespace pagedkv {

/// What `pagedkv info` prints.
struct BuildInfo {
  std::string version;  ///< Of the library in use, as "major.minor.patch".
  /// The kernels in use. The environment variable PAGEDKV_CPU_TARGET picks another of
  /// `cpu_targets` for the caches made after it is set.
  std::string cpu_target;
  std::vector<std::string> cpu_targets;  ///< Those that this CPU can run, the best first.
  std::vector<std::string> back_ends;    ///< The kinds of `device` that this build has.
  /// The CPUs that this process may run on, or its cgroup's CPU quota if that is less. The pool
  /// that caches share starts with this many threads.
  int64_t available_cpus = 0;
  /// The bytes of physical memory, or the cgroup's memory limit if that is less. A CPU cache with a
  /// larger `memory` is accepted, but the system may kill the process as it fills.
  int64_t memory_limit = 0;
};

/// Errors: InvalidArgument if PAGEDKV_CPU_TARGET names a target that this CPU cannot run.
/// Threads: calls may overlap.
[[nodiscard]] PAGEDKV_API BuildInfo build_info();

}  // namespace pagedkv
