// DLPack tensors to tensor views, and results of the caller's kind.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>

#include "arguments.h"
#include "pagedkv/tensor.h"
#include "stream.h"

namespace pagedkv::python {

/// The library that a result comes from. Tensors of any other library get NumPy results on
/// the CPU, and torch ones on a GPU.
enum class Kind : uint8_t { kNumPy, kTorch };

/// Where a result goes.
struct Place {
  Kind kind = Kind::kNumPy;
  Device device{};
};

/// A Python tensor and a view of its memory, never a copy. Make and destroy it with the GIL held;
/// its views may be used without.
class Tensor {
 public:
  /// Tells `stream` about the tensor. On a GPU, only that stream may use it.
  /// Errors: InvalidArgument unless `object` is a CPU or CUDA tensor of some DType. A torch tensor
  /// that requires grad is refused while grad mode is on.
  static Tensor input(nb::handle object, Argument argument, CallStream& stream);

  /// Errors: as for `input`, and for a read-only tensor.
  static Tensor output(nb::handle object, Argument argument, CallStream& stream);

  /// A new dense tensor, uninitialised. It is a torch tensor if NumPy has no such dtype or device.
  static Tensor empty(Place place, DType dtype, std::span<const int64_t> shape, CallStream& stream);

  /// The same, as a NumPy array.
  static Tensor empty(DType dtype, std::initializer_list<int64_t> shape) {
    CallStream unused;
    return empty({}, dtype, std::span(shape.begin(), shape.size()), unused);
  }

  [[nodiscard]] TensorView view() const { return view_; }
  /// Only for a tensor from `output` or `empty`.
  [[nodiscard]] const MutableTensorView& mutable_view() const { return view_; }
  [[nodiscard]] DType dtype() const { return view_.dtype; }
  [[nodiscard]] std::span<const int64_t> shape() const { return {view_.shape.data(), view_.rank}; }
  [[nodiscard]] size_t bytes() const { return exported_.nbytes(); }
  [[nodiscard]] Place place() const { return {kind_, view_.device}; }
  [[nodiscard]] const nb::object& object() const { return object_; }

 private:
  Tensor(nb::handle object, Kind kind, bool writable, Argument argument, CallStream& stream);

  nb::object object_;
  nb::ndarray<nb::ro> exported_;  // Keeps the memory where it is.
  MutableTensorView view_;
  Kind kind_;
};

inline std::optional<Tensor> optional_input(nb::handle object, Argument argument,
                                            CallStream& stream) {
  return object.is_none() ? std::nullopt : std::optional(Tensor::input(object, argument, stream));
}

inline std::optional<TensorView> view_of(const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(tensor->view()) : std::nullopt;
}

/// The DType that NumPy or torch calls `name`, such as "float16".
std::optional<DType> dtype_named(std::string_view name);

}  // namespace pagedkv::python
