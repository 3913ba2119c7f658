// The runtime's calls for streams and events.
#include <cuda_runtime_api.h>

#include "runtime_state.h"

using namespace pagedkv::emulator;

namespace {

// Work runs after this many queries of its event, so that a host that polls does not hang.
constexpr int kQueriesUntilDone = 100'000;

template <class Handle>
Handle new_handle(RuntimeState& state) {
  ++state.counters.allocations;
  ++state.counters.live;
  return reinterpret_cast<Handle>(++state.handles);
}

}  // namespace

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return call([&](RuntimeState& state) {
    *pStream = new_handle<cudaStream_t>(state);
    state.streams[*pStream] =
        state.devices[current_device()].create((flags & cudaStreamNonBlocking) == 0);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreate(cudaStream_t* pStream) {
  return cudaStreamCreateWithFlags(pStream, cudaStreamDefault);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto destroy = [&](RuntimeState& state) {
    if (state.streams.erase(stream) == 0) return cudaErrorInvalidResourceHandle;
    --state.counters.live;
    return cudaSuccess;
  };
  return call(destroy, Effect::kDestroys);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call([&](RuntimeState& state) {
    if (state.forbids_unsafe_call()) return cudaErrorStreamCaptureUnsupported;
    state.wait_for(state.enqueue(stream));
    return cudaSuccess;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return call([&](RuntimeState& state) {
    state.enqueue(stream, {}, state.event(event).mark);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  return call([&](RuntimeState& state) {
    const auto& queue = state.queue(stream);
    const Streams& streams = state.devices[queue->device];
    if (queue == streams.legacy() && streams.blocks_on_capture()) {
      return cudaErrorStreamCaptureImplicit;
    }
    *pCaptureStatus = cudaStreamCaptureStatusNone;
    if (queue->capturing) {
      *pCaptureStatus = state.captures.at(stream).invalidated ? cudaStreamCaptureStatusInvalidated
                                                              : cudaStreamCaptureStatusActive;
    }
    return cudaSuccess;
  });
}

// CUDA refuses only a bad mode here, so `fail_call` passes this call over. It does open a context.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  RuntimeState& state = runtime_state();
  const std::scoped_lock lock(state.mutex);
  state.has_context[current_device()] = true;
  std::swap(*mode, capture_mode());
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call([&](RuntimeState& state) {
    *event = new_handle<cudaEvent_t>(state);
    state.events[*event].device = current_device();
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const auto destroy = [&](RuntimeState& state) {
    if (state.events.erase(event) == 0) return cudaErrorInvalidResourceHandle;
    --state.counters.live;
    return cudaSuccess;
  };
  return call(destroy, Effect::kDestroys);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call([&](RuntimeState& state) {
    Event& recorded = state.event(event);
    if (recorded.device != state.queue(stream)->device) return cudaErrorInvalidResourceHandle;
    recorded.mark = state.enqueue(stream);
    recorded.queries = 0;
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call([&](RuntimeState& state) {
    if (state.forbids_unsafe_call()) return cudaErrorStreamCaptureUnsupported;
    Event& asked = state.event(event);
    // An event with nothing to wait for is done at once, so memory that it guards is reused early.
    if (!asked.mark.follows_work() || ++asked.queries == kQueriesUntilDone) asked.mark.reach();
    return asked.mark.is_reached() ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&](RuntimeState& state) {
    if (state.forbids_unsafe_call()) return cudaErrorStreamCaptureUnsupported;
    state.wait_for(state.event(event).mark);
    return cudaSuccess;
  });
}
