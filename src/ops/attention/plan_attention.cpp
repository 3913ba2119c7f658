// Turns an engine's block tables and its rule of visibility into a plan.
#include <algorithm>
#include <cstdint>
#include <limits>
#include <list>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "base/check.h"
#include "ops/attention/plan_impl.h"
#include "plan/builder.h"
#include "plan/query_group.h"

namespace pagedkv::ops {
namespace {

constexpr std::string_view kPlanCall = "plan_attention";
// Plans count tokens, and the slots of a block, in 32 bits.
constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max();

/// Gives the tensors of one call where the host can read them.
class HostIndexes {
 public:
  /// `gpu` is the one that `stream` belongs to, if that is known.
  HostIndexes(std::string_view call, Stream stream, std::optional<Device> gpu = {})
      : call_(call), stream_(stream), gpu_(gpu) {}

  [[nodiscard]] std::string_view call() const { return call_; }

  /// The result lasts as long as this object.
  Indexes operator()(const char* name, const TensorView& view, size_t rank,
                     std::string_view meaning) {
    const Argument argument{call_, name};
    const Indexes checked(argument, view, rank, meaning);
    if (!is_gpu(argument, view.device)) return checked;
    if (gpu_) {
      require(view.device == *gpu_, argument, " is on ", view.device, ", but the call runs on ",
              *gpu_, "; move it there, or to the host");
    }
    gpu_ = view.device;
    cuda::begin_operator(call_, view.device.index);
    return {argument, cuda::download(call_, view, copies_.emplace_back(), stream_), rank, meaning};
  }

 private:
  std::string_view call_;
  Stream stream_;
  std::optional<Device> gpu_;
  std::list<std::vector<std::byte>> copies_;
};

/// The keys that each query sees.
class Sight {
 public:
  Sight(const PlanOptions& options, const std::optional<VisibleRanges>& visible, int64_t tokens,
        HostIndexes& host_indexes)
      : causal_(options.causal),
        window_(std::min(options.window.value_or(kEndless), kEndless)),
        chunk_(options.chunk) {
    check_at_least({kPlanCall, "window"}, window_, 1);
    check_at_least({kPlanCall, "chunk"}, chunk_.value_or(1), 1);
    if (!visible) return;
    require(!options.window && !options.chunk, kPlanCall, ": visible takes the place of window ",
            "and chunk; leave them out, and narrow the ranges instead");
    const Indexes starts = host_indexes("visible starts", visible->starts, 1, "[tokens + 1]");
    require(starts.size() == tokens + 1, starts.argument(), " has ", starts.size(), " entries for ",
            tokens, " tokens; pass one more than there are tokens");
    starts_ = read_cumulative(starts, tokens);
    // An empty list has no second dimension.
    if (starts_.back() == 0 && visible->ranges.shape[0] == 0) return;
    const Indexes& ranges =
        ranges_.emplace(host_indexes("visible ranges", visible->ranges, 2, "[ranges, 2]"));
    require(ranges.size(1) == 2, ranges.argument(), " has shape ", shape_of(visible->ranges),
            "; pass it as [ranges, 2]");
    require(starts_.back() <= ranges.size(), starts.argument(), "[", tokens, "] is ",
            starts_.back(), ", but there are ", ranges.size(), " ranges");
  }

  /// For `token` of the batch, which stands at `position` among the `length` keys of its request.
  [[nodiscard]] RangeSet keys(int64_t token, int64_t position, int64_t length) const {
    return starts_.empty() ? RangeSet(by_rule(position, length)) : as_listed(token, length);
  }

 private:
  [[nodiscard]] Range by_rule(int64_t position, int64_t length) const {
    Range keys{std::max<int64_t>(position - window_ + 1, 0),
               std::min(position + (causal_ ? 1 : window_), length)};
    if (chunk_) {
      if (position < 0) return {0, 0};
      const int64_t start = position - position % *chunk_;
      keys = {std::max(keys.start, start), start + std::min(keys.stop - start, *chunk_)};
    }
    return keys;
  }

  [[nodiscard]] RangeSet as_listed(int64_t token, int64_t length) const {
    RangeSet keys;
    int64_t least = 0;
    for (int64_t i = starts_[token]; ranges_ && i < starts_[token + 1]; ++i) {
      const Range range{(*ranges_)(i, 0), (*ranges_)(i, 1)};
      require(least <= range.start && range.start <= range.stop && range.stop <= length,
              ranges_->argument(), "[", i, "] is [", range.start, ", ", range.stop,
              "]; start and stop must rise from ", least, " to ", length,
              ", since a token's ranges rise and end within the keys of its request");
      keys.append(range);
      least = range.stop;
    }
    return keys;
  }

