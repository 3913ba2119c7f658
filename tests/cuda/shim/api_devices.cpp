// The runtime's calls for devices and kernels. The limits are those of the CUDA programming guide's
// table of compute capabilities.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <limits>
#include <string_view>

#include "allocations.h"
#include "fault.h"
#include "grid.h"
#include "launch.h"
#include "runtime_state.h"

using namespace pagedkv::emulator;

namespace {

constexpr int kSharedWithoutAsking = 48 << 10;
constexpr int kSharedReserved = 1 << 10;  // For the system, in each block.

struct Chip {
  int major;
  int minor;
  int processors;
  int threads_per_processor;
  int shared_per_block;
};

Chip chip_of(const RuntimeState& state) {
  switch (state.settings.gpu) {
    case Gpu::kH100:
      return {9, 0, 132, 2048, 227 << 10};
    case Gpu::kA100:
      return {8, 0, 108, 2048, 163 << 10};
    case Gpu::kConsumer:
      return {8, 9, 24, 1536, 99 << 10};
    case Gpu::kTuring:
      return {7, 5, 40, 1024, 64 << 10};
  }
  fault("no such GPU");
}

int describe(const Chip& chip, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return chip.major;
    case cudaDevAttrComputeCapabilityMinor:
      return chip.minor;
    case cudaDevAttrMultiProcessorCount:
      return chip.processors;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return chip.threads_per_processor;
    case cudaDevAttrMaxThreadsPerBlock:
      return kMaxThreads;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return kSharedWithoutAsking;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return chip.shared_per_block;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return chip.shared_per_block + kSharedReserved;
    case cudaDevAttrReservedSharedMemoryPerBlock:
      return kSharedReserved;
    default:
      fault("that device attribute is not emulated");
  }
}

bool exists(int device) { return device >= 0 && device < kDevices; }

CUresult primary_context_state(CUdevice device, unsigned* flags, int* active) {
  if (!exists(device)) return CUDA_ERROR_INVALID_DEVICE;
  *flags = 0;
  *active = has_context(device) ? 1 : 0;
  return CUDA_SUCCESS;
}

}  // namespace

// A process asks once, so `fail_call` passes this call over.
#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr,
                                             unsigned /*cudaVersion*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*driverStatus*/) {
#else
cudaError_t cudaGetDriverEntryPoint(const char* symbol, void** funcPtr,
                                    unsigned long long /*flags*/,
                                    cudaDriverEntryPointQueryResult* /*driverStatus*/) {
#endif
  if (std::string_view(symbol) != "cuDevicePrimaryCtxGetState") {
    fault("that function of the driver is not emulated");
  }
  *funcPtr = reinterpret_cast<void*>(&primary_context_state);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  const auto answer = [&](RuntimeState&) {
    *count = kDevices;
    return cudaSuccess;
  };
  return call(answer, Effect::kDescribes);
}

cudaError_t cudaGetDevice(int* device) {
  const auto answer = [&](RuntimeState&) {
    *device = current_device();
    return cudaSuccess;
  };
  return call(answer, Effect::kDescribes);
}

cudaError_t cudaSetDevice(int device) {
  return call([&](RuntimeState&) {
    if (!exists(device)) return cudaErrorInvalidDevice;
    current_device() = device;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  const auto answer = [&](RuntimeState& state) {
    if (!exists(device)) return cudaErrorInvalidDevice;
    Chip chip = chip_of(state);
    if (state.settings.processors != 0) chip.processors = state.settings.processors;
    *value = describe(chip, attr);
    return cudaSuccess;
  };
  return call(answer, Effect::kDescribes);
}

cudaError_t cudaDeviceSynchronize() {
  return call([&](RuntimeState& state) {
    // This would wait for a captured stream too, which no mode allows.
    bool captured = false;
    for (auto& [stream, capture] : state.captures) {
      if (state.queue(stream)->device == current_device()) captured = capture.invalidated = true;
    }
    if (captured || state.forbids_unsafe_call()) return cudaErrorStreamCaptureUnsupported;
    state.wait_for_device(current_device());
    return cudaSuccess;
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attr*/, const void* func) {
  return call([&](RuntimeState& state) { return state.load_kernel(func); });
}

cudaError_t cudaFuncSetAttribute(const void* func, cudaFuncAttribute attr, int value) {
  return call([&](RuntimeState& state) {
    if (attr == cudaFuncAttributePreferredSharedMemoryCarveout) return cudaSuccess;
    if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize) {
      fault("that kernel attribute is not emulated");
    }
    if (value < 0 || value > chip_of(state).shared_per_block) return cudaErrorInvalidValue;
    state.shared_bytes_granted[{current_device(), func}] = value;
    return cudaSuccess;
  });
}

cudaError_t pagedkv::emulator::enqueue_kernel(const cudaLaunchConfig_t& config, const void* kernel,
                                              std::function<void()> thread) {
  return call([&](RuntimeState& state) {
    const dim3 grid = config.gridDim;
    const dim3 block = config.blockDim;
    if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1 || config.numAttrs != 0) {
      fault("only plain launches in one dimension are emulated");
    }
    if (grid.x == 0 || grid.x > std::numeric_limits<int32_t>::max() || block.x == 0 ||
        block.x > kMaxThreads) {
      return cudaErrorInvalidConfiguration;
    }
    const int device = current_device();
    const size_t shared_bytes = config.dynamicSmemBytes;
    const size_t granted =
        state.shared_bytes_granted.try_emplace({device, kernel}, kSharedWithoutAsking)
            .first->second;
    if (shared_bytes > granted) return cudaErrorInvalidValue;
    if (state.queue(config.stream)->device != device) return cudaErrorInvalidResourceHandle;
    if (const cudaError_t loaded = state.load_kernel(kernel); loaded != cudaSuccess) return loaded;
    ++state.counters.launches;
    state.enqueue(config.stream, [=, body = std::move(thread)] {
      memory().open_only(device);
      run_grid(grid.x, block.x, shared_bytes, body);
    });
    return cudaSuccess;
  });
}
