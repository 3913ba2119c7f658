#include "ops/arguments.h"

#include <algorithm>

#include "base/check.h"

namespace pagedkv::ops {
namespace {

/// One that occurs twice and is not negative, or else -1.
int64_t repeated_value(std::span<const int64_t> values) {
  // Sorting a long list would take as long as moving its rows; so would clearing a sparse bitmap.
  constexpr int64_t kMostBitsEach = 2048;
  const int64_t largest = std::max<int64_t>(std::ranges::max(values), 0);
  if (largest / kMostBitsEach < std::ssize(values)) {
    std::vector<bool> seen(static_cast<size_t>(largest) + 1);
    for (const int64_t value : values) {
      if (value < 0) continue;
      if (seen[static_cast<size_t>(value)]) return value;
      seen[static_cast<size_t>(value)] = true;
    }
    return -1;
  }
  std::vector<int64_t> sorted(values.begin(), values.end());
  std::ranges::sort(sorted);
  const auto twin = std::adjacent_find(std::ranges::lower_bound(sorted, 0), sorted.end());
  return twin == sorted.end() ? -1 : *twin;
}

}  // namespace

void check_rank(Argument argument, const TensorView& view, size_t rank, std::string_view meaning) {
  check_view(argument, view);
  require(view.rank == rank, argument, " has shape ", shape_of(view), "; pass it as ", meaning);
}

bool is_dense_from(const TensorView& view, size_t first_axis) {
  if (element_count(view) == 0) return true;
  int64_t expected = 1;
  for (size_t i = view.rank; i-- > first_axis;) {
    if (view.shape[i] != 1 && view.strides[i] != expected) return false;
    expected *= view.shape[i];
  }
  return true;
}

void check_dense_from(Argument argument, const TensorView& view, size_t first_axis,
                      std::string_view what) {
  require(is_dense_from(view, first_axis), argument, " has shape ", shape_of(view), " and strides ",
          Shape{{view.strides.data(), view.rank}}, "; ", what, " must be dense");
}

void check_at_least(Argument argument, int64_t value, int64_t least) {
  require(value >= least, argument, " is ", value, "; pass ", least, " or more");
}

bool is_gpu(Argument argument, Device device) {
  require(device == Device() || device.kind == Device::Kind::kCuda, argument,
          " names a device of kind ", static_cast<int>(device.kind), " and index ", device.index,
          "; pass Device() or Device::cuda(index)");
  return device != Device();
}

Indexes::Indexes(Argument argument, const TensorView& view, size_t rank, std::string_view meaning)
    : argument_(argument), view_(view) {
  check_rank(argument, view, rank, meaning);
  // An empty list carries no type: NumPy and torch make it a float tensor.
  require(view.dtype == DType::kInt32 || view.dtype == DType::kInt64 || element_count(view) == 0,
          argument, " has dtype ", view.dtype, "; pass it as int32 or int64");
}

IndexList Indexes::list() const {
  const bool table = view_.rank == 2;
  return {argument_.name.data(),         view_.data,
          {size(), table ? size(1) : 1}, {view_.strides[0], table ? view_.strides[1] : 0},
          view_.dtype == DType::kInt32,  !on_host()};
}

std::vector<int64_t> read_cumulative(const Indexes& entries, int64_t count) {
  const Argument argument = entries.argument();
  require(entries.size() > count, argument, " has ", entries.size(), " entries for ", count,
          " sequences; cumulative lengths need one more than there are sequences");
  if (!entries.on_host()) return {};
  std::vector<int64_t> sums{entries(0)};
  require(sums[0] == 0, argument, "[0] is ", sums[0], "; cumulative lengths start at 0");
  for (int64_t i = 1; i <= count; ++i) {
    const int64_t sum = entries(i);
    require(sum >= sums.back(), argument, "[", i, "] is ", sum, ", after ", sums.back(),
            "; cumulative lengths never decrease");
    sums.push_back(sum);
  }
  return sums;
}

std::optional<std::pair<size_t, size_t>> find_repeat(std::span<const int64_t> values) {
  if (values.empty()) return std::nullopt;
  const int64_t value = repeated_value(values);
  if (value < 0) return std::nullopt;
  const auto first = std::ranges::find(values, value);
  const auto second = std::find(first + 1, values.end(), value);
  return std::pair<size_t, size_t>(first - values.begin(), second - values.begin());
}

std::vector<int64_t> read_slots(std::string_view call, const SlotRoute& route) {
  const int64_t capacity = checked_mul(route.blocks, route.block_size, "the number of slots");
  if (route.slots.on_gpu) return {};
  std::vector<int64_t> slots(static_cast<size_t>(route.slots.shape[0]));
  for (int64_t i = 0; i < std::ssize(slots); ++i) {
    slots[i] = route.slots(i);
    require(slots[i] < capacity, call, ": slot_mapping[", i, "] is ", slots[i],
            ", but the caches have ", capacity, " slots (", route.blocks, " blocks of ",
            route.block_size, ")");
  }
  if (const auto repeat = route.storing ? find_repeat(slots) : std::nullopt) {
    fail(call, ": slot_mapping[", repeat->second, "] is ", slots[repeat->second],
         ", as is slot_mapping[", repeat->first, "]; give each token its own slot, or -1");
  }
  return slots;
}

void check_row_for_each_slot(Argument argument, const TensorView& tokens, int64_t slots) {
  require(tokens.shape[0] >= slots, argument, " has ", tokens.shape[0],
          " rows, but slot_mapping has ", slots, " slots; pass a row for each");
}

std::optional<DType> float8_named(std::string_view call, std::string_view kv_cache_dtype,
                                  std::string_view other_names) {
  if (kv_cache_dtype == "auto") return std::nullopt;
  if (kv_cache_dtype == "fp8" || kv_cache_dtype == "fp8_e4m3") return DType::kFloat8E4M3;
  require(kv_cache_dtype == "fp8_e5m2", call, ": kv_cache_dtype is '", kv_cache_dtype,
          "'; pass 'auto', ", other_names, "'fp8', 'fp8_e4m3' or 'fp8_e5m2'");
  return DType::kFloat8E5M2;
}

void check_float8_storage(Argument argument, const TensorView& view, DType float8) {
  require(view.dtype == float8 || view.dtype == DType::kUInt8, argument, " has dtype ", view.dtype,
          "; to hold this FP8 format, pass it as ", float8, " or uint8");
}

}  // namespace pagedkv::ops
