#include "runtime_state.h"

#include "allocations.h"
#include "fault.h"

namespace pagedkv::emulator {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

}  // namespace

RuntimeState& runtime_state() {
  static auto* const instance =
      new RuntimeState;  // Destructors of other statics may still call CUDA.
  return *instance;
}

const std::shared_ptr<Queue>& RuntimeState::queue(cudaStream_t stream) {
  if (stream == nullptr || stream == cudaStreamLegacy) return devices[current_device()].legacy();
  const auto found = streams.find(stream);
  if (found == streams.end()) fault("the stream was destroyed, or never created");
  return found->second;
}

Event& RuntimeState::event(cudaEvent_t handle) {
  const auto found = events.find(handle);
  if (found == events.end()) fault("the event was destroyed, or never created");
  return found->second;
}

StreamPosition RuntimeState::enqueue(cudaStream_t stream, std::function<void()> run,
                                     StreamPosition after) {
  const std::shared_ptr<Queue>& target = queue(stream);
  if (target->capturing) {
    if (!run) fault("a stream that is being captured was given an event, or waited for");
    graphs.at(captures.at(stream).graph).nodes.push_back(std::move(run));
    return {};
  }
  StreamPosition mark = devices[target->device].enqueue(target, std::move(run), std::move(after));
  if (settings.eager) mark.reach();
  return mark;
}

cudaError_t RuntimeState::load_kernel(const void* kernel) {
  const std::pair key(current_device(), kernel);
  if (!loaded_kernels.contains(key) && memory().free_bytes(key.first) == 0) {
    return cudaErrorMemoryAllocation;
  }
  loaded_kernels.insert(key);
  return cudaSuccess;
}

void RuntimeState::wait_for(const StreamPosition& mark) {
  ++counters.synchronisations;
  mark.reach();
}

void RuntimeState::wait_for_device(int device) {
  ++counters.synchronisations;
  devices[device].finish();
}

bool RuntimeState::forbids_unsafe_call() {
  if (capture_mode() == cudaStreamCaptureModeRelaxed) return false;
  bool forbidden = false;
  for (auto& [stream, capture] : captures) {
    const bool forbids = capture.thread == std::this_thread::get_id()
                             ? capture.mode != cudaStreamCaptureModeRelaxed
                             : capture.mode == cudaStreamCaptureModeGlobal &&
                                   capture_mode() == cudaStreamCaptureModeGlobal;
    if (forbids) forbidden = capture.invalidated = true;
  }
  return forbidden;
}

cudaStreamCaptureMode& capture_mode() {
  thread_local cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  return mode;
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

cudaError_t call(const std::function<cudaError_t(RuntimeState&)>& body, Effect effect) {
  RuntimeState& state = runtime_state();
  const std::scoped_lock lock(state.mutex);
  ++state.counters.calls;
  const bool fails = state.calls_until_failure > 0 && --state.calls_until_failure == 0;
  cudaError_t status = cudaSuccess;
  if (!fails || effect == Effect::kDestroys) status = body(state);
  if (fails) status = cudaErrorUnknown;
  if (effect != Effect::kDescribes) state.has_context[current_device()] = true;
  memory().close();
  if (status != cudaSuccess && status != cudaErrorNotReady) last_error = status;
  return status;
}

void configure(const Settings& settings) {
  RuntimeState& state = runtime_state();
  const std::scoped_lock lock(state.mutex);
  for (Streams& device : state.devices) device.finish();
  if (settings.gpu != state.settings.gpu) state.shared_bytes_granted.clear();
  state.loaded_kernels.clear();
  state.settings = settings;
  memory().set_unified(settings.unified);
}

Counters counters() {
  const std::scoped_lock lock(runtime_state().mutex);
  return runtime_state().counters;
}

bool has_context(int device) {
  const std::scoped_lock lock(runtime_state().mutex);
  return runtime_state().has_context.at(device);
}

void forget_context(int device) {
  const std::scoped_lock lock(runtime_state().mutex);
  runtime_state().has_context.at(device) = false;
}

bool fail_call(int64_t n) {
  const std::scoped_lock lock(runtime_state().mutex);
  return std::exchange(runtime_state().calls_until_failure, n) > 0;
}

}  // namespace pagedkv::emulator

cudaError_t cudaGetLastError() { return std::exchange(pagedkv::emulator::last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return pagedkv::emulator::last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorNotReady:
      return "device not ready";
    case cudaErrorStreamCaptureImplicit:
      return "the legacy stream would depend on a capture";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    default:
      return "unknown error";
  }
}
