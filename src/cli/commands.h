// The subcommands, one file each. main.cpp parses their arguments and prints what they return.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "report.h"

namespace pagedkv::cli {

Report info();
Report inspect(const std::filesystem::path& file);
Report verify(const std::filesystem::path& path);

struct ReplayOptions {
  std::string trace = "-";
  std::vector<std::string> capacity_blocks;
  std::vector<std::string> memory;
  std::string model;
  std::string format;
  std::optional<std::string> bytes_per_token;
  std::optional<int64_t> block_size;
  std::optional<int64_t> page_size;
  std::string plot;
};

/// What does not fit a table goes into the report for `json`, and to standard error otherwise.
Report replay(const ReplayOptions& options, bool json);

}  // namespace pagedkv::cli
