// vLLM's operators that copy whole blocks.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/cuda/operators.h"
#include "base/check.h"
#include "ops/arguments.h"
#include "ops/call_context.h"
#include "pagedkv/ops.h"

namespace pagedkv::ops {
namespace {

struct Pairs {
  IndexList list;
  std::vector<int64_t> sources{};  // These two are empty unless the list is on the host.
  std::vector<int64_t> destinations{};
};

constexpr std::string_view kMappingShape = "[pairs, 2] or [2 * pairs]";

size_t mapping_rank(const TensorView& block_mapping) { return block_mapping.rank == 1 ? 1 : 2; }

Pairs read_pairs(const Indexes& mapping, const TensorView& block_mapping) {
  const Argument argument = mapping.argument();
  const bool flat = block_mapping.rank == 1;
  require(flat ? mapping.size() % 2 == 0 : mapping.size(1) == 2, argument, " has shape ",
          shape_of(block_mapping), "; pass a source and a destination for each pair");
  Pairs pairs{mapping.list()};
  if (flat && mapping.size() > 0) {
    pairs.list.shape = {mapping.size() / 2, 2};
    pairs.list.strides = {2 * block_mapping.strides[0], block_mapping.strides[0]};
  }
  for (int64_t i = 0; mapping.on_host() && i < pairs.list.shape[0]; ++i) {
    pairs.sources.push_back(pairs.list(i, 0));
    pairs.destinations.push_back(pairs.list(i, 1));
  }
  if (const auto repeat = find_repeat(pairs.destinations)) {
    fail(argument, "[", repeat->second, "] has destination ", pairs.destinations[repeat->second],
         ", as has block_mapping[", repeat->first, "]; name each destination once");
  }
  return pairs;
}

Pairs read_pairs(CallContext& context, const TensorView& block_mapping) {
  return read_pairs(
      context.indexes("block_mapping", block_mapping, mapping_rank(block_mapping), kMappingShape),
      block_mapping);
}

/// Checks a tensor of blocks, and gives the bytes in one.
int64_t block_bytes(Argument argument, const TensorView& view) {
  check_view(argument, view);
  require(view.rank > 0, argument, " has no dimensions; pass it as [blocks, ...]");
  check_dense_from(argument, view, 1, "each block");
  int64_t bytes = size_of(view.dtype);
  for (size_t i = 1; i < view.rank; ++i) bytes = checked_mul(bytes, view.shape[i], "a block size");
  return bytes;
}

void check_blocks(Argument tensor, const TensorView& view, std::span<const int64_t> blocks,
                  const char* role) {
  for (size_t i = 0; i < blocks.size(); ++i) {
    require(blocks[i] >= 0 && blocks[i] < view.shape[0], tensor.call, ": block_mapping[", i,
            "] has ", role, " ", blocks[i], ", but ", tensor.name, " has ", view.shape[0],
            " blocks");
  }
}

/// Refuses pairs whose result would depend on their order. A source block is `bytes` long and
/// starts at `reads[i]`; a destination starts at `writes[i]`.
void check_order_free(std::string_view call, const Pairs& pairs, std::span<const int64_t> reads,
                      std::span<const int64_t> writes, int64_t bytes) {
  std::vector<std::pair<int64_t, size_t>> sorted;
  sorted.reserve(reads.size());
  for (size_t i = 0; i < reads.size(); ++i) sorted.emplace_back(reads[i], i);
  std::ranges::sort(sorted);
  for (size_t i = 0; i < writes.size(); ++i) {
    auto read = std::ranges::lower_bound(sorted, std::pair(writes[i] - bytes + 1, size_t{0}));
    for (; read != sorted.end() && read->first < writes[i] + bytes; ++read) {
      require(read->second == i && read->first == writes[i], call, ": block_mapping[", i,
              "] has destination ", pairs.destinations[i], ", which block_mapping[", read->second,
              "] reads as its source; make such copies in separate calls");
    }
  }
}

template <class Void>
RowLayout<Void> byte_rows(const BasicTensorView<Void>& view) {
  const int64_t stride = view.shape[0] > 1 ? view.strides[0] * size_of(view.dtype) : 0;
  return {view.data, DType::kUInt8, stride, 0, {0, 0, 1}};
}

/// The same elements, with the dimensions in the order in which they nest in memory.
TensorView in_memory_order(TensorView view) {
  std::vector<std::array<int64_t, 2>> axes(view.rank);
  for (size_t i = 0; i < view.rank; ++i) axes[i] = {view.strides[i], view.shape[i]};
  std::ranges::sort(axes, std::greater());
  for (size_t i = 0; i < view.rank; ++i) {
    view.strides[i] = axes[i][0];
    view.shape[i] = axes[i][1];
  }
  return view;
}

/// A tensor's memory as uint8 [blocks, bytes], with blocks that start `pitch` bytes apart.
template <class Void>
BasicTensorView<Void> cut_into_blocks(Argument argument, const BasicTensorView<Void>& view,
                                      int64_t pitch) {
  check_view(argument, view);
  const auto cut = [&](int64_t blocks, int64_t bytes) {
    return BasicTensorView<Void>(view.data, DType::kUInt8, {blocks, bytes}, {pitch, 1})
        .on(view.device);
  };
  const TensorView nested = in_memory_order(view);
  const int64_t size = size_of(view.dtype);
  const int64_t total = checked_mul(element_count(view), size, "a tensor size");
  const bool padded = total > 0 && view.rank > 0 && pitch % size == 0 &&
                      nested.strides[0] == pitch / size && total / nested.shape[0] < pitch;
  require(is_dense_from(nested, padded ? 1 : 0), argument, " has shape ", shape_of(view),
          " and strides ", Shape{{view.strides.data(), view.rank}},
          "; it must be dense, or have dense blocks that start block_size_in_bytes = ", pitch,
          " apart");
  return padded ? cut(nested.shape[0], total / nested.shape[0]) : cut(total / pitch, pitch);
}

struct NamedCache {
  std::string name;
  const MutableTensorView* view;
  intptr_t low = 0;  // The bytes that it spans.
  intptr_t high = 0;
};

/// Leaves one of each cache that is listed twice, as when layers share one. Refuses other overlaps.
std::vector<NamedCache> distinct(std::vector<NamedCache> caches) {
  std::ranges::sort(caches, {}, &NamedCache::low);
  std::vector<NamedCache> kept;
  for (NamedCache& cache : caches) {
    const auto is_twin = [&](const NamedCache& other) {
      if (other.high <= cache.low) return false;
      if (same_view(*other.view, *cache.view)) return true;
      require(!may_overlap(*other.view, *cache.view), "copy_blocks: ", cache.name, " overlaps ",
              other.name, "; give each its own memory");
      return false;
    };
    if (std::ranges::none_of(kept, is_twin)) kept.push_back(std::move(cache));
  }
  return kept;
}

void list_caches(const char* name, std::span<const MutableTensorView> views,
                 std::vector<NamedCache>& caches) {
  for (size_t i = 0; i < views.size(); ++i) {
    caches.push_back({std::string(name) + "[" + std::to_string(i) + "]", &views[i]});
  }
}

void copy_within(std::vector<NamedCache> caches, const TensorView& block_mapping,
                 const Options& options) {
  const std::string_view call = "copy_blocks";
  if (caches.empty()) {
    read_pairs({{call, "block_mapping"}, block_mapping, mapping_rank(block_mapping), kMappingShape},
               block_mapping);
    return;
  }
  const std::string first = caches.front().name;
  CallContext context(call, {first, *caches.front().view}, options);
  const Pairs pairs = read_pairs(context, block_mapping);
  const NamedCache* smallest = &caches.front();
  for (NamedCache& cache : caches) {
    const MutableTensorView& view = *cache.view;
    const int64_t bytes = block_bytes({call, cache.name}, view);
    context.check_data({{cache.name, view}}, {});
    const int64_t reach = bytes > 0 ? (view.shape[0] - 1) * byte_rows(view).block_stride : 0;
    cache.low = reinterpret_cast<intptr_t>(view.data) + std::min<int64_t>(reach, 0);
    cache.high = cache.low + std::abs(reach) + bytes;
    if (view.shape[0] < smallest->view->shape[0]) smallest = &cache;
  }
  check_blocks({call, smallest->name}, *smallest->view, pairs.sources, "source");
  check_blocks({call, smallest->name}, *smallest->view, pairs.destinations, "destination");
  check_order_free(call, pairs, pairs.sources, pairs.destinations, 1);

  const int64_t blocks = smallest->view->shape[0];
  Move move;
  for (const NamedCache& cache : distinct(std::move(caches))) {
    const TensorView source = *cache.view;
    move.parts.push_back({byte_rows(source),
                          byte_rows(*cache.view),
                          {1, 1, block_bytes({call, cache.name}, source)}});
  }
  for (size_t i = 0; i < pairs.sources.size(); ++i) {
    if (pairs.sources[i] == pairs.destinations[i]) continue;
    move.add({{pairs.sources[i], 0}, {pairs.destinations[i], 0}, 1});
  }
  context.run(std::move(move), PairRoute{pairs.list, blocks, blocks, true});
}

}  // namespace

void copy_blocks(std::span<const MutableTensorView> key_caches,
                 std::span<const MutableTensorView> value_caches, const TensorView& block_mapping,
                 const Options& options) {
  require(value_caches.empty() || key_caches.size() == value_caches.size(),
          "copy_blocks: key_caches has ", key_caches.size(), " tensors, but value_caches has ",
          value_caches.size(), "; pass one of each for every layer, or no value_caches for MLA");
  std::vector<NamedCache> caches;
  list_caches("key_caches", key_caches, caches);
  list_caches("value_caches", value_caches, caches);
  copy_within(std::move(caches), block_mapping, options);
}

void copy_blocks(std::span<const MutableTensorView> caches, const TensorView& block_mapping,
                 const Options& options) {
  std::vector<NamedCache> named;
  list_caches("caches", caches, named);
  copy_within(std::move(named), block_mapping, options);
}

void swap_blocks(const TensorView& src, const MutableTensorView& dst,
                 const TensorView& block_mapping, const Options& options) {
  const std::string_view call = "swap_blocks";
  const bool loading = src.device == Device();
  const bool across = loading != (dst.device == Device());
  CallContext context(
      call, {loading && across ? "dst" : "src", loading && across ? TensorView(dst) : src},
      options);
  const int64_t bytes = block_bytes({call, "src"}, src);
  const int64_t dst_bytes = block_bytes({call, "dst"}, dst);
  check_dtype({call, "dst"}, dst, src.dtype);
  require(bytes == dst_bytes, call, ": dst has blocks of ", dst_bytes, " bytes, but src of ", bytes,
          "; they must agree");
  const Pairs pairs = read_pairs(context, block_mapping);
  if (across) {
    check_writable({call, "dst"}, dst);
  } else {
    context.check_data({{"dst", dst}}, {});
  }
  const bool overlap = may_overlap(src, dst);
  const bool within = overlap && same_view(src, dst);
  require(!pairs.list.on_gpu || (!across && overlap == within), call, ": block_mapping is on ",
          block_mapping.device, ", but src and dst ", across ? "are not both" : "overlap",
          "; pass it on the host");
  check_blocks({call, "src"}, src, pairs.sources, "source");
  check_blocks({call, "dst"}, dst, pairs.destinations, "destination");
  if (bytes == 0) return;

  Move move{{{byte_rows(src), byte_rows(dst), {1, 1, bytes}}}};
  std::vector<int64_t> reads;
  std::vector<int64_t> writes;
  for (size_t i = 0; i < pairs.sources.size(); ++i) {
    reads.push_back(reinterpret_cast<intptr_t>(address(src, pairs.sources[i])));
    writes.push_back(reinterpret_cast<intptr_t>(address(dst, pairs.destinations[i])));
    if (reads[i] != writes[i]) move.add({{pairs.sources[i], 0}, {pairs.destinations[i], 0}, 1});
  }
  if (overlap) check_order_free(call, pairs, reads, writes, bytes);
  if (across && !move.runs.empty()) {
    // One kernel moves any number of pinned blocks, where the driver takes them one by one.
    const int gpu = context.device().index;
    void* pinned = cuda::pinned_address(loading ? src : TensorView(dst), gpu);
    if (pinned == nullptr) return cuda::run_transfer(call, move, gpu, options.stream);
    if (loading) {
      move.parts[0].from.data = pinned;
    } else {
      move.parts[0].to.data = pinned;
    }
  }
  context.run(std::move(move), PairRoute{pairs.list, src.shape[0], dst.shape[0], within});
}

void swap_blocks(const TensorView& src, const MutableTensorView& dst, int64_t block_size_in_bytes,
                 const TensorView& block_mapping, const Options& options) {
  const std::string_view call = "swap_blocks";
  check_at_least({call, "block_size_in_bytes"}, block_size_in_bytes, 1);
  const TensorView from = cut_into_blocks({call, "src"}, src, block_size_in_bytes);
  swap_blocks(from, cut_into_blocks({call, "dst"}, dst, block_size_in_bytes), block_mapping,
              options);
}

}  // namespace pagedkv::ops
