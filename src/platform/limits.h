// How much of the machine this process may use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace pagedkv {

/// The tightest limits of the process's own control groups and their ancestors, in v1 and v2.
struct CgroupLimits {
  std::optional<int64_t> cpus;    ///< The CPU quota, rounded up to whole CPUs.
  std::optional<int64_t> memory;  ///< In bytes.
};

/// Reads proc/self and the mounted control groups under `root`. What is missing, or cannot be read
/// or understood, sets no limit.
CgroupLimits cgroup_limits(const std::filesystem::path& root = "/");

/// The number of CPUs that this process may run on, or its CPU quota if that is less.
int64_t available_cpus();

/// The bytes of physical memory, or the process's memory limit if that is less.
int64_t memory_limit();

}  // namespace pagedkv
