#include "tiers/prefixes/lookup.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/check.h"
#include "tiers/prefixes/stored_parts.h"

namespace pagedkv {
namespace {

using Kind = Part::Kind;

/// Each round picks the longest prefix that the stores claim to have, and fetches it. A part that
/// turns out to be gone or damaged is left out of the next round.
class Lookup {
 public:
  Lookup(const TransferContext& context, StoreSet& stores, const LookupRequest& request,
         const SequencePages& hit)
      : context_(context),
        model_(context.model()),
        request_(request),
        // A record that reaches past the longest hit can still serve it.
        prompt_(request.prompt.first(
            std::min(std::ssize(request.prompt), round_up(request.longest, kBlockTokens)))),
        stored_(context, stores, request.call_store,
                PrefixKeys(context.identity, request.scope, {prompt_.begin(), prompt_.end()},
                           hit.bidirectional)),
        have_(hit.length),
        resident_(have_ - have_ % model_.page_size),
        longest_(request.longest) {}

  void run(std::optional<SequencePages>& hit, std::optional<PendingLoad>& load) {
    shrink_to_memory();
    if (longest_ <= have_) return;
    probe_blocks();
    if (stored_.has({Kind::kRangesMarker, 0}) && find_ranges()) probe_blocks();
    for (int64_t length = choose(); length > have_; length = choose()) {
      const bool filled = try_length(length, load);
      const std::scoped_lock lock(context_.mutex);
      if (filled && load) hit.emplace(load->finish());
      load.reset();
      if (filled) return;
    }
  }

 private:
  /// Returns whether `holder` then has a whole hit of `length`.
  bool try_length(int64_t length, std::optional<PendingLoad>& holder) {
    const Outline outline = outline_for(length);
    std::unique_lock lock(context_.mutex);
    PendingLoad& load = holder.emplace(context_.manager, outline, true);
    const bool may_evict = load.may_evict();
    lock.unlock();
    if (may_evict && !verify(parts_up_to(length))) return false;
    if (!context_.reserve(load)) {
      longest_ = length - (model_.states.empty() ? (length - 1) % model_.page_size + 1 : 1);
      return false;
    }
    const std::optional<std::vector<Part>> parts = parts_for(load);
    if (!parts) longest_ = block_start(length - 1);
    return parts && fill(load, *parts);
  }

  /// The first position that a hit of `length` takes from the stores.
  [[nodiscard]] int64_t first_fetched(size_t group, int64_t length) const {
    return std::max(resident_, context_.manager.index().first_needed(group, length));
  }

  void shrink_to_memory() {
    const std::scoped_lock lock(context_.mutex);
    const auto fits = [&](int64_t length) {
      std::vector<int64_t> counts;
      counts.reserve(model_.groups.size());
      for (size_t group = 0; group < model_.groups.size(); ++group) {
        counts.push_back(ceil_div(length, model_.page_size) -
                         first_fetched(group, length) / model_.page_size);
      }
      if (!model_.states.empty()) counts.push_back(1);
      return request_.fits(counts);
    };
    if (fits(longest_)) return;
    for (int64_t low = have_; low < longest_;) {
      const int64_t middle = longest_ - (longest_ - low) / 2;
      if (fits(middle)) {
        low = middle;
      } else {
        longest_ = middle - 1;
      }
    }
  }

  void probe_blocks() {
    std::vector<Part> parts = {{Kind::kRangesMarker, 0}};
    for (int64_t start = block_start(resident_); start < longest_; start += kBlockTokens) {
      if (!model_.states.empty()) parts.push_back({Kind::kMarker, start});
      if (start + kBlockTokens > std::ssize(prompt_)) break;
      for (size_t group = 0; group < model_.groups.size(); ++group) {
        parts.push_back(whole_block(group, start));
      }
    }
    stored_.probe(std::move(parts));
  }

