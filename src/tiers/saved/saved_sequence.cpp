#include "tiers/saved/saved_sequence.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/interrupt.h"
#include "platform/thread_pool.h"
#include "store/digest.h"
#include "tiers/identity.h"

namespace pagedkv {
namespace {

// The bytes that a thread moves at once: enough to be worth a system call, and few enough to stay
// in the CPU's cache.
constexpr int64_t kTaskBytes = 256 << 10;
// A loaded sequence must be able to grow without its length overflowing.
constexpr int64_t kMaxLength = kEndless / 2;

std::string held_name(size_t group) { return "groups." + std::to_string(group) + ".held"; }

int64_t count_of(const RangeSet& positions) {
  int64_t count = 0;
  for (const Range range : positions.ranges()) count += range.stop - range.start;
  return count;
}

Header header_for(const TransferContext& context, const Outline& outline) {
  Header header{context.identity, {}};
  header.metadata["kind"] = "sequence";
  header.metadata["length"] = std::to_string(outline.length);
  header.metadata["sinks"] = std::to_string(outline.visibility.sinks);
  header.metadata["recent"] = std::to_string(outline.visibility.recent);
  header.tensors = {{"scope", DType::kUInt8, {std::ssize(outline.scope)}},
                    {"tokens", DType::kInt64, {std::ssize(outline.tokens)}},
                    {"hidden", DType::kInt64, {std::ssize(outline.visibility.hidden.ranges()), 2}},
                    {"snapshots", DType::kInt64, {std::ssize(outline.snapshots)}}};
  add_bidirectional_tensor(header, outline.bidirectional);
  for (size_t group = 0; group < outline.held.size(); ++group) {
    const RangeSet& held = outline.held[group];
    header.tensors.push_back({held_name(group), DType::kInt64, {std::ssize(held.ranges()), 2}});
    add_layer_tensors(header, context.model(), group, count_of(held));
  }
  add_state_tensors(header, context.model(), std::ssize(outline.snapshots));
  return header;
}

void require_valid(bool condition, const std::string& what) {
  if (!condition) fail<BadRecord>("it is damaged: no sequence can have its ", what);
}

RangeSet read_ranges(const RecordReader& record, const std::string& name, int64_t length) {
  const std::vector<int64_t> bounds = record.read_integers(name, 2);
  require_valid(std::ranges::adjacent_find(bounds, std::greater_equal{}) == bounds.end() &&
                    (bounds.empty() || (bounds.front() >= 0 && bounds.back() <= length)),
                name);
  RangeSet ranges;
  for (size_t i = 0; i < bounds.size(); i += 2) ranges.append({bounds[i], bounds[i + 1]});
  return ranges;
}

/// Checks what the bookkeeping assumes of every sequence.
void check_outline(const Model& model, const Outline& outline) {
  const Visibility& visibility = outline.visibility;
  require_valid(visibility.recent >= 1 && (visibility.recent == kEndless
                                               ? visibility.sinks == 0
                                               : visibility.sinks + visibility.recent < kEndless),
                "slide");
  const int64_t ids = std::ssize(outline.tokens);
  require_valid(ids <= outline.length && whole_length(outline.bidirectional, ids) == ids, "tokens");
  require_valid(model.states.empty() || visibility.hidden.empty(), "hidden");
  const std::vector<int64_t>& snapshots = outline.snapshots;
  require_valid(std::ranges::adjacent_find(snapshots, std::greater_equal{}) == snapshots.end() &&
                    (snapshots.empty() || (!model.states.empty() && snapshots.front() >= 1 &&
                                           snapshots.back() == outline.length)),
                "snapshots");
  require_valid(model.states.empty() || outline.length == 0 || !snapshots.empty(), "snapshots");
  for (size_t group = 0; group < outline.held.size(); ++group) {
    const RangeSet& held = outline.held[group];
    const RangeSet in_view =
        RangeSet({0, outline.length})
            .without(visibility.hidden)
            .without(visibility.passed(outline.length, model.groups[group].window));
    require_valid(in_view.without(held).empty() &&
                      count_of(held.without(visibility.hidden)) == count_of(held),
                  held_name(group));
  }
}

Outline read_outline(const TransferContext& context, const RecordReader& record) {
  if (record.text("kind") != "sequence") {
    fail<BadRecord>("its kind is \"", record.text("kind").substr(0, 40),
                    "\"; load takes what save wrote, and a store finds its own records");
  }
  check_identity(record, context.identity);
  Outline outline;
  outline.length = record.number("length");
  require_valid(outline.length <= kMaxLength, "length");
  outline.visibility = {record.number("sinks"), record.number("recent"),
                        read_ranges(record, "hidden", outline.length)};
  outline.bidirectional = read_bidirectional(record, outline.length);
  outline.tokens = record.read_integers("tokens", 0);
  outline.snapshots = record.read_integers("snapshots", 0);
  const PlacedTensor& scope = record.tensor("scope");
  Buffer scratch;
  const auto letters = record.read(scope, 0, scope.shape[0], scratch);
  outline.scope.assign(reinterpret_cast<const char*>(letters.data()), letters.size());
  for (size_t group = 0; group < context.model().groups.size(); ++group) {
    outline.held.push_back(read_ranges(record, held_name(group), outline.length));
  }
  check_outline(context.model(), outline);
  record.expect(header_for(context, outline).tensors);
  return outline;
}

/// Calls `action(layer, row_spans, rows)` for every row of every layer, on the cache's threads.
template <class Action>
void for_all_rows(const TransferContext& context, const SequencePages& sequence,
                  const PendingLoad* load, const Action& action) {
  const Model& model = context.model();
  for (size_t group = 0; group < model.groups.size(); ++group) {
    std::vector<RowSpan> row_spans;
    int64_t rows = 0;
    for (const Range range : sequence.tables[group].held.ranges()) {
      append_row_spans(row_spans, sequence.tables[group], model.page_size, range, rows, load);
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
    run_tasks(context.executor, tasks, rows * token_bytes * std::ssize(layers), [&](int64_t task) {
      check_interrupt();
      const int64_t start = task % steps * step;
      action(layers[task / steps], row_spans, Range{start, std::min(start + step, rows)});
    });
  }
}

void write_sequence(const TransferContext& context, const SequencePages& sequence,
                    const Outline& outline, const std::filesystem::path& path) {
  NewFile file(path);
  RecordWriter record(header_for(context, outline), file);
  const auto write = [&](const std::string& name, const auto& items) {
    record.write(record.tensor(name), 0, bytes_of(items));
  };
  write("scope", outline.scope);
  write("tokens", outline.tokens);
  write("hidden", outline.visibility.hidden.ranges());
  write("snapshots", outline.snapshots);
  write_bidirectional(record, outline.bidirectional);
  for (size_t group = 0; group < outline.held.size(); ++group) {
    write(held_name(group), outline.held[group].ranges());
  }
  for_all_rows(context, sequence, nullptr,
               [&](size_t layer, std::span<const RowSpan> row_spans, Range rows) {
                 write_rows(context, record, layer, row_spans, rows);
               });
  for (int64_t row = 0; row < std::ssize(sequence.snapshots); ++row) {
    write_snapshot(context, record, row, *sequence.snapshots[row].page);
  }
  record.finish();
  file.commit();
}

/// Returns whether the shared pages hold what the record does.
bool fill(const TransferContext& context, const RecordReader& record, const PendingLoad& load) {
  const SequencePages& sequence = load.sequence();
  std::atomic<bool> same = true;
  for_all_rows(context, sequence, &load,
               [&](size_t layer, std::span<const RowSpan> row_spans, Range rows) {
                 if (!read_rows(context, record, layer, row_spans, rows, true)) same = false;
               });
  for (int64_t row = 0; row < std::ssize(sequence.snapshots); ++row) {
    const Page* page = sequence.snapshots[row].page.get();
    if (!read_snapshot(context, record, row, *page, !load.is_new(page))) same = false;
  }
  return same;
}

/// Leaves `result` empty if a shared page differs from the record.
void try_load(const TransferContext& context, const RecordReader& record, const Outline& outline,
              bool share, std::optional<SequencePages>& result) {
  ReleaseUnderLock<PendingLoad> load(context.mutex);
  std::unique_lock lock(context.mutex);
  load.emplace(context.manager, outline, share);
  const bool may_evict = load->may_evict();
  lock.unlock();
  if (may_evict) record.verify();
  if (!context.reserve(*load)) {
    lock.lock();
    fail<OutOfPages>("load: out of pages: the record needs ",
                     context.manager.pool().describe_shortage(load->missing()),
                     "; close sequences or raise memory");
  }
  if (!fill(context, record, *load)) return;
  lock.lock();
  result.emplace(load->finish());
}

}  // namespace

void save_sequence(const TransferContext& context, SequencePages& sequence,
                   const std::filesystem::path& path) {
  std::unique_lock lock(context.mutex);
  sequence.in_transfer = true;
  const Outline outline = outline_of(sequence);
  lock.unlock();
  write_sequence(context, sequence, outline, path);
}

void load_sequence(const TransferContext& context, const std::filesystem::path& path,
                   std::optional<SequencePages>& result) {
  const File file(path);
  naming_record("load: " + path.string(), [&] {
    const RecordReader record(file);
    const Outline outline = read_outline(context, record);
    // This cache may have computed other bits for the same ids. The sequence must have the
    // record's bits, so it then shares nothing.
    try_load(context, record, outline, true, result);
    if (!result) try_load(context, record, outline, false, result);
  });
}

}  // namespace pagedkv
