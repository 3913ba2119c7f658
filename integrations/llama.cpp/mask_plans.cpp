#include "mask_plans.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <span>

#include "cell_order.h"
#include "mask_ranges.h"

namespace pagedkv::llama {
namespace {

// A model has one mask for each kind of layer: full, windowed, cross.
constexpr size_t kMaxEntries = 4;

std::span<const std::byte> bytes_of(const ggml_tensor* tensor) {
  if (tensor == nullptr) return {};
  return {static_cast<const std::byte*>(tensor->data), ggml_nbytes(tensor)};
}

/// A prompt's mask has megabytes, which one thread should not compare while the others wait.
bool are_equal(std::span<const std::byte> a, std::span<const std::byte> b, Executor& executor) {
  constexpr size_t kTaskBytes = size_t{256} << 10;
  if (a.size() != b.size()) return false;
  if (a.size() <= kTaskBytes) return a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0;
  std::atomic<bool> equal = true;
  executor.parallel_for((a.size() + kTaskBytes - 1) / kTaskBytes, [&](size_t task) {
    const size_t start = task * kTaskBytes;
    if (std::memcmp(&a[start], &b[start], std::min(kTaskBytes, a.size() - start)) != 0) {
      equal = false;
    }
  });
  return equal;
}

/// Each stream is a request, and its cells are one block.
std::optional<ops::AttentionPlan> make_plan(const FlashAttention& node) {
  const int64_t streams = node.streams();
  const int64_t cells = node.cells();
  std::vector<int64_t> query_starts{0};
  std::vector<int64_t> blocks;
  VisibleKeys keys;
  for (int64_t stream = 0; stream < streams; ++stream) {
    const auto seen = node.mask == nullptr
                          ? std::vector(node.tokens(), Ranges{{0, cells}})
                          : visible_cells(*node.mask, node.kv_rows, stream, node.tokens());
    if (!seen) return std::nullopt;
    add_in_order(*seen, cells, keys);
    query_starts.push_back(query_starts.back() + node.tokens());
    blocks.insert(blocks.end(), kCellCopies, node.kv_rows != nullptr ? 0 : stream);
  }
  const std::vector<int64_t> lengths(streams, kCellCopies * cells);
  const auto list = [](const std::vector<int64_t>& values) {
    return TensorView(values.data(), DType::kInt64, {std::ssize(values)});
  };
  const TensorView ranges(keys.ranges.data(), DType::kInt64, {std::ssize(keys.ranges), 2});
  return ops::plan_attention(list(query_starts), list(lengths),
                             {blocks.data(), DType::kInt64, {streams, kCellCopies}}, cells,
                             {.visible = ops::VisibleRanges{list(keys.starts), ranges}});
}

}  // namespace

const ops::AttentionPlan* MaskPlans::find(const FlashAttention& node, Executor& executor) {
  const auto mask = bytes_of(node.mask);
  const auto kv_rows = bytes_of(node.kv_rows);
  const auto mask_size = [&](int i) { return node.mask != nullptr ? node.mask->ne[i] : 0; };
  const std::array shape{node.streams(), node.tokens(), node.cells(), mask_size(0),
                         mask_size(1),   mask_size(2),  mask_size(3)};

  auto entry = std::ranges::find(entries_, static_cast<const void*>(mask.data()), &Entry::address);
  if (entry == entries_.end()) {
    if (entries_.size() == kMaxEntries) entries_.pop_front();
    entry = entries_.emplace(entries_.end());
    entry->address = mask.data();
  }
  if (entry->shape != shape || !are_equal(entry->mask, mask, executor) ||
      !are_equal(entry->kv_rows, kv_rows, executor)) {
    entry->shape = {};  // If what follows throws, the entry must match no node.
    entry->plan = make_plan(node);
    entry->mask.assign(mask.begin(), mask.end());
    entry->kv_rows.assign(kv_rows.begin(), kv_rows.end());
    entry->shape = shape;
  }
  return entry->plan ? &*entry->plan : nullptr;
}

}  // namespace pagedkv::llama
