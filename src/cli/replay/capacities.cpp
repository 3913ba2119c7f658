#include "capacities.h"

#include <charconv>
#include <string>

#include "base/sizes.h"
#include "model_config.h"
#include "pagedkv/cache.h"
#include "pagedkv/error.h"
#include "trace.h"

namespace pagedkv::cli {
namespace {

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

Capacity from_memory(const std::string& text, const std::vector<Layer>& layers) {
  const int64_t bytes = parse_size(text).value_or(0);
  if (bytes < 1 || bytes > int64_t{1} << 62) {
    throw InvalidArgument("--memory has \"" + text +
                          "\"; give bytes, or sizes such as 8GiB,1.5TB (" + kSizeUnits + ")");
  }
  try {
    const Cache cache(
        {.layers = layers, .memory = bytes, .page_size = kBlockTokens, .device = "external"});
    return {.blocks = cache.page_count(), .bytes = bytes};
  } catch (const InvalidArgument& error) {
    throw InvalidArgument("--memory " + text +
                          " with this model, in pages of 512 tokens: " + error.what());
  }
}

}  // namespace

std::vector<Capacity> resolve_capacities(const ReplayOptions& options) {
  std::vector<Capacity> sizes;
  sizes.reserve(options.capacity_blocks.size() + options.memory.size());
  for (const std::string& text : options.capacity_blocks) sizes.push_back(from_blocks(text));
  if (!options.memory.empty()) {
    const std::vector<Layer> layers = read_model_config(options.model, options.format);
    for (const std::string& text : options.memory) sizes.push_back(from_memory(text, layers));
  }
  if (sizes.empty()) {
    throw InvalidArgument(
        "replay needs sizes; give --capacity-blocks 1000,10000, or --memory 8GiB,64GiB with"
        " --model config.json");
  }
  return sizes;
}

}  // namespace pagedkv::cli
