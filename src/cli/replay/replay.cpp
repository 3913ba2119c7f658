#include <chrono>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "../commands.h"
#include "../system.h"
#include "capacities.h"
#include "pagedkv/error.h"
#include "player.h"
#include "plot.h"
#include "trace.h"

namespace pagedkv::cli {
namespace {

/// Shows progress on one line of a terminal, and clears that line at the end.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (terminal_) std::cerr << kClearLine;
  }

  void count_request(const TraceReader& trace) {
    ++requests_;
    if (!terminal_ || Clock::now() < due_) return;
    due_ = Clock::now() + std::chrono::milliseconds(100);
    std::cerr << kClearLine << "replaying request " << requests_;
    if (const auto part = trace.progress()) std::cerr << " (" << std::lround(*part * 100) << "%)";
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr const char* kClearLine = "\r\x1b[K";

  bool terminal_ = is_terminal(stderr);
  int64_t requests_ = 0;
  Clock::time_point due_;
};

void tell(const char* label, const std::string& text) {
  print_text(Fields{{label, text}}, std::cerr);
}

/// Replays the trace at every size in one pass, since a pipe can be read only once.
std::vector<ReplayCounts> play(TraceReader& trace, const std::vector<Capacity>& sizes,
                               int64_t block_size, int64_t page_size) {
  Request request;
  bool more = trace.next(request);
  if (!more) tell("warning", "the trace has no requests");
  std::vector<Player> players;
  players.reserve(sizes.size());
  for (const Capacity& size : sizes) {
    players.emplace_back(size.blocks, block_size, page_size, request.by_block);
  }
  for (Progress progress; more; more = trace.next(request)) {
    progress.count_request(trace);
    for (Player& player : players) player.play(request);
  }
  std::vector<ReplayCounts> results;
  results.reserve(players.size());
  for (Player& player : players) results.push_back(player.finish());
  return results;
}

double share(int64_t part, int64_t whole) {
  if (whole == 0) return 0;
  return std::round(1e4 * static_cast<double>(part) / static_cast<double>(whole)) / 1e4;
}

Fields to_row(const Capacity& size, const ReplayCounts& counts) {
  Fields row{{"capacity_blocks", size.blocks ? Value(*size.blocks) : Value()},
             {"hit_blocks", counts.hit_blocks},
             {"total_blocks", counts.total_blocks},
             {"hit_rate", share(counts.hit_blocks, counts.total_blocks)},
             {"evicted_pages", counts.evicted_pages},
             {"unused_slots", counts.unused_slots},
             {"unused_share", share(counts.unused_slots, counts.held_slots)}};
  if (size.bytes) row.insert(row.begin(), {"memory_bytes", *size.bytes});
  return row;
}

/// The fields that say what every row rests on.
Fields describe_basis(const std::optional<TokenSize>& token, bool assumed_block_size, bool json) {
  Fields fields;
  if (token) fields.push_back({"bytes_per_token", token->bytes});
  if (assumed_block_size) fields.push_back({"assumed_block_size", kDefaultBlockSize});
  if (token && json) {
    fields.push_back({"bytes_per_token_basis", token->basis});
    fields.push_back({"model_warnings", List(token->warnings.begin(), token->warnings.end())});
  }
  return fields;
}

}  // namespace

Report replay(const ReplayOptions& options, bool json) {
  for (const std::string& input : {options.trace, options.model}) {
    if (std::error_code ignored; std::filesystem::equivalent(options.plot, input, ignored)) {
      throw InvalidArgument("--plot is " + options.plot + ", which is an input; name a new file");
    }
  }
  const int64_t block_size = options.block_size.value_or(kDefaultBlockSize);
  const int64_t page_size = options.page_size.value_or(block_size);
  if (block_size % page_size != 0) {
    throw InvalidArgument("--page-size is " + std::to_string(page_size) +
                          "; it must divide --block-size, which is " + std::to_string(block_size));
  }
  const std::optional<TokenSize> token = resolve_token_size(options);
  const std::vector<Capacity> sizes =
      resolve_capacities(options, token ? token->bytes * block_size : 0);
  if (token) {
    if (!json) tell("bytes_per_token", std::to_string(token->bytes) + " (" + token->basis + ")");
    for (const std::string& warning : token->warnings) tell("warning", warning);
  }

  TraceReader trace(options.trace, block_size);
  const std::vector<ReplayCounts> results = play(trace, sizes, block_size, page_size);
  const bool assumed = !options.block_size && !trace.settles_block_size();
  if (assumed) {
    // The ids of a trace of tokens mean the same at any block size, which is then only a unit.
    tell(trace.by_block() ? "warning" : "note", "the trace does not settle the block size, so " +
                                                    std::to_string(block_size) +
                                                    " tokens are assumed; --block-size sets it");
  }
  const Fields basis = describe_basis(token, assumed && trace.by_block(), json);
  List rows;
  std::vector<Point> points;
  for (size_t i = 0; i < sizes.size(); ++i) {
    Fields row = to_row(sizes[i], results[i]);
    row.insert(row.end(), basis.begin(), basis.end());
    rows.emplace_back(row);
    points.push_back({sizes[i], share(results[i].hit_blocks, results[i].total_blocks)});
  }
  Report report{rows};
  if (options.plot.empty()) return report;
  std::ofstream file(options.plot);
  draw_curve(points, block_size, file);
  if (!file.flush()) {
    // The figures are still printed: a trace from a pipe cannot be replayed again.
    tell("error", "cannot write the plot to " + options.plot + "; check its folder");
    report.exit_code = kFailure;
  }
  return report;
}

}  // namespace pagedkv::cli
