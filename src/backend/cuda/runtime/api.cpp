#include "backend/cuda/runtime/api.h"

#include <cuda.h>

#include "base/check.h"

namespace pagedkv::cuda {
namespace {

/// The runtime looks it up, so the library need not link the driver. Null if that fails.
void* driver_function(const char* name) noexcept {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  constexpr unsigned kAsInCuda12 = 12000;
  clear_error(cudaGetDriverEntryPointByVersion(name, &function, kAsInCuda12, cudaEnableDefault));
#else
  clear_error(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#endif
  return function;
}

/// The runtime cannot tell without opening one. In doubt, the answer is yes.
bool has_context(int device) noexcept {
  static const auto get_state = reinterpret_cast<decltype(&cuDevicePrimaryCtxGetState)>(
      driver_function("cuDevicePrimaryCtxGetState"));
  unsigned flags = 0;
  int active = 0;
  return get_state == nullptr || get_state(device, &flags, &active) != CUDA_SUCCESS || active != 0;
}

}  // namespace

void check(cudaError_t status, std::string_view what) {
  if (status == cudaSuccess) return;
  clear_error(status);
  fail<Error>("CUDA failed to ", what, ": ", cudaGetErrorString(status));
}

void check_allocation(cudaError_t status, std::string_view what) {
  if (status != cudaErrorMemoryAllocation) return check(status, what);
  clear_error(status);
  fail<GpuFull>("CUDA failed to ", what, ": the GPU is full; free some of its memory, as ",
                "torch.cuda.empty_cache() does");
}

void clear_error(cudaError_t status) noexcept {
  // Otherwise the application would find this error when it checks its own next launch.
  if (status != cudaSuccess) static_cast<void>(cudaGetLastError());
}

void check_usable(std::string_view call, int device) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  clear_error(status);
  if (status != cudaSuccess) {
    fail(call, ": cuda:", device,
         " cannot be used, since CUDA finds no GPU with a driver for CUDA ", CUDART_VERSION / 1000,
         " (", cudaGetErrorString(status), R"(); use "cpu")");
  }
  require(device >= 0 && device < count, call, ": cuda:", device,
          " cannot be used, since CUDA finds ", count, " GPUs, counted from 0");
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  require(major >= 8, call, ": cuda:", device, " has compute capability ", major,
          "; the kernels need 8 (Ampere) or later");
}

void check_stream(std::string_view call, cudaStream_t stream) {
  require(stream != cudaStreamPerThread, call,
          ": the stream is cudaStreamPerThread, which differs between threads; create a stream");
  check_not_captured(call, stream, "call pagedkv outside the graph");
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "describe the GPU");
  return value;
}

DeviceScope::DeviceScope(int device) : device_(device) {
  check(cudaGetDevice(&before_), "name the current GPU");
  if (before_ != device_) check(cudaSetDevice(device_), "select the GPU");
  // This opens a context on the current GPU, so it comes second here and first in the destructor.
  clear_error(cudaThreadExchangeStreamCaptureMode(&other_mode_));
}

DeviceScope::DeviceScope(int device, std::string_view call, cudaStream_t stream)
    : DeviceScope(device) {
  check_stream(call, stream);
}

DeviceScope::DeviceScope(int device, std::nothrow_t /*unchecked*/) noexcept
    : device_(device), before_(device) {
  clear_error(cudaGetDevice(&before_));
  if (before_ != device_) clear_error(cudaSetDevice(device_));
  clear_error(cudaThreadExchangeStreamCaptureMode(&other_mode_));
}

DeviceScope::~DeviceScope() {
  clear_error(cudaThreadExchangeStreamCaptureMode(&other_mode_));
  if (before_ != device_ && has_context(before_)) clear_error(cudaSetDevice(before_));
}

DeviceMemory allocate_device(int64_t bytes) {
  void* memory = nullptr;
  check_allocation(cudaMalloc(&memory, bytes), concat("allocate ", bytes, " bytes on the GPU"));
  return DeviceMemory(static_cast<std::byte*>(memory));
}

PinnedMemory allocate_pinned(int64_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
        concat("pin ", bytes, " bytes"));
  return PinnedMemory(static_cast<std::byte*>(memory));
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return Event(event);
}

OwnedStream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return OwnedStream(stream);
}

bool is_done(const Event& event) {
  const cudaError_t status = cudaEventQuery(event.get());
  if (status != cudaErrorNotReady) check(status, "run earlier work");
  clear_error(status);
  return status == cudaSuccess;
}

bool record_or_wait(cudaEvent_t event, cudaStream_t stream) noexcept {
  const cudaError_t status = cudaEventRecord(event, stream);
  clear_error(status);
  if (status != cudaSuccess) clear_error(cudaDeviceSynchronize());
  return status == cudaSuccess;
}

bool is_captured(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &capture), "examine the stream");
  return capture != cudaStreamCaptureStatusNone;
}

void check_not_captured(std::string_view call, cudaStream_t stream, std::string_view remedy) {
  require(!is_captured(stream), call, ": the stream is being captured into a CUDA graph; ", remedy);
}

}  // namespace pagedkv::cuda
