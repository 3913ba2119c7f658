#include "tensor.h"

#include <algorithm>
#include <array>
#include <string>

#include "array_types.h"
#include "dlpack.h"

namespace pagedkv::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct ElementType {
  DType dtype;
  Code code;
  uint8_t bits;
  const char* name;
  bool in_numpy;
};

constexpr auto kTypes = std::to_array<ElementType>({
    {DType::kFloat32, Code::Float, 32, "float32", true},
    {DType::kFloat16, Code::Float, 16, "float16", true},
    {DType::kBFloat16, Code::Bfloat, 16, "bfloat16", false},
    {DType::kFloat64, Code::Float, 64, "float64", true},
    {DType::kFloat8E4M3, Code::Float8_E4M3FN, 8, "float8_e4m3fn", false},
    {DType::kFloat8E5M2, Code::Float8_E5M2, 8, "float8_e5m2", false},
    {DType::kInt8, Code::Int, 8, "int8", true},
    {DType::kInt16, Code::Int, 16, "int16", true},
    {DType::kInt32, Code::Int, 32, "int32", true},
    {DType::kInt64, Code::Int, 64, "int64", true},
    {DType::kUInt8, Code::UInt, 8, "uint8", true},
    {DType::kUInt16, Code::UInt, 16, "uint16", true},
    {DType::kUInt32, Code::UInt, 32, "uint32", true},
    {DType::kUInt64, Code::UInt, 64, "uint64", true},
    {DType::kBool, Code::Bool, 8, "bool", true},
});

/// What a library needs to make a tensor. Looked up once, since calls come once for each layer.
struct Library {
  explicit Library(const nb::module_& module) : empty(module.attr("empty")) {
    for (size_t i = 0; i < kTypes.size(); ++i) {
      dtypes[i] = nb::getattr(module, kTypes[i].name, nb::none());
    }
  }

  nb::object empty;
  std::array<nb::object, kTypes.size()> dtypes;
};

struct Torch : Library {
  explicit Torch(const nb::module_& torch)
      : Library(torch),
        cpu(torch.attr("device")("cpu")),
        is_grad_enabled(torch.attr("is_grad_enabled")),
        to_dlpack(torch.attr("utils").attr("dlpack").attr("to_dlpack")),
        increment_version(torch.attr("autograd").attr("graph").attr("increment_version")) {}

  nb::object cpu;
  nb::object is_grad_enabled;
  nb::object to_dlpack;  // Several times faster than Tensor.__dlpack__, which is Python code.
  nb::object increment_version;
  nb::object requires_grad = nb::steal(PyUnicode_InternFromString("requires_grad"));
  nb::object is_neg = nb::steal(PyUnicode_InternFromString("is_neg"));
  nb::object empty_keywords = nb::make_tuple(nb::steal(PyUnicode_InternFromString("dtype")),
                                             nb::steal(PyUnicode_InternFromString("device")));
};

/// Never destroyed, for Python may be gone by then. The GIL guards it: a static initialiser's own
/// lock would deadlock when the import lets another thread in.
template <class Loaded>
const Loaded& load(const char* name) {
  static const Loaded* loaded = nullptr;
  if (loaded == nullptr) loaded = new Loaded(nb::module_::import_(name));
  return *loaded;
}

const Library& numpy() { return load<Library>("numpy"); }
const Torch& torch() { return load<Torch>("torch"); }

Kind kind_of(nb::handle object) { return is_torch_tensor(object) ? Kind::kTorch : Kind::kNumPy; }

/// Refuses a tensor with properties that DLPack would silently drop.
void check_torch_tensor(nb::handle tensor, Argument argument) {
  const Torch& api = torch();
  if (nb::getattr(tensor, api.requires_grad).is(Py_True) && api.is_grad_enabled().is(Py_True)) {
    refuse(argument,
           "requires grad, but pagedkv computes no gradients; call it under torch.no_grad() or "
           "torch.inference_mode(), or detach the tensor");
  }
  if (tensor.attr(api.is_neg)().is(Py_True)) {
    refuse(argument, "is a lazily negated view; pass its resolve_neg()");
  }
}

/// Returns what nanobind can read: a NumPy array or plain buffer as it is, or else a capsule.
nb::object share(nb::handle object, Kind kind, bool writable, Argument argument,
                 CallStream& stream) {
  if (kind == Kind::kTorch) {
    try {
      return torch().to_dlpack(object);
    } catch (nb::python_error& error) {
      refuse_export(error, argument);
    }
  }
  if (is_numpy_array(object) || !nb::hasattr(object, "__dlpack__")) {
    return nb::borrow(object);
  }
  return request_capsule(object, writable, stream, argument);
}

std::string dtype_name(nb::handle tensor) {
  return nb::str(nb::getattr(tensor, "dtype", nb::str("unknown"))).c_str();
}

