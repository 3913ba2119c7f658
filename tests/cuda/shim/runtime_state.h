// The state behind the emulated runtime's calls.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "emulator.h"
#include "streams.h"

namespace pagedkv::emulator {

inline constexpr int kDevices = 2;

struct Event {
  int device = 0;
  StreamPosition mark;
  int queries = 0;
};

/// The work of one stream, with the arguments that it had when it was captured.
struct Graph {
  std::vector<std::function<void()>> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
};

struct Capture {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
  cudaGraph_t graph = nullptr;
};

struct RuntimeState {
  std::mutex mutex;
  Settings settings;
  Counters counters;
  int64_t calls_until_failure = 0;
  std::array<Streams, kDevices> devices{Streams(0), Streams(1)};
  std::array<bool, kDevices> has_context{};

  uintptr_t handles = 0x100;  ///< None is given out twice, so a stale one is always noticed.
  std::map<cudaStream_t, std::shared_ptr<Queue>> streams;
  std::map<cudaEvent_t, Event> events;
  std::map<cudaStream_t, Capture> captures;
  std::map<const void*, Graph> graphs;  ///< Instantiated ones too.
  std::map<cudaUserObject_t, std::shared_ptr<void>> user_objects;
  std::set<std::pair<int, const void*>> loaded_kernels;             ///< By device and kernel.
  std::map<std::pair<int, const void*>, int> shared_bytes_granted;  ///< By device and kernel.

  const std::shared_ptr<Queue>& queue(cudaStream_t stream);
  Event& event(cudaEvent_t handle);
  /// A stream under capture only records `run`. Events on it are not emulated.
  StreamPosition enqueue(cudaStream_t stream, std::function<void()> run = {},
                         StreamPosition after = {});
  /// As with lazy loading, a kernel's first use on the current GPU fails if that is full.
  cudaError_t load_kernel(const void* kernel);
  void wait_for(const StreamPosition& mark);
  void wait_for_device(int device);

  /// Whether a capture forbids this thread to allocate, free, query or wait. The attempt ruins each
  /// capture that does. The rules are those of `cudaThreadExchangeStreamCaptureMode`.
  bool forbids_unsafe_call();
};

RuntimeState& runtime_state();

/// The calling thread's.
int& current_device();
cudaStreamCaptureMode& capture_mode();

enum class Effect : uint8_t {
  kAny,
  kDestroys,
  kDescribes,  ///< It needs no context.
};

/// One call of the runtime: takes the lock, counts, fails on request and keeps the last error.
cudaError_t call(const std::function<cudaError_t(RuntimeState&)>& body,
                 Effect effect = Effect::kAny);

}  // namespace pagedkv::emulator
