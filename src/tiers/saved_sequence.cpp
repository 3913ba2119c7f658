#include "tiers/saved_sequence.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "platform/thread_pool.h"
#include "store/digest.h"
#include "tiers/identity.h"

namespace pagedkv {
namespace {

// What a thread moves at once: enough to pay for a system call, and still in its cache.
constexpr int64_t kTaskBytes = 256 << 10;
// Leaves room to go on.
constexpr int64_t kMaxLength = kEndless / 2;

std::string held_name(size_t group) { return "groups." + std::to_string(group) + ".held"; }

int64_t count_of(const RangeSet& positions) {
  int64_t count = 0;
  for (const Range range : positions.ranges()) count += range.stop - range.start;
  return count;
}

Header header_for(const Site& site, const Outline& outline) {
  Header header{site.identity, {}};
  header.metadata["kind"] = "sequence";
  header.metadata["length"] = std::to_string(outline.length);
  header.metadata["sinks"] = std::to_string(outline.visibility.sinks);
  header.metadata["recent"] = std::to_string(outline.visibility.recent);
  header.tensors = {{"scope", DType::kUInt8, {std::ssize(outline.scope)}},
                    {"tokens", DType::kInt64, {std::ssize(outline.tokens)}},
                    {"hidden", DType::kInt64, {std::ssize(outline.visibility.hidden.ranges()), 2}},
                    {"snapshots", DType::kInt64, {std::ssize(outline.snapshots)}}};
  for (size_t group = 0; group < outline.held.size(); ++group) {
    const RangeSet& held = outline.held[group];
    header.tensors.push_back({held_name(group), DType::kInt64, {std::ssize(held.ranges()), 2}});
    add_layer_tensors(header, site.model(), group, count_of(held));
  }
  add_state_tensors(header, site.model(), std::ssize(outline.snapshots));
  return header;
}

void possible(bool condition, const std::string& what) {
  if (!condition) fail<BadRecord>("it is damaged: no sequence can have its ", what);
}

RangeSet read_ranges(const RecordReader& record, const std::string& name, int64_t length) {
  const std::vector<int64_t> bounds = record.read_integers(name, 2);
  possible(std::ranges::adjacent_find(bounds, std::greater_equal{}) == bounds.end() &&
               (bounds.empty() || (bounds.front() >= 0 && bounds.back() <= length)),
           name);
  RangeSet ranges;
  for (size_t i = 0; i < bounds.size(); i += 2) ranges.append({bounds[i], bounds[i + 1]});
  return ranges;
}

/// Checks what the books take for granted of every sequence.
void check_outline(const Model& model, const Outline& outline) {
  const Visibility& visibility = outline.visibility;
  possible(visibility.recent >= 1 &&
               (visibility.recent == kEndless ? visibility.sinks == 0
                                              : visibility.sinks + visibility.recent < kEndless),
           "slide");
  possible(std::ssize(outline.tokens) <= outline.length, "tokens");
  possible(model.states.empty() || visibility.hidden.empty(), "hidden");
  const std::vector<int64_t>& snapshots = outline.snapshots;
  possible(std::ranges::adjacent_find(snapshots, std::greater_equal{}) == snapshots.end() &&
               (snapshots.empty() || (!model.states.empty() && snapshots.front() >= 1 &&
                                      snapshots.back() == outline.length)),
           "snapshots");
  possible(model.states.empty() || outline.length == 0 || !snapshots.empty(), "snapshots");
  for (size_t group = 0; group < outline.held.size(); ++group) {
    const RangeSet& held = outline.held[group];
    const RangeSet in_view =
        RangeSet({0, outline.length})
            .without(visibility.hidden)
            .without(visibility.passed(outline.length, model.groups[group].window));
    possible(in_view.without(held).empty() &&
                 count_of(held.without(visibility.hidden)) == count_of(held),
             held_name(group));
  }
}

Outline read_outline(const Site& site, const RecordReader& record) {
  if (record.text("kind") != "sequence") {
    fail<BadRecord>("its kind is \"", record.text("kind").substr(0, 40),
                    "\"; load takes what save wrote, and a store finds its own records");
  }
  check_identity(record, site.identity);
  Outline outline;
  outline.length = record.number("length");
  possible(outline.length <= kMaxLength, "length");
  outline.visibility = {record.number("sinks"), record.number("recent"),
                        read_ranges(record, "hidden", outline.length)};
  outline.tokens = record.read_integers("tokens", 0);
  outline.snapshots = record.read_integers("snapshots", 0);
  const PlacedTensor& scope = record.tensor("scope");
  Buffer scratch;
  const auto letters = record.read(scope, 0, scope.shape[0], scratch);
  outline.scope.assign(reinterpret_cast<const char*>(letters.data()), letters.size());
  for (size_t group = 0; group < site.model().groups.size(); ++group) {
    outline.held.push_back(read_ranges(record, held_name(group), outline.length));
  }
  check_outline(site.model(), outline);
  record.expect(header_for(site, outline).tensors);
  return outline;
}

/// Calls `action(layer, runs, rows)` for every row of every layer, on the cache's threads.
template <class Action>
void for_all_rows(const Site& site, const History& history, const Arrival* arrival,
                  const Action& action) {
  const Model& model = site.model();
  for (size_t group = 0; group < model.groups.size(); ++group) {
    std::vector<Run> runs;
    int64_t rows = 0;
    for (const Range range : history.tables[group].held.ranges()) {
      append_runs(runs, history.tables[group], model.page_size, range, rows, arrival);
      rows += range.stop - range.start;
    }
    const std::vector<size_t> layers = layers_of(model, group);
    int64_t token_bytes = 1;
    for (const size_t index : layers) {
      const LayerSpec& layer = model.layers[index];
      token_bytes = std::max(token_bytes, layer.kv_heads * layer.head_bytes / model.page_size);
    }
    const int64_t step = round_up(ceil_div(kTaskBytes, token_bytes), kPieceTokens);
    const int64_t steps = ceil_div(rows, step);
    const int64_t tasks = steps * std::ssize(layers);
    run_tasks(site.executor, tasks, rows * token_bytes * std::ssize(layers), [&](int64_t task) {
      const int64_t start = task % steps * step;
      action(layers[task / steps], runs, Range{start, std::min(start + step, rows)});
    });
  }
}

void write_sequence(const Site& site, const History& history, const Outline& outline,
                    const std::filesystem::path& path) {
  NewFile file(path);
  RecordWriter record(header_for(site, outline), file);
  const auto write = [&](const std::string& name, const auto& items) {
    record.write(record.tensor(name), 0, bytes_of(items));
  };
  write("scope", outline.scope);
  write("tokens", outline.tokens);
  write("hidden", outline.visibility.hidden.ranges());
  write("snapshots", outline.snapshots);
  for (size_t group = 0; group < outline.held.size(); ++group) {
    write(held_name(group), outline.held[group].ranges());
  }
  for_all_rows(site, history, nullptr, [&](size_t layer, std::span<const Run> runs, Range rows) {
    write_rows(site, record, layer, runs, rows);
  });
  for (int64_t row = 0; row < std::ssize(history.snapshots); ++row) {
    write_snapshot(site, record, row, *history.snapshots[row].page);
  }
  record.finish();
  file.commit();
}

/// Returns whether the shared pages hold what the record does.
bool fill(const Site& site, const RecordReader& record, const Arrival& arrival) {
  const History& history = arrival.history();
  std::atomic<bool> same = true;
  for_all_rows(site, history, &arrival, [&](size_t layer, std::span<const Run> runs, Range rows) {
    if (!read_rows(site, record, layer, runs, rows, true)) same = false;
  });
  for (int64_t row = 0; row < std::ssize(history.snapshots); ++row) {
    const Page* page = history.snapshots[row].page;
    if (!read_snapshot(site, record, row, *page, !arrival.is_new(page))) same = false;
  }
  return same;
}

std::optional<History> arrive(const Site& site, const RecordReader& record, const Outline& outline,
                              bool share) {
  std::optional<ScopedArrival> arrival;
  std::unique_lock lock(site.mutex);
  arrival.emplace(site, outline, share);
  const Pool& pool = site.books.pool();
  const bool may_evict = arrival->may_evict(pool);
  lock.unlock();
  if (may_evict) record.verify();
  if (!site.reserve(*arrival)) {
    lock.lock();
    fail<OutOfPages>("load: out of pages: the record needs ", arrival->missing_bytes(),
                     " more bytes, and live sequences hold ", pool.used_bytes(), " of ",
                     pool.capacity(), "; close sequences or raise memory");
  }
  if (!fill(site, record, *arrival)) return std::nullopt;
  lock.lock();
  return arrival->finish();
}

}  // namespace

void save_sequence(const Site& site, History history, const std::filesystem::path& path) {
  struct Holder {
    ~Holder() {
      const std::scoped_lock lock(site.mutex);
      let_go(site.books, history);
    }
    const Site& site;
    History& history;
  } const holder{site, history};
  std::unique_lock lock(site.mutex);
  const Outline outline = outline_of(history);
  lock.unlock();
  write_sequence(site, history, outline, path);
}

History load_sequence(const Site& site, const std::filesystem::path& path) {
  const File file(path);
  return naming_record("load: " + path.string(), [&] {
    const RecordReader record(file);
    const Outline outline = read_outline(site, record);
    // The same ids may have been computed to other bits here. The record's are the ones promised.
    std::optional<History> history = arrive(site, record, outline, true);
    if (!history) history = arrive(site, record, outline, false);
    return std::move(*history);
  });
}

}  // namespace pagedkv
