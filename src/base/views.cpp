#include "base/views.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <utility>

#include "base/check.h"

namespace pagedkv {
namespace {

/// The bytes [low, high) that a view touches, leaving out any steps of whole `period`s.
std::pair<intptr_t, intptr_t> extent(const TensorView& view, int64_t period = 0) {
  const int64_t bytes = size_of(view.dtype);
  auto low = reinterpret_cast<intptr_t>(view.data);
  intptr_t high = low + bytes;
  for (size_t i = 0; i < view.rank; ++i) {
    if (view.shape[i] == 1 || (period > 0 && view.strides[i] * bytes % period == 0)) continue;
    const int64_t reach = (view.shape[i] - 1) * view.strides[i] * bytes;
    (reach < 0 ? low : high) += reach;
  }
  return {low, high};
}

bool is_dense(const TensorView& view) {
  int64_t expected = 1;
  for (size_t i = view.rank; i-- > 0;) {
    if (view.shape[i] != 1 && view.strides[i] != expected) return false;
    expected *= view.shape[i];
  }
  return true;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Argument& argument) {
  return out << argument.call << ": " << argument.name;
}

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.kind == Device::Kind::kCpu ? out << "cpu" : out << "cuda:" << device.index;
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (size_t i = 0; i < shape.sizes.size(); ++i) out << (i > 0 ? ", " : "") << shape.sizes[i];
  return out << ']';
}

int64_t element_count(const TensorView& view) {
  int64_t count = 1;
  for (const int64_t size : shape_of(view).sizes) count = checked_mul(count, size, "a tensor size");
  return count;
}

void check_view(Argument argument, const TensorView& view) {
  require(view.rank <= TensorView::kMaxRank, argument, " has rank ", view.rank, "; 8 is the most");
  for (const int64_t size : shape_of(view).sizes) {
    require(size >= 0, argument, " has a negative size in its shape ", shape_of(view));
  }
  const int64_t bytes = size_of(view.dtype);
  if (element_count(view) == 0) return;
  require(view.data != nullptr, argument, " has no data");
  require(reinterpret_cast<uintptr_t>(view.data) % static_cast<uintptr_t>(bytes) == 0, argument,
          " is not aligned to its ", bytes, "-byte elements");
  // Far beyond any address space, and small enough that sums of offsets cannot overflow.
  constexpr double kMaxReach = 0x1p58;
  for (size_t i = 0; i < view.rank; ++i) {
    const double reach = std::abs(static_cast<double>(view.strides[i])) *
                         static_cast<double>(view.shape[i] - 1) * static_cast<double>(bytes);
    require(reach < kMaxReach, argument, " has stride ", view.strides[i], " in dimension ", i,
            ", which overflows the address space");
  }
}

void check_shape(Argument argument, const TensorView& view, std::span<const int64_t> shape,
                 std::string_view meaning) {
  check_view(argument, view);
  require(std::ranges::equal(shape_of(view).sizes, shape), argument, " has shape ", shape_of(view),
          "; pass it as ", meaning, " = ", Shape{shape});
}

void check_device(Argument argument, const TensorView& view, Device device) {
  require(view.device == device, argument, " is on ", view.device, "; move it to ", device);
}

void check_dtype(Argument argument, const TensorView& view, DType dtype) {
  require(view.dtype == dtype, argument, " has dtype ", view.dtype, "; pass it as ", dtype);
}

void check_attention_dtype(Argument argument, const TensorView& view) {
  require(is_attention_dtype(view.dtype), argument, " has dtype ", view.dtype,
          "; pass it as float32, float16 or bfloat16");
}

void check_writable(Argument argument, const TensorView& view) {
  if (element_count(view) == 0) return;
  // Each stride must clear everything that the smaller strides reach.
  for (size_t i = 0; i < view.rank; ++i) {
    if (view.shape[i] == 1) continue;
    const int64_t stride = std::abs(view.strides[i]);
    int64_t reach = 0;
    for (size_t j = 0; j < view.rank; ++j) {
      if (j == i || view.shape[j] == 1 || std::abs(view.strides[j]) > stride) continue;
      reach += std::abs(view.strides[j]) * (view.shape[j] - 1);
    }
    require(stride > reach, argument, " has strides ", Shape{{view.strides.data(), view.rank}},
            " under which its elements overlap; pass a tensor that is not broadcast");
  }
}

std::pair<int64_t, int64_t> byte_range(const TensorView& view) {
  const auto [low, high] = extent(view);
  const auto start = reinterpret_cast<intptr_t>(view.data);
  return {low - start, high - start};
}

bool may_overlap(const TensorView& a, const TensorView& b) {
  if (element_count(a) == 0 || element_count(b) == 0 || a.device != b.device) return false;
  const auto [a_low, a_high] = extent(a);
  const auto [b_low, b_high] = extent(b);
  if (a_high <= b_low || b_high <= a_low) return false;
  // They are apart if, modulo some stride, their bytes fall in separate ranges.
  for (size_t i = 0; i < a.rank; ++i) {
    if (a.shape[i] == 1 || a.strides[i] == 0) continue;
    const int64_t period = std::abs(a.strides[i]) * size_of(a.dtype);
    const auto [a_first, a_last] = extent(a, period);
    const auto [b_first, b_last] = extent(b, period);
    const int64_t gap = ((b_first - a_first) % period + period) % period;
    if (gap >= a_last - a_first && gap + (b_last - b_first) <= period) return false;
  }
  return true;
}

bool same_view(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (size_t i = 0; i < a.rank; ++i) {
    if (a.shape[i] != b.shape[i] || (a.shape[i] > 1 && a.strides[i] != b.strides[i])) return false;
  }
  return true;
}

// NOLINTNEXTLINE(misc-no-recursion): once for each dimension.
void copy_elements(const TensorView& from, const MutableTensorView& to) {
  const int64_t count = element_count(from);
  if (count == 0) return;
  if (is_dense(from) && is_dense(to)) {
    std::memcpy(to.data, from.data, static_cast<size_t>(count * size_of(from.dtype)));
    return;
  }
  for (int64_t i = 0; i < from.shape[0]; ++i) copy_elements(slice(from, i), slice(to, i));
}

}  // namespace pagedkv
