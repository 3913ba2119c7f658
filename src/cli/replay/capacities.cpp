#include "capacities.h"

#include <charconv>
#include <string>

#include "base/sizes.h"
#include "pagedkv/error.h"

namespace pagedkv::cli {
namespace {

constexpr int64_t kMaxTokenBytes = int64_t{1} << 40;  // So that the bytes of a block fit 64 bits.

Capacity from_blocks(const std::string& text) {
  if (text == "unbounded") return {};
  int64_t blocks = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, blocks).ptr != end || blocks < 1 || text[0] == '0') {
    throw InvalidArgument("--capacity-blocks has \"" + text +
                          "\"; give positive numbers or \"unbounded\", as in 1000,30000,unbounded");
  }
  return {.blocks = blocks, .bytes = {}};
}

Capacity from_memory(const std::string& text, int64_t block_bytes) {
  const int64_t bytes = parse_size(text).value_or(0);
  if (bytes < 1 || bytes > int64_t{1} << 62) {
    throw InvalidArgument("--memory has \"" + text +
                          "\"; give bytes, or sizes such as 8GiB,1.5TB (" + kSizeUnits + ")");
  }
  if (bytes < block_bytes) {
    throw InvalidArgument("--memory " + text + " is too little for one block, which takes " +
                          std::to_string(block_bytes) + " bytes; give more");
  }
  return {.blocks = bytes / block_bytes, .bytes = bytes};
}

}  // namespace

std::optional<TokenSize> resolve_token_size(const ReplayOptions& options) {
  if (options.memory.empty()) return std::nullopt;
  if (options.bytes_per_token) {
    const int64_t bytes = parse_size(*options.bytes_per_token).value_or(0);
    if (bytes < 1 || bytes > kMaxTokenBytes) {
      throw InvalidArgument("--bytes-per-token is \"" + *options.bytes_per_token +
                            "\"; give a size from 1 to 1TiB, such as 131072 or 128KiB");
    }
    return TokenSize{.bytes = bytes, .basis = "given by --bytes-per-token"};
  }
  if (options.model.empty()) {
    throw InvalidArgument("--memory requires --model config.json, or --bytes-per-token");
  }
  TokenSize size = size_from_model(options.model, options.format);
  if (size.bytes > kMaxTokenBytes) {
    throw InvalidArgument("--model: " + options.model + " makes a token take " +
                          std::to_string(size.bytes) + " bytes; give --bytes-per-token");
  }
  return size;
}

std::vector<Capacity> resolve_capacities(const ReplayOptions& options, int64_t block_bytes) {
  std::vector<Capacity> sizes;
  sizes.reserve(options.capacity_blocks.size() + options.memory.size());
  for (const std::string& text : options.capacity_blocks) sizes.push_back(from_blocks(text));
  for (const std::string& text : options.memory) sizes.push_back(from_memory(text, block_bytes));
  if (sizes.empty()) {
    throw InvalidArgument(
        "replay needs sizes; give --capacity-blocks 1000,10000, or --memory 8GiB,64GiB with"
        " --model config.json");
  }
  return sizes;
}

}  // namespace pagedkv::cli
