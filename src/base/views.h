// Checks on, and addressing within, the caller's tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include "base/dtype.h"
#include "pagedkv/tensor.h"

namespace pagedkv {

/// Names an argument in messages: "attend: q".
struct Argument {
  std::string_view call;
  std::string_view name;
};
std::ostream& operator<<(std::ostream& out, const Argument& argument);

/// Prints as "cpu" or "cuda:0".
std::ostream& operator<<(std::ostream& out, Device device);

/// Prints as "[2, 3]".
struct Shape {
  std::span<const int64_t> sizes;
};
std::ostream& operator<<(std::ostream& out, const Shape& shape);

template <class Void>
Shape shape_of(const BasicTensorView<Void>& view) {
  return {std::span(view.shape.data(), view.rank)};
}

int64_t element_count(const TensorView& view);

/// Refuses a view that cannot be addressed: null or misaligned data, negative sizes, overflow.
void check_view(Argument argument, const TensorView& view);

/// `check_view`, and the shape. `meaning` describes it, as in "[tokens, kv_heads, head_dim]".
void check_shape(Argument argument, const TensorView& view, std::span<const int64_t> shape,
                 std::string_view meaning);
inline void check_shape(Argument argument, const TensorView& view,
                        std::initializer_list<int64_t> shape, std::string_view meaning) {
  check_shape(argument, view, std::span(shape.begin(), shape.size()), meaning);
}

void check_device(Argument argument, const TensorView& view, Device device);
void check_dtype(Argument argument, const TensorView& view, DType dtype);
void check_attention_dtype(Argument argument, const TensorView& view);

/// Refuses an output in which two elements may share an address, as in a broadcast tensor.
void check_writable(Argument argument, const TensorView& view);

/// The bytes [low, high) that a view with elements touches, counted from its `data`.
std::pair<int64_t, int64_t> byte_range(const TensorView& view);

/// Whether two checked views may share a byte. Slices of one tensor that interleave along any
/// dimension, such as the parts of a fused QKV, are told apart.
bool may_overlap(const TensorView& a, const TensorView& b);

/// Whether both name the same elements in the same order.
bool same_view(const TensorView& a, const TensorView& b);

/// The address of the element or sub-tensor at the leading `indexes`.
template <class Void, class... Index>
auto* address(const BasicTensorView<Void>& view, Index... indexes) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  int64_t offset = 0;
  size_t axis = 0;
  ((offset += static_cast<int64_t>(indexes) * view.strides[axis++]), ...);
  return static_cast<Byte*>(view.data) + offset * size_of(view.dtype);
}

/// The sub-tensor at `index` of the first dimension.
template <class Void>
BasicTensorView<Void> slice(const BasicTensorView<Void>& view, int64_t index) {
  return BasicTensorView<Void>(address(view, index), view.dtype,
                               std::span(view.shape.data() + 1, view.rank - 1),
                               std::span(view.strides.data() + 1, view.rank - 1))
      .on(view.device);
}

/// Copies between two views of one shape and dtype, on the host.
void copy_elements(const TensorView& from, const MutableTensorView& to);

}  // namespace pagedkv