  /// A prompt does not say which of its tokens are bidirectional, so this looks for the longest
  /// list of ranges that was stored for its ids. Returns whether one reaches past the caller's hit.
  bool find_ranges() {
    const int64_t end = std::ssize(prompt_);
    std::vector<Part> markers;
    for (int64_t start = block_start(end - 1); start >= block_start(have_); start -= kBlockTokens) {
      markers.push_back({Kind::kRangesMarker, start});
    }
    stored_.probe(markers);
    for (const Part& marker : markers) {
      if (!stored_.has(marker)) continue;
      std::vector<Part> lists;
      for (int64_t stop = std::min(marker.stop + kBlockTokens, end);
           stop > std::max(marker.stop, have_); --stop) {
        lists.push_back({Kind::kRanges, stop});
      }
      stored_.probe(lists);
      for (const Part& list : lists) {
        if (stored_.has(list) && fetch_ranges(list)) return true;
      }
    }
    return false;
  }

  bool fetch_ranges(const Part& list) {
    BidirectionalRanges ranges;
    const auto read = [&](const Part&, const RecordReader& record) {
      ranges = read_bidirectional(record, list.stop);
    };
    if (!stored_.fetch({&list, 1}, read)) return false;
    stored_.set_ranges(std::move(ranges));
    return true;
  }

  /// Whether the stores have the whole blocks before `start` that a hit of `length` needs.
  bool has_blocks(int64_t start, int64_t length) {
    if (gap_ && gap_->stop <= start && gap_->stop > first_fetched(gap_->group, length))
      return false;
    for (size_t group = 0; group < model_.groups.size(); ++group) {
      for (int64_t at = start; at > first_fetched(group, length); at -= kBlockTokens) {
        const Part block = whole_block(group, at - kBlockTokens);
        if (stored_.has(block)) continue;
        gap_ = block;
        return false;
      }
    }
    return true;
  }

  /// Whether a hit may end in the block from `start` on. This asks no store.
  bool worth_searching(int64_t start) {
    const bool near_records = model_.states.empty()
                                  ? start <= have_ || stored_.has(whole_block(0, start)) ||
                                        stored_.has(whole_block(0, start - kBlockTokens))
                                  : stored_.has({Kind::kMarker, start});
    return near_records && has_blocks(start, start + kBlockTokens);
  }

  /// The longest hit that ends in the block from `start` on, or 0.
  int64_t search_block(int64_t start) {
    const int64_t shortest = std::max(start, have_) + 1;
    const int64_t end = std::min(start + kBlockTokens, std::ssize(prompt_));
    std::vector<Part> parts;
    for (int64_t stop = shortest; stop <= end; ++stop) {
      if (!model_.states.empty() && stop <= longest_) parts.push_back({Kind::kStates, stop});
      for (size_t group = 0; group < model_.groups.size(); ++group) {
        if (!stored_.has(whole_block(group, start))) parts.push_back({Kind::kBlock, stop, group});
      }
    }
    stored_.probe(std::move(parts));
    int64_t length = std::min(end, longest_);
    for (size_t group = 0; group < model_.groups.size(); ++group) {
      length = std::min(length, stored_.longest_in_block(group, start).value_or(Part{}).stop);
    }
    length = whole_length(stored_.ranges(), length);
    while (length >= shortest && !model_.states.empty() && !stored_.has({Kind::kStates, length})) {
      length = whole_length(stored_.ranges(), length - 1);
    }
    return length >= shortest && has_blocks(start, length) ? length : 0;
  }

  int64_t choose() {
    if (longest_ <= have_) return 0;
    for (int64_t start = block_start(longest_ - 1); start >= block_start(have_);
         start -= kBlockTokens) {
      const int64_t length = worth_searching(start) ? search_block(start) : 0;
      if (length > 0) return length;
    }
    return 0;
  }

  [[nodiscard]] Outline outline_for(int64_t length) const {
    Outline outline;
    outline.scope = request_.scope;
    outline.tokens.assign(prompt_.begin(), prompt_.begin() + length);
    outline.length = length;
    const std::span<const Range> ranges = ranges_before(stored_.ranges(), length);
    outline.bidirectional.assign(ranges.begin(), ranges.end());
    for (size_t group = 0; group < model_.groups.size(); ++group) {
      // The block in which a window starts is loaded whole, so that it can be stored again once
      // the sequence has added tokens to it.
      const int64_t first = context_.manager.index().first_needed(group, length);
      const int64_t earlier = std::max(block_start(first), resident_);
      outline.held.emplace_back(Range{first < resident_ ? first : earlier, length});
    }
    if (!model_.states.empty()) outline.snapshots = {length};
    return outline;
  }

