// A libFuzzer target for the readers of `pagedkv replay`: that of traces, or with --config, that of
// a model's config. An input may be refused, but nothing else may go wrong.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "cli/replay/model/token_size.h"
#include "cli/replay/player.h"
#include "cli/replay/trace.h"
#include "cli/terminal_text.h"
#include "pagedkv/error.h"

namespace pagedkv::cli {
namespace {

constexpr std::array kTraceSeeds = {
    "{\"input_length\": 20, \"hash_ids\": [0, 1]}\r\n{\"hash_ids\": [0, 2.0], \"a\": {\"b\": []}}",
    "\xef\xbb\xbf{\"tokens\": [1, 2, 3]}\n\n{\"tokens\": [1, 2, -4, 18446744073709551615]}\n",
};
constexpr std::array kConfigSeeds = {
    R"({"n_layer": 2, "n_head": 4, "n_embd": 64, "multi_query": true, "eps": NaN})",
    R"({"text_config": {"model_type": "gemma4_text", "per_layer_config": {"05": {"head_dim": 8}}}})",
    R"({"model_type": "glm_moe_dsa", "num_hidden_layers": 2, "index_topk_pattern": "FS"})",
    R"({"model_type": "minimax_m3_vl", "n_layer": 1,
        "sparse_attention_config": {"sparse_attention_freq": [1], "sparse_index_dim": 8}})",
    R"({"model_type": "llama", "num_hidden_layers": 2, "dtype": "bfloat16", "block_configs":
        [{"attention": {"no_op": true}}, {"attention": {"n_heads_in_group": 8}}]})",
};

bool reads_configs = false;

/// The readers take a path, so each input goes through this file.
struct InputFile {
  ~InputFile() { std::filesystem::remove(path); }
  std::string path =
      std::filesystem::temp_directory_path() / ("pagedkv-fuzz-" + std::to_string(getpid()));
};

void expect(bool holds) {
  if (!holds) std::abort();
}

void check_message(const std::exception& error) {
  const std::string shown = masked(error.what());
  expect(shown.size() < 1000 && shown.find('\x1b') == std::string::npos &&
         shown.find("\xc2\x9b") == std::string::npos);
}

void try_trace(const std::string& path) try {
  TraceReader trace(path, 16);
  std::optional<Player> player;
  for (Request request; trace.next(request);) {
    if (!player) player.emplace(4, 16, 4, request.by_block);
    player->play(request);
  }
  const ReplayCounts counts = player ? player->finish() : ReplayCounts();
  expect(counts.hit_blocks <= counts.total_blocks);
  expect(counts.unused_slots >= 0 && counts.unused_slots <= counts.held_slots);
} catch (const std::runtime_error& error) {
  expect(std::string_view(error.what()).starts_with(path + ", line "));
  check_message(error);
}

void try_config(const std::string& path) try {
  expect(size_from_model(path, "").bytes > 0);
} catch (const InvalidArgument& error) {
  check_message(error);
} catch (const std::runtime_error& error) {
  expect(std::string_view(error.what()).starts_with(path + ", line "));
}

}  // namespace
}  // namespace pagedkv::cli

/// Adds the seeds to the corpus, which is the last argument.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  using namespace pagedkv::cli;
  const std::span given(*arguments, *count);
  reads_configs = std::ranges::count(given, std::string_view("--config")) > 0;
  const std::filesystem::path corpus = given.back();
  if (!std::filesystem::is_directory(corpus)) return 0;
  using Seeds = std::span<const char* const>;
  int number = 0;
  for (const char* seed : reads_configs ? Seeds(kConfigSeeds) : Seeds(kTraceSeeds)) {
    std::ofstream(corpus / ("seed-" + std::to_string(++number))) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace pagedkv::cli;
  static const InputFile file;
  std::ofstream(file.path, std::ios::binary) << std::string_view(data, size);
  (reads_configs ? try_config : try_trace)(file.path);
  return 0;
}
