#include "dlpack.h"

#include <nanobind/ndarray.h>

#include <cstdint>
#include <string>

namespace pagedkv::python {
namespace {

/// The start of a DLManagedTensorVersioned. Under another major version, only that may be read.
struct VersionedHeader {
  uint32_t major;
  uint32_t minor;
  void* context;
  void (*deleter)(void*);
  uint64_t flags;
};

constexpr uint32_t kMajor = 1;
constexpr uint32_t kMinor = 1;  // The first version with FP8.
constexpr uint64_t kIsCopied = 2;
constexpr int kLegacyStream = 1;  // The protocol forbids 0.

nb::object call_producer(nb::handle tensor, CallStream& stream, Argument argument) {
  nb::dict options;
  if (nb::hasattr(tensor, "__dlpack_device__")) {
    const nb::object device = tensor.attr("__dlpack_device__")();
    if (to_int(device[0], argument) == nb::device::cuda::value) {
      Stream chosen = stream.on(Device::cuda(static_cast<int32_t>(to_int(device[1], argument))));
      options["stream"] = chosen != nullptr ? to_number(chosen) : nb::int_(kLegacyStream);
    }
  }
  const nb::object produce = tensor.attr("__dlpack__");
  try {
    return produce(nb::arg("max_version") = nb::make_tuple(kMajor, kMinor), **options);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return produce(**options);  // The producer is older than DLPack 1.0.
}

void check_header(nb::handle capsule, bool writable, Argument argument) {
  constexpr const char* kVersioned = "dltensor_versioned";
  if (PyCapsule_IsValid(capsule.ptr(), kVersioned) == 0) return;
  const auto* header =
      static_cast<const VersionedHeader*>(PyCapsule_GetPointer(capsule.ptr(), kVersioned));
  if (header->major != kMajor) {
    refuse(argument, "comes in DLPack version " + std::to_string(header->major) +
                         ", but pagedkv reads version 1; pass a NumPy or torch tensor");
  }
  if (writable && (header->flags & kIsCopied) != 0) {
    refuse(argument,
           "is shared through DLPack as a copy, so what is written would be lost; pass a tensor "
           "that can be written in place");
  }
}

}  // namespace

nb::object request_capsule(nb::handle tensor, bool writable, CallStream& stream,
                           Argument argument) {
  try {
    nb::object capsule = call_producer(tensor, stream, argument);
    if (!PyCapsule_CheckExact(capsule.ptr())) refuse(argument, "gives DLPack no capsule");
    check_header(capsule, writable, argument);
    return capsule;
  } catch (nb::python_error& error) {
    refuse_export(error, argument);
  }
}

void refuse_export(nb::python_error& error, Argument argument) {
  if (!error.matches(PyExc_Exception)) throw std::move(error);
  const std::string reason = nb::str(error.value()).c_str();
  refuse(argument, "cannot be shared through DLPack (" + reason.substr(0, reason.find('\n')) +
                       "); pass a dense CPU or CUDA tensor");
}

}  // namespace pagedkv::python
