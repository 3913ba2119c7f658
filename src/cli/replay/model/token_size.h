#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace pagedkv::cli {

/// What one token takes in a cache.
struct TokenSize {
  int64_t bytes = 0;
  std::string basis;                    // How `bytes` came about.
  std::vector<std::string> warnings{};  // What had to be assumed.
};

/// From a Transformers config.json or the folder that holds one. Windowed and chunked layers count
/// in full, since reuse keeps the pages that have left a window. An empty `format` means the
/// model's own dtype. Errors: InvalidArgument, also for a model that it cannot size; IoError.
TokenSize size_from_model(const std::string& path, const std::string& format);

}  // namespace pagedkv::cli
