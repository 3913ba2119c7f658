#include "cache/batch.h"

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <utility>

#include "base/check.h"

namespace pagedkv::detail {
namespace {

constexpr int64_t kMaxBatchTokens = std::numeric_limits<int32_t>::max();

/// Names a sequence in messages: "step: sequence 2 of the batch".
struct Member {
  std::string_view call;
  size_t index;
};

std::ostream& operator<<(std::ostream& out, const Member& member) {
  return out << member.call << ": sequence " << member.index << " of the batch";
}

inline SequencePages& pages_of(Member member, const CacheImpl& cache, const Sequence* sequence) {
  require(sequence != nullptr, member, " is null");
  SequenceImpl* impl = Access::impl(*sequence).get();
  require(impl == nullptr || impl->cache.get() == &cache, member,
          " belongs to another cache; step it there");
  if (impl == nullptr || !impl->pages) fail(member, " is closed; leave it out");
  require(impl->pages->pending == nullptr, member,
          " is in another open step; commit or abort that first");
  require(std::exchange(impl->last_batch, cache.batches) != cache.batches, member,
          " is named twice; give all its new tokens at once");
  return *impl->pages;
}

/// `total` counts the batch's tokens so far.
inline int64_t count_of(Member member, const Append& append, int64_t& total) {
  const int64_t ids = std::ssize(append.tokens);
  require(ids == 0 || append.count == 0 || append.count == ids, member, " has count ", append.count,
          " but ", ids, " token ids; give one of the two");
  const int64_t count = ids > 0 ? ids : append.count;
  require(count >= 1, member, " has ", count, " new tokens; give at least 1, or leave it out");
  require(count <= kMaxBatchTokens - total, member, " has ", count,
          " new tokens, which overflows the ", kMaxBatchTokens, " that a step can take");
  total += count;
  return count;
}

/// Checks the parents, and tells whether they are more than a chain.
bool branches(Member member, std::span<const int64_t> parents, int64_t count) {
  require(parents.empty() || std::ssize(parents) == count, member, " has ", parents.size(),
          " parents for ", count, " new tokens; give one for each");
  bool chain = true;
  for (int64_t i = 0; i < std::ssize(parents); ++i) {
    require(parents[i] >= -1 && parents[i] < i, member, " has parents[", i, "] = ", parents[i],
            "; a parent is an earlier index, or -1 for a root");
    chain = chain && parents[i] == i - 1;
  }
  return !chain;
}

/// Checks ranges of indexes into the new tokens of `pending`, and gives them as positions.
BidirectionalRanges resolve_ranges(Member member, const PendingAppend& pending,
                                   std::span<const Range> given) {
  BidirectionalRanges ranges;
  for (const Range range : given) {
    require(0 <= range.start && range.start <= range.stop && range.stop <= pending.count, member,
            " has the bidirectional range [", range.start, ", ", range.stop,
            "); start and stop count its new tokens, and must rise from 0 to ", pending.count);
    if (range.start < range.stop) ranges.push_back(range);
  }
  std::ranges::sort(ranges, {}, &Range::start);
  for (size_t i = 1; i < ranges.size(); ++i) {
    require(ranges[i - 1].stop <= ranges[i].start, member, " has the bidirectional ranges [",
            ranges[i - 1].start, ", ", ranges[i - 1].stop, ") and [", ranges[i].start, ", ",
            ranges[i].stop, "), which overlap; merge or shorten them");
  }
  // A token that is alone in its range is causal.
  std::erase_if(ranges, [](Range range) { return range.stop - range.start == 1; });
  const int64_t before = pending.sequence->length;
  for (Range& range : ranges) range = {before + range.start, before + range.stop};
  return ranges;
}

Accepted check_path(Member member, const PendingAppend& pending, std::span<const int64_t> path) {
  int64_t previous = -1;
  for (const int64_t token : path) {
    require(token >= 0 && token < pending.count, member, " accepts token ", token,
            ", but has only ", pending.count, " new ones");
    const int64_t parent = pending.parents.empty() ? token - 1 : pending.parents[token];
    require(parent == previous, member, " accepts token ", token, ", whose parent is ", parent,
            ", after ", previous, "; accept a path that starts at a root");
    previous = token;
  }
  const int64_t count = std::ssize(path);
  if (pending.snapshots.size() == 1 && count != 0 && count != pending.count) {
    fail<CannotRewind>(member, " accepts ", count, " of ", pending.count,
                       " tokens, where no recurrent state was set; use a per_token step");
  }
  const int64_t before = pending.sequence->length;
  if (const int64_t whole = whole_length(pending.bidirectional, before + count) - before;
      whole != count) {
    fail<CannotRewind>(member, " accepts ", count, " tokens, which ends inside the bidirectional",
                       " range that starts at ", whole, "; accept all of a range or none of it");
  }
  return {count, path};
}

}  // namespace

std::vector<PendingAppend> resolve_batch(std::string_view call, CacheImpl& cache,
                                         std::span<const Append> batch,
                                         const StepOptions& options) {
  require(!batch.empty(), call, ": the batch is empty; give at least one sequence");
  std::vector<PendingAppend> appends(batch.size());
  ++cache.batches;
  int64_t tokens = 0;
  for (size_t i = 0; i < batch.size(); ++i) {
    const Member member{call, i};
    PendingAppend& pending = appends[i];
    pending.sequence = &pages_of(member, cache, batch[i].sequence);
    pending.count = count_of(member, batch[i], tokens);
    if (!batch[i].bidirectional.empty()) {
      require(!cache.is_external(), member,
              " has bidirectional ranges, which the page table of device \"external\" cannot"
              " express; leave them out");
      pending.bidirectional = resolve_ranges(member, pending, batch[i].bidirectional);
    }
    if (!branches(member, batch[i].parents, pending.count)) continue;
    require(pending.bidirectional.empty(), member,
            " has both bidirectional ranges and parents that branch; give them in separate steps");
    require(!cache.is_external(), member,
            " has parents that branch; device \"external\" cannot move the accepted tokens, so"
            " step a fork for each branch");
    require(cache.model.states.empty() || options.per_token, member,
            " has parents that branch, so each token has its own recurrent state; pass per_token");
    pending.parents.assign(batch[i].parents.begin(), batch[i].parents.end());
  }
  return appends;
}

std::vector<int64_t> most_pages(std::string_view call, CacheImpl& cache,
                                std::span<const Append> batch, const StepOptions& options) {
  if (batch.empty()) return {};
  const int64_t page_size = cache.model.page_size;
  ++cache.batches;
  int64_t tokens = 0;
  int64_t pages = 0;
  for (size_t i = 0; i < batch.size(); ++i) {
    if (!batch[i].parents.empty() || !batch[i].bidirectional.empty()) return {};
    const int64_t length = pages_of({call, i}, cache, batch[i].sequence).length;
    const int64_t last = length + count_of({call, i}, batch[i], tokens) - 1;
    pages += last / page_size - length / page_size + 1;
  }
  std::vector<int64_t> counts(cache.model.groups.size(), pages);
  if (!cache.model.states.empty()) counts.push_back(options.per_token ? tokens : std::ssize(batch));
  return counts;
}

std::vector<Accepted> resolve_accept(const StepImpl& step, std::span<const PendingAppend> batch,
                                     std::span<const Accept> accept) {
  std::unordered_map<const SequenceImpl*, std::span<const int64_t>> paths;
  for (const Accept& item : accept) {
    require(item.sequence != nullptr, "commit: accept names a null sequence");
    require(paths.emplace(Access::impl(*item.sequence).get(), item.indexes).second,
            "commit: accept names a sequence twice; give one path for each");
  }
  std::vector<Accepted> accepted(batch.size());
  for (size_t i = 0; i < batch.size(); ++i) {
    const Member member{"commit", i};
    if (const auto path = paths.extract(step.sequences[i].get())) {
      accepted[i] = check_path(member, batch[i], path.mapped());
    } else {
      require(batch[i].parents.empty(), member,
              " is a tree that branches; name the path that stays in accept");
      accepted[i].count = batch[i].count;
    }
  }
  require(paths.empty(), "commit: accept names a sequence that is not in this step");
  return accepted;
}

}  // namespace pagedkv::detail