  bool causal_;
  int64_t window_;
  std::optional<int64_t> chunk_;
  std::vector<int64_t> starts_;  // Empty unless the ranges are listed.
  std::optional<Indexes> ranges_;
};

/// The tensors that describe a batch.
struct Tables {
  const TensorView& query_starts;
  const TensorView& kv_lengths;
  const TensorView& block_tables;
  const std::optional<VisibleRanges>& visible;
};

std::optional<PlanCapacity> capacity_of(const PlanOptions& options, int64_t block_size) {
  if (!options.max_tokens && !options.max_blocks) return std::nullopt;
  require(options.max_tokens && options.max_blocks, kPlanCall,
          ": only one of max_tokens and max_blocks is given; give both");
  for (const auto& [name, most] : {std::pair("max_tokens", *options.max_tokens),
                                   std::pair("max_blocks", *options.max_blocks)}) {
    require(most >= 1 && most <= kMaxCount, kPlanCall, ": ", name, " is ", most,
            "; it must be from 1 to ", kMaxCount);
  }
  return PlanBuilder(block_size).capacity(*options.max_tokens, *options.max_blocks);
}

std::unique_ptr<detail::PlanImpl::Batch> plan_batch(const detail::PlanImpl& impl,
                                                    const Tables& given, HostIndexes host_indexes) {
  const auto& [query_starts, kv_lengths, block_tables, visible] = given;
  const int64_t block_size = impl.block_size;
  const Indexes starts = host_indexes("query_starts", query_starts, 1, "[requests + 1]");
  const Indexes lengths = host_indexes("kv_lengths", kv_lengths, 1, "[requests]");
  const int64_t requests = lengths.size();
  // An empty list has no second dimension.
  const size_t rank = requests == 0 && block_tables.rank == 1 ? 1 : 2;
  const Indexes tables = host_indexes("block_tables", block_tables, rank, "[requests, blocks]");
  require(starts.size() == requests + 1, starts.argument(), " has ", starts.size(), " entries for ",
          requests, " kv_lengths; pass one more than there are requests");
  require(tables.size() >= requests, tables.argument(), " has ", tables.size(), " rows for ",
          requests, " kv_lengths; pass a row for each");
  const std::vector<int64_t> firsts = read_cumulative(starts, requests);
  require(firsts.back() <= kMaxCount, starts.argument(), "[", requests, "] is ", firsts.back(),
          "; a plan has at most ", kMaxCount, " tokens, so split the batch");
  const int64_t max_tokens = impl.rule.max_tokens.value_or(kMaxCount);
  require(firsts.back() <= max_tokens, starts.argument(), "[", requests, "] is ", firsts.back(),
          ", but max_tokens is ", max_tokens, "; split the batch, or make a larger plan");
  const Sight sight(impl.rule, visible, firsts.back(), host_indexes);

  auto batch = std::make_unique<detail::PlanImpl::Batch>();
  int64_t blocks = 0;
  PlanBuilder builder(block_size);
  builder.reserve(requests, firsts.back());
  for (int64_t request = 0; request < requests; ++request) {
    const int64_t length = lengths(request);
    require(length >= 0 && length < kEndless && ceil_div(length, block_size) <= tables.size(1),
            lengths.argument(), "[", request, "] is ", length, ", but a row of block_tables has ",
            tables.size(1), " blocks of ", block_size, " tokens; pass from 0 to that many");
    blocks += ceil_div(length, block_size);
    const PageFinder block_at = [&](int64_t index) {
      const int64_t block = tables(request, index);
      require(block >= 0, tables.argument(), "[", request, ", ", index, "] is ", block,
              ", but a query sees keys in that block; pass 0 or more");
      if (block > batch->highest.block) batch->highest = {block, request, index};
      return block;
    };
    QueryGroup group;
    for (int64_t token = firsts[request]; token < firsts[request + 1]; ++token) {
      const int64_t position = length - (firsts[request + 1] - token);
      const RangeSet keys = sight.keys(token, position, length);
      if (!group.admits(keys)) builder.add(std::exchange(group, {}), block_at);
      group.add(position, keys);
    }
    builder.add(group, block_at);
  }
  if (!impl.capacity) {
    batch->plan = std::move(builder).finish();
    return batch;
  }
  const int64_t max_blocks = impl.rule.max_blocks.value_or(0);
  require(blocks <= max_blocks, lengths.argument(), " cover ", blocks,
          " blocks in all, but max_blocks is ", max_blocks,
          "; split the batch, or make a larger plan");
  batch->plan = std::move(builder).finish(impl.capacity->shared_tokens);
  const int64_t excess = std::ssize(batch->plan.spans) - impl.capacity->spans;
  require(excess <= 0, host_indexes.call(), ": visible cuts the blocks into more pieces than ",
          "max_blocks of ", max_blocks, " has room for; make a plan with ", max_blocks + excess);
  return batch;
}

}  // namespace

AttentionPlan plan_attention(const TensorView& query_starts, const TensorView& kv_lengths,
                             const TensorView& block_tables, int64_t block_size,
                             const PlanOptions& options) {
  require(block_size >= 1 && block_size <= kMaxCount, kPlanCall, ": block_size is ", block_size,
          "; it must be from 1 to ", kMaxCount);
  auto impl = std::make_shared<detail::PlanImpl>();
  impl->block_size = block_size;
  impl->rule = options;
  impl->rule.visible.reset();
  impl->has_visible = options.visible.has_value();
  impl->capacity = capacity_of(options, block_size);
  impl->replace(plan_batch(*impl, {query_starts, kv_lengths, block_tables, options.visible},
                           {kPlanCall, options.stream}),
                options.stream);
  return detail::PlanImpl::wrap(std::move(impl));
}

void AttentionPlan::refill(const TensorView& query_starts, const TensorView& kv_lengths,
                           const TensorView& block_tables, const RefillOptions& options) {
  constexpr std::string_view kCall = "refill";
  detail::PlanImpl& impl = detail::PlanImpl::of(kCall, *this);
  require(impl.capacity.has_value(), kCall,
          ": the plan has no capacity; give plan_attention max_tokens and max_blocks");
  require(options.visible.has_value() == impl.has_visible, kCall, ": the plan was made ",
          impl.has_visible ? "with visible; give it here too" : "without visible; leave it out");
  impl.replace(plan_batch(impl, {query_starts, kv_lengths, block_tables, options.visible},
                          {kCall, options.stream, impl.gpu()}),
               options.stream);
}

}  // namespace pagedkv::ops