  /// The rows of a block's record that `load` holds.
  [[nodiscard]] std::vector<RowSpan> row_spans_for(const PendingLoad& load, size_t group,
                                                   int64_t start) const {
    const GroupTable& table = load.sequence().tables[group];
    const Range held = table.held.ranges().front();
    const Range rows{std::max(start, held.start), std::min(start + kBlockTokens, held.stop)};
    std::vector<RowSpan> row_spans;
    append_row_spans(row_spans, table, model_.page_size, rows, rows.start - start, &load);
    return row_spans;
  }

  /// The parts that fill the new pages, unless a page needs one that no store has.
  [[nodiscard]] std::optional<std::vector<Part>> parts_for(const PendingLoad& load) const {
    const SequencePages& sequence = load.sequence();
    std::vector<Part> parts;
    for (size_t group = 0; group < model_.groups.size(); ++group) {
      const int64_t first = sequence.tables[group].held.ranges().front().start;
      for (int64_t start = block_start(first); start < sequence.length; start += kBlockTokens) {
        if (std::ranges::all_of(row_spans_for(load, group, start), &RowSpan::present)) continue;
        const std::optional<Part> part = stored_.longest_in_block(group, start);
        if (!part || part->stop < std::min(start + kBlockTokens, sequence.length)) {
          return std::nullopt;
        }
        parts.push_back(*part);
      }
    }
    if (!sequence.snapshots.empty() && load.is_new(sequence.snapshots[0].page.get())) {
      parts.push_back({Kind::kStates, sequence.length});
    }
    return parts;
  }

  /// The known parts that a hit of `length` may take.
  [[nodiscard]] std::vector<Part> parts_up_to(int64_t length) const {
    std::vector<Part> parts;
    for (size_t group = 0; group < model_.groups.size(); ++group) {
      for (int64_t start = block_start(first_fetched(group, length)); start < length;
           start += kBlockTokens) {
        if (const auto part = stored_.longest_in_block(group, start)) parts.push_back(*part);
      }
    }
    if (stored_.has({Kind::kStates, length})) parts.push_back({Kind::kStates, length});
    return parts;
  }

  /// Checks the parts, and takes nothing from them.
  bool verify(std::span<const Part> parts) {
    return stored_.fetch(parts, [](const Part&, const RecordReader& record) { record.verify(); });
  }

  bool fill(const PendingLoad& load, std::span<const Part> parts) {
    return stored_.fetch(parts, [&](const Part& part, const RecordReader& record) {
      if (part.kind == Kind::kStates) {
        read_snapshot(context_, record, 0, *load.sequence().snapshots[0].page, false);
        return;
      }
      const Range rows = part.rows();
      const std::vector<RowSpan> row_spans = row_spans_for(load, part.group, rows.start);
      for (const size_t layer : layers_of(model_, part.group)) {
        read_rows(context_, record, layer, row_spans, {0, rows.stop - rows.start}, false);
      }
    });
  }

  const TransferContext& context_;
  const Model& model_;
  const LookupRequest& request_;
  const std::span<const Token> prompt_;
  StoredParts stored_;
  const int64_t have_;      // The length of the hit that the caller has.
  const int64_t resident_;  // Where the caller's whole pages end.
  int64_t longest_;
  // The block that was last found missing. It rules out each hit past it without another search.
  std::optional<Part> gap_;
};

}  // namespace

void look_up(const TransferContext& context, StoreSet& stores, const LookupRequest& request,
             std::optional<SequencePages>& hit, std::optional<PendingLoad>& load) {
  if (hit && hit->length < request.longest) Lookup(context, stores, request, *hit).run(hit, load);
}

}  // namespace pagedkv
