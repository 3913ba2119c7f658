// The CUDA runtime behind RAII, with every status checked.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <string_view>

#include "pagedkv/error.h"

namespace pagedkv::cuda {

class GpuFull : public Error {
 public:
  using Error::Error;
};

/// Errors: Error, with CUDA's own words, unless `status` is success.
void check(cudaError_t status, std::string_view what);
/// The same for a call that takes some of the GPU's memory. Errors: GpuFull if there is too little.
void check_allocation(cudaError_t status, std::string_view what);

/// Drops an error that cannot be thrown, as in a destructor. If the GPU has failed for good, the
/// next checked call reports it.
void clear_error(cudaError_t status) noexcept;

/// Errors: InvalidArgument without a driver, without GPU `device`, or if it is older than sm_80.
void check_usable(std::string_view call, int device);

/// Errors: InvalidArgument for a stream that is being captured into a graph, whose replay would
/// use plans that are gone, and for `cudaStreamPerThread`, which is not one stream.
void check_stream(std::string_view call, cudaStream_t stream);

int attribute(cudaDeviceAttr which, int device);

/// Makes a GPU the thread's current one for a while. Every call that allocates, frees, queries or
/// waits belongs in one, on whichever thread and in destructors too.
///
/// The earlier GPU is restored only if the process has a context there. Every new thread begins on
/// GPU 0, and selecting that again would open one, which takes hundreds of MiB.
///
/// It also puts the thread in relaxed capture mode. Otherwise such a call would fail, and ruin the
/// graph, whenever the application is capturing some other stream. CUDA then no longer refuses them
/// for the caller's own stream either, so check that it is not being captured.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  /// Also makes the checks of `check_stream`.
  DeviceScope(int device, std::string_view call, cudaStream_t stream);
  /// For destructors.
  DeviceScope(int device, std::nothrow_t /*unchecked*/) noexcept;
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int device_;
  int before_ = 0;
  cudaStreamCaptureMode other_mode_ = cudaStreamCaptureModeRelaxed;  // The one not in force.
};

template <auto kDestroy>
struct Destroy {
  void operator()(auto* handle) const noexcept { clear_error(kDestroy(handle)); }
};
using DeviceMemory = std::unique_ptr<std::byte, Destroy<cudaFree>>;
using PinnedMemory = std::unique_ptr<std::byte, Destroy<cudaFreeHost>>;
using Event = std::unique_ptr<CUevent_st, Destroy<cudaEventDestroy>>;
using OwnedStream = std::unique_ptr<CUstream_st, Destroy<cudaStreamDestroy>>;

/// These use the current GPU. Pinned memory has the same address in kernels as on the host.
DeviceMemory allocate_device(int64_t bytes);
PinnedMemory allocate_pinned(int64_t bytes);
Event make_event();
OwnedStream make_stream();  ///< One that never waits for the default stream.

bool is_done(const Event& event);

/// For destructors. If `event` cannot be recorded, it waits for the GPU instead and returns false.
bool record_or_wait(cudaEvent_t event, cudaStream_t stream) noexcept;

bool is_captured(cudaStream_t stream);
/// Errors: InvalidArgument, which ends in `remedy`, if it is.
void check_not_captured(std::string_view call, cudaStream_t stream, std::string_view remedy);

}  // namespace pagedkv::cuda
