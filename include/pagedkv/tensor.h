#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <type_traits>

#include "pagedkv/device.h"
#include "pagedkv/error.h"

namespace pagedkv {

/// The element type of a caller's tensor.
enum class DType : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kFloat8E4M3,  ///< The "fn" variant, which has no infinity and whose largest value is 448.
  kFloat8E5M2,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kBool,
};

/// A strided view of memory that the caller owns. Use `TensorView` or `MutableTensorView`.
template <class Void>
struct BasicTensorView {
  static constexpr size_t kMaxRank = 8;  ///< The most dimensions that a view can have.

  Void* data = nullptr;  ///< The element at index 0 in every dimension, aligned to its size.
  DType dtype = DType::kFloat32;  ///< The type of the elements.
  size_t rank = 0;  ///< The number of dimensions: how many entries of `shape` and `strides` count.
  std::array<int64_t, kMaxRank> shape{};  ///< The size of each dimension.
  /// The stride of each dimension, in elements. It may have any sign.
  std::array<int64_t, kMaxRank> strides{};
  Device device{};  ///< Where the memory is. The default is the host.

  BasicTensorView() = default;

  /// Makes a view of `elements` with the shape `sizes` and the strides `steps`. Without `steps` the
  /// tensor is dense and row-major.
  /// Errors: InvalidArgument for more than `kMaxRank` sizes, or another number of steps. The rest
  /// is checked where the view is used.
  BasicTensorView(Void* elements, DType type, std::span<const int64_t> sizes,
                  std::span<const int64_t> steps = {})
      : data(elements), dtype(type), rank(sizes.size()) {
    if (rank > kMaxRank) throw InvalidArgument("a tensor may have 8 dimensions at most");
    if (!steps.empty() && steps.size() != rank) {
      throw InvalidArgument("a tensor needs one stride for each dimension, or none");
    }
    std::copy(sizes.begin(), sizes.end(), shape.begin());
    uint64_t dense = 1;  // Unsigned: a size that overflows is refused where the view is used.
    for (size_t i = rank; i-- > 0;) {
      strides[i] = steps.empty() ? static_cast<int64_t>(dense) : steps[i];
      dense *= static_cast<uint64_t>(shape[i]);
    }
  }

  /// Makes the same view from braced lists, such as `{tokens, heads, dim}`.
  BasicTensorView(Void* elements, DType type, std::initializer_list<int64_t> sizes,
                  std::initializer_list<int64_t> steps = {})
      : BasicTensorView(elements, type, std::span(sizes.begin(), sizes.size()),
                        std::span(steps.begin(), steps.size())) {}

  /// A mutable view is also a read-only one.
  template <class Other>
  BasicTensorView(const BasicTensorView<Other>& other,
                  std::enable_if_t<std::is_convertible_v<Other*, Void*>, int> /*unused*/ = 0)
      : data(other.data),
        dtype(other.dtype),
        rank(other.rank),
        shape(other.shape),
        strides(other.strides),
        device(other.device) {}

  /// Returns the same view, marked as memory on the device `where`.
  [[nodiscard]] BasicTensorView on(Device where) const {
    BasicTensorView view = *this;
    view.device = where;
    return view;
  }
};

using TensorView = BasicTensorView<const void>;   ///< A tensor that a call reads.
using MutableTensorView = BasicTensorView<void>;  ///< A tensor that a call writes.

}  // namespace pagedkv
