#include "c/tensors.h"

#include <array>
#include <cstdint>
#include <string>

#include "c/arguments.h"

namespace pagedkv::c {
namespace {

using std::to_string;

// The header that a system has may be older than this code.
constexpr uint8_t kBool = 6;
#ifdef DLPACK_MAJOR_VERSION
static_assert(kBool == kDLBool);
#endif

struct Match {
  uint8_t code;
  uint8_t bits;
  DType dtype;
};

constexpr auto kDTypes = std::to_array<Match>({
    {kDLFloat, 32, DType::kFloat32},
    {kDLFloat, 16, DType::kFloat16},
    {kDLBfloat, 16, DType::kBFloat16},
    {kDLFloat, 64, DType::kFloat64},
    {kDLFloat8_e4m3fn, 8, DType::kFloat8E4M3},  // Not kDLFloat8_e4m3, which has infinities.
    {kDLFloat8_e5m2, 8, DType::kFloat8E5M2},
    {kDLInt, 8, DType::kInt8},
    {kDLInt, 16, DType::kInt16},
    {kDLInt, 32, DType::kInt32},
    {kDLInt, 64, DType::kInt64},
    {kDLUInt, 8, DType::kUInt8},
    {kDLUInt, 16, DType::kUInt16},
    {kDLUInt, 32, DType::kUInt32},
    {kDLUInt, 64, DType::kUInt64},
    {kBool, 8, DType::kBool},
});

void* first_element(const DLTensor& tensor, const char* name) {
  if (tensor.data == nullptr) return nullptr;  // An offset must not hide that there is no data.
  const auto base = reinterpret_cast<uintptr_t>(tensor.data);
  if (tensor.byte_offset > UINTPTR_MAX - base) {
    throw Misuse(std::string(name) + " has byte_offset " + to_string(tensor.byte_offset) +
                 ", which overflows the address space");
  }
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

}  // namespace

Device to_device(const DLDevice& device, const char* name) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  if (device.device_type == kDLCUDA) return Device::cuda(device.device_id);
  throw Misuse(std::string(name) + " has device_type " + to_string(device.device_type) +
               "; pass it on kDLCPU (1), kDLCUDA (2) or kDLCUDAHost (3)");
}

DType to_dtype(DLDataType dtype, const char* name) {
  if (dtype.lanes != 1) {
    throw Misuse(std::string(name) + " has " + to_string(dtype.lanes) +
                 " lanes; set lanes to 1, and count the elements in the shape");
  }
  for (const Match& match : kDTypes) {
    if (match.code == dtype.code && match.bits == dtype.bits) return match.dtype;
  }
  throw Misuse(std::string(name) + " has dtype code " + to_string(dtype.code) + " with " +
               to_string(dtype.bits) +
               " bits; pass a float, bfloat16, integer, bool, float8_e4m3fn or float8_e5m2 type");
}

MutableTensorView to_view(const DLTensor* tensor, const char* name) {
  const DLTensor& given = required(tensor, name);
  if (given.ndim < 0 || given.ndim > int32_t{TensorView::kMaxRank}) {
    throw Misuse(std::string(name) + " has ndim " + to_string(given.ndim) +
                 "; it must be from 0 to 8");
  }
  if (given.ndim > 0 && given.shape == nullptr) {
    throw Misuse(std::string(name) + " has a NULL shape; give its " + to_string(given.ndim) +
                 " sizes");
  }
  const auto rank = static_cast<size_t>(given.ndim);
  const MutableTensorView view(first_element(given, name), to_dtype(given.dtype, name),
                               std::span(given.shape, rank),
                               std::span(given.strides, given.strides != nullptr ? rank : 0));
  return view.on(to_device(given.device, name));
}

std::optional<MutableTensorView> to_optional_view(const DLTensor* tensor, const char* name) {
  if (tensor == nullptr) return std::nullopt;
  return to_view(tensor, name);
}

}  // namespace pagedkv::c
