// The cache sizes that the command line asks for.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "../commands.h"
#include "model/token_size.h"

namespace pagedkv::cli {

struct Capacity {
  std::optional<int64_t> blocks;  // Empty for no bound.
  std::optional<int64_t> bytes;   // Set only if the size came from --memory.
};

/// Empty unless the sizes come from --memory. Errors: InvalidArgument; IoError.
std::optional<TokenSize> resolve_token_size(const ReplayOptions& options);

/// `block_bytes` is needed only for --memory. Errors: InvalidArgument for a bad size.
std::vector<Capacity> resolve_capacities(const ReplayOptions& options, int64_t block_bytes);

}  // namespace pagedkv::cli
