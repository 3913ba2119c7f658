// The runtime's calls for memory. Each waits no more than "API synchronization behavior" in the
// runtime's manual promises.
#include <cuda_runtime_api.h>

#include <cstring>
#include <vector>

#include "allocations.h"
#include "fault.h"
#include "runtime_state.h"

using namespace pagedkv::emulator;

namespace {

cudaError_t allocate(void** start, size_t bytes, bool pinned) {
  return call([&](RuntimeState& state) {
    *start = nullptr;
    if (state.forbids_unsafe_call()) return cudaErrorStreamCaptureUnsupported;
    if (bytes == 0) return cudaSuccess;
    *start = memory().allocate(bytes, current_device(), pinned);
    if (*start == nullptr) return cudaErrorMemoryAllocation;
    ++state.counters.allocations;
    ++state.counters.live;
    return cudaSuccess;
  });
}

cudaError_t give_back(void* start, bool pinned) {
  const auto destroy = [&](RuntimeState& state) {
    if (state.forbids_unsafe_call()) return cudaErrorStreamCaptureUnsupported;
    if (start == nullptr) return cudaSuccess;
    const Allocation* allocation = memory().find(start);
    if (allocation == nullptr) return cudaErrorInvalidValue;
    state.wait_for_device(allocation->device);
    if (!memory().free(start, pinned)) return cudaErrorInvalidValue;
    --state.counters.live;
    return cudaSuccess;
  };
  return call(destroy, Effect::kDestroys);
}

enum class Space : uint8_t { kPageable, kPinned, kDevice, kOverrun };

Space space_of(const void* start, size_t bytes) {
  const Allocation* allocation = memory().find(start);
  if (allocation == nullptr) return Space::kPageable;
  if (!allocation->holds(start, bytes)) return Space::kOverrun;
  return allocation->pinned ? Space::kPinned : Space::kDevice;
}

bool agrees(cudaMemcpyKind kind, Space to, Space from) {
  if (to == Space::kOverrun || from == Space::kOverrun) return false;
  if (kind == cudaMemcpyDefault || memory().unified()) return true;
  const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  return to_device == (to == Space::kDevice) && from_device == (from == Space::kDevice);
}

cudaError_t copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream,
                 bool synchronous) {
  return call([&](RuntimeState& state) {
    if (bytes == 0) return cudaSuccess;
    const Space target = space_of(to, bytes);
    const Space source = space_of(from, bytes);
    if (!agrees(kind, target, source)) return cudaErrorInvalidValue;
    if (target == Space::kDevice && source != Space::kDevice) ++state.counters.uploads;

    if (state.queue(stream)->capturing &&
        (source == Space::kPageable || target == Space::kPageable)) {
      fault("a graph would copy to or from memory that is not pinned");
    }
    if (source == Space::kPageable && target == Space::kDevice) {
      // The call returns once the bytes are staged, which may be before they arrive.
      state.wait_for(synchronous ? state.enqueue(stream) : StreamPosition{});
      const auto* first = static_cast<const std::byte*>(from);
      state.enqueue(stream, [to, staged = std::vector(first, first + bytes)] {
        memory().open(to);
        std::memcpy(to, staged.data(), staged.size());
      });
      return cudaSuccess;
    }
    const StreamPosition done = state.enqueue(stream, [=] {
      memory().open(to);
      memory().open(from);
      std::memcpy(to, from, bytes);
    });
    const bool within_host = target != Space::kDevice && source != Space::kDevice;
    const bool within_device = target == Space::kDevice && source == Space::kDevice;
    if (within_host || (synchronous && !within_device)) {
      state.wait_for(done);
    } else if (target == Space::kPageable) {
      state.wait_for({});  // CUDA may wait here, so it counts, but no work is forced to run.
    }
    return cudaSuccess;
  });
}

}  // namespace

cudaError_t cudaMalloc(void** devPtr, size_t size) { return allocate(devPtr, size, false); }

cudaError_t cudaMallocHost(void** ptr, size_t size) { return allocate(ptr, size, true); }

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned /*flags*/) {
  return allocate(pHost, size, true);
}

cudaError_t cudaFree(void* devPtr) { return give_back(devPtr, false); }

cudaError_t cudaFreeHost(void* ptr) { return give_back(ptr, true); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call([&](RuntimeState&) {
    *free = memory().free_bytes(current_device());
    *total = Memory::kBytesPerDevice;
    return cudaSuccess;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  return call([&](RuntimeState&) {
    *attributes = {};
    attributes->device = cudaInvalidDeviceId;
    const Allocation* allocation = memory().find(ptr);
    if (allocation == nullptr && !memory().unified()) return cudaSuccess;
    const bool pinned = allocation != nullptr && allocation->pinned;
    attributes->type = pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = allocation != nullptr ? allocation->device : current_device();
    attributes->devicePointer = const_cast<void*>(ptr);
    if (pinned) attributes->hostPointer = attributes->devicePointer;
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind kind) {
  return copy(dst, src, count, kind, nullptr, /*synchronous=*/true);
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return copy(dst, src, count, kind, stream, /*synchronous=*/false);
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return call([&](RuntimeState& state) {
    if (count == 0) return cudaSuccess;
    if (!agrees(cudaMemcpyHostToDevice, space_of(devPtr, count), Space::kPageable)) {
      return cudaErrorInvalidValue;
    }
    state.enqueue(stream, [=] {
      memory().open(devPtr);
      std::memset(devPtr, value, count);
    });
    return cudaSuccess;
  });
}

cudaError_t cudaMemset(void* devPtr, int value, size_t count) {
  return cudaMemsetAsync(devPtr, value, count, nullptr);
}