nb::ndarray<nb::ro> import_tensor(nb::handle source, bool writable, Argument argument) {
  if (writable) {
    nb::ndarray<> array;
    if (nb::try_cast(source, array, false) && array.is_valid()) return nb::ndarray<nb::ro>(array);
  }
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(source, array, false) || !array.is_valid()) {
    if (nb::hasattr(source, "__dlpack__")) {
      refuse(argument, "cannot be shared through DLPack with its dtype " + dtype_name(source) +
                           " and its strides; pass a dense copy in a native dtype");
    }
    refuse(argument, source, "a tensor that supports DLPack, such as a NumPy or torch one");
  }
  if (writable) refuse(argument, "is read-only; pass a tensor that can be written");
  return array;
}

DType dtype_of(nb::dlpack::dtype given, nb::handle object, Argument argument) {
  for (const ElementType& type : kTypes) {
    if (given == nb::dlpack::dtype{static_cast<uint8_t>(type.code), type.bits, 1}) {
      return type.dtype;
    }
  }
  refuse(argument, "has dtype " + dtype_name(object) +
                       ", which pagedkv does not know; pass real floats or integers");
}

Device device_of(const nb::ndarray<nb::ro>& array, nb::handle object, Argument argument) {
  const int type = array.device_type();
  if (type == nb::device::cuda::value) return Device::cuda(array.device_id());
  if (type != nb::device::cpu::value && type != nb::device::cuda_host::value) {
    const nb::str name(nb::getattr(object, "device", nb::int_(type)));
    refuse(argument, std::string("is on device ") + name.c_str() + "; pass a CPU or CUDA tensor");
  }
  return {};
}

}  // namespace

Tensor::Tensor(nb::handle object, Kind kind, bool writable, Argument argument, CallStream& stream)
    : object_(nb::borrow(object)),
      exported_(import_tensor(share(object, kind, writable, argument, stream), writable, argument)),
      kind_(kind) {
  const Device device = device_of(exported_, object, argument);
  const size_t rank = exported_.ndim();
  if (rank > TensorView::kMaxRank) {
    refuse(argument, "has " + std::to_string(rank) + " dimensions; 8 is the most");
  }
  // A byte offset must not hide that there is no data.
  const void* data = exported_.data_handle() != nullptr ? exported_.data() : nullptr;
  view_ = MutableTensorView(const_cast<void*>(data), dtype_of(exported_.dtype(), object, argument),
                            {exported_.shape_ptr(), rank}, {exported_.stride_ptr(), rank})
              .on(device);
  if (device == Device()) return;
  if (kind == Kind::kTorch) {
    stream.add_torch_tensor(device);
  } else {
    stream.on(device);
  }
}

Tensor Tensor::input(nb::handle object, Argument argument, CallStream& stream) {
  const Kind kind = kind_of(object);
  if (kind == Kind::kTorch) check_torch_tensor(object, argument);
  return {object, kind, false, argument, stream};
}

Tensor Tensor::output(nb::handle object, Argument argument, CallStream& stream) {
  const Kind kind = kind_of(object);
  if (kind == Kind::kTorch) {
    check_torch_tensor(object, argument);
    torch().increment_version(object);  // Autograd may have saved what is about to be overwritten.
  }
  return {object, kind, true, argument, stream};
}

Tensor Tensor::empty(Place place, DType dtype, std::span<const int64_t> shape, CallStream& stream) {
  constexpr Argument kResult{"pagedkv", "the result"};
  const auto type =
      static_cast<size_t>(std::ranges::find(kTypes, dtype, &ElementType::dtype) - kTypes.begin());
  nb::list list;
  for (const int64_t size : shape) list.append(size);
  const nb::tuple sizes(list);
  if (place.device != Device()) {
    const nb::object made = cuda_helper("empty")(sizes, kTypes.at(type).name, place.device.index);
    return {made, Kind::kTorch, false, kResult, stream};
  }
  if (place.kind == Kind::kNumPy && kTypes.at(type).in_numpy) {
    return {numpy().empty(sizes, numpy().dtypes[type]), Kind::kNumPy, false, kResult, stream};
  }
  const Torch& api = torch();
  const std::array<PyObject*, 3> values{sizes.ptr(), api.dtypes.at(type).ptr(), api.cpu.ptr()};
  const nb::object made =
      nb::steal(PyObject_Vectorcall(api.empty.ptr(), values.data(), 1, api.empty_keywords.ptr()));
  if (!made.is_valid()) throw nb::python_error();
  return {made, Kind::kTorch, false, kResult, stream};
}

std::optional<DType> dtype_named(std::string_view name) {
  const auto* type = std::ranges::find(kTypes, name, &ElementType::name);
  return type == kTypes.end() ? std::nullopt : std::optional(type->dtype);
}

}  // namespace pagedkv::python
