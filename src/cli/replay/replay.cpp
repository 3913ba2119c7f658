#include <chrono>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>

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

/// Replays the trace at every size in one pass, since a pipe can be read only once.
std::vector<ReplayCounts> play(const ReplayOptions& options, const std::vector<Capacity>& sizes) {
  TraceReader trace(options.trace);
  Request request;
  bool more = trace.next(request);
  if (!more) print_text(Fields{{"warning", "the trace has no requests"}}, std::cerr);
  std::vector<Player> players;
  players.reserve(sizes.size());
  for (const Capacity& size : sizes)
    players.emplace_back(size.blocks, options.page_size, request.by_block);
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

}  // namespace

Report replay(const ReplayOptions& options) {
  for (const std::string& input : {options.trace, options.model}) {
    if (std::error_code ignored; std::filesystem::equivalent(options.plot, input, ignored)) {
      throw InvalidArgument("--plot is " + options.plot + ", which is an input; name a new file");
    }
  }
  const std::vector<Capacity> sizes = resolve_capacities(options);
  const std::vector<ReplayCounts> results = play(options, sizes);
  List rows;
  std::vector<Point> points;
  for (size_t i = 0; i < sizes.size(); ++i) {
    rows.emplace_back(to_row(sizes[i], results[i]));
    points.push_back({sizes[i], share(results[i].hit_blocks, results[i].total_blocks)});
  }
  Report report{rows};
  if (options.plot.empty()) return report;
  std::ofstream file(options.plot);
  draw_curve(points, file);
  if (!file.flush()) {
    // The figures are still printed: a trace from a pipe cannot be replayed again.
    print_text(Fields{{"error", "cannot write the plot to " + options.plot + "; check its folder"}},
               std::cerr);
    report.exit_code = kFailure;
  }
  return report;
}

}  // namespace pagedkv::cli
