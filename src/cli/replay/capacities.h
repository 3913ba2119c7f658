// The cache sizes that the command line asks for.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "../commands.h"

namespace pagedkv::cli {

struct Capacity {
  std::optional<int64_t> blocks;  // Empty for no bound.
  std::optional<int64_t> bytes;   // Set only if the size came from --memory.
};

/// Errors: InvalidArgument for a bad size or model; IoError.
std::vector<Capacity> resolve_capacities(const ReplayOptions& options);

}  // namespace pagedkv::cli
