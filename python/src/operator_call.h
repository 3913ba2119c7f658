// What the bindings of all operators share. Each operator takes `Threads` first.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "bindings.h"
#include "pagedkv/ops.h"
#include "system.h"
#include "tensor.h"
#include "torch_threads.h"

namespace pagedkv::python {

using Any = nb::handle;

class CallingThread final : public Executor {
 public:
  void parallel_for(size_t count, const std::function<void(size_t)>& task) override {
    for (size_t i = 0; i < count; ++i) task(i);
  }
};

/// Without an executor, operators use the shared pool.
struct Threads {
  Threads(Any count, Any torch_library) {
    if (!torch_library.is_none()) {
      executor = borrow_torch_threads(nb::cast<nb::bytes>(torch_library).c_str());
    } else if (count.equal(nb::int_(1))) {
      executor = std::make_shared<CallingThread>();
    }
  }

  std::shared_ptr<Executor> executor;
};

/// A new tensor for an operator to fill. The first touch of small pages would take several times as
/// long as the operator, so a large one asks for huge pages, as NumPy does and torch does not.
inline Tensor new_result(Place place, DType dtype, std::span<const int64_t> shape,
                         CallStream& stream) {
  Tensor result = Tensor::empty(place, dtype, shape, stream);
  if (place.device == Device()) prefer_huge_pages(result.view().data, result.bytes());
  return result;
}

/// Converts the arguments of one call, and keeps its tensors alive.
class Call {
 public:
  Call(const char* name, const Threads& threads) : name_(name), executor_(threads.executor.get()) {}

  const Tensor& tensor(Any value, const char* name) {
    return tensors_.emplace_back(Tensor::input(value, {name_, name}, stream_));
  }
  TensorView in(Any value, const char* name) { return tensor(value, name).view(); }
  MutableTensorView out(Any value, const char* name) {
    return tensors_.emplace_back(Tensor::output(value, {name_, name}, stream_)).mutable_view();
  }

  /// A tensor, or a list of integers.
  TensorView indexes(Any value, const char* name) {
    if (!PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr())) return in(value, name);
    try {
      return in(nb::module_::import_("numpy").attr("asarray")(value), name);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_ValueError)) throw;
      refuse({name_, name}, value, "integers, in rows of one length");
    }
  }

  /// With `optional`, an item that is None becomes an empty tensor.
  template <class View>
  std::span<const View> list(Any value, const char* name, std::vector<View>& views,
                             bool optional = false) {
    if (optional && value.is_none()) return {};
    // A tensor is iterable too, but its blocks would be taken for layers.
    if (nb::hasattr(value, "__dlpack__"))
      refuse({name_, name}, "is one tensor; pass a list of them");
    for (const Any item : to_items(value, {name_, name}, "a list of tensors")) {
      const std::string label = std::string(name) + "[" + std::to_string(views.size()) + "]";
      if (optional && item.is_none()) {
        views.push_back(View(nullptr, DType::kUInt8, {0}));
      } else if constexpr (std::is_same_v<View, TensorView>) {
        views.push_back(in(item, label.c_str()));
      } else {
        views.push_back(out(item, label.c_str()));
      }
    }
    return views;
  }

  std::optional<ops::Scale> scale(Any value, const char* name) {
    if (value.is_none()) return std::nullopt;
    if (nb::hasattr(value, "__dlpack__")) return in(value, name);
    return static_cast<float>(to_double(value, {name_, name}));
  }
  ops::Scale scale_or_one(Any value, const char* name) { return scale(value, name).value_or(1.0F); }

  std::optional<TensorView> optional_in(Any value, const char* name) {
    return value.is_none() ? std::nullopt : std::optional(in(value, name));
  }

  /// Applies one of the conversions of arguments.h, unless `value` is None.
  template <class Convert>
  auto optional(Convert convert, Any value, const char* name) const {
    return unless_none(convert, value, {name_, name});
  }

  int64_t integer(Any value, const char* name) const { return to_int(value, {name_, name}); }
  bool flag(Any value, const char* name) const { return to_bool(value, {name_, name}); }
  std::string text(Any value, const char* name) const { return to_text(value, {name_, name}); }

  int64_t size(Any value, const char* name) const {
    const int64_t result = integer(value, name);
    if (result < 0) refuse({name_, name}, value, "0 or more");
    return result;
  }

  [[nodiscard]] DType out_dtype(Any name) const {
    const std::optional<DType> dtype = dtype_named(text(name, "out_dtype"));
    if (dtype != DType::kFloat32 && dtype != DType::kFloat16 && dtype != DType::kBFloat16) {
      refuse({name_, "out_dtype"}, name, "float32, float16 or bfloat16");
    }
    return *dtype;
  }

  /// A new tensor on `device`, from the library of the first tensor that was converted.
  Tensor result(Device device, DType dtype, std::span<const int64_t> shape) {
    return new_result({tensors_.front().place().kind, device}, dtype, shape, stream_);
  }

  /// Has the call run on `gpu`, whatever tensors follow.
  void use(Device gpu) { stream_.on(gpu); }

  template <class Operator, class... Arguments>
  void run(Operator function, const Arguments&... arguments) {
    stream_.run([&](Stream on) { function(arguments..., ops::Options{executor_, on}); });
  }

 private:
  const char* name_;
  Executor* executor_;
  CallStream stream_;
  std::deque<Tensor> tensors_;
};

/// Defines a function whose parameters are positional and let even None through.
template <class Result, class... Parameters>
void define(nb::module_& module, const char* name, Result (*function)(Parameters...)) {
  module.def(name, function, (static_cast<void>(sizeof(Parameters)), nb::arg().none())...);
}

}  // namespace pagedkv::python
