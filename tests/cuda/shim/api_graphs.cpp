// The runtime's calls for graphs that are captured from one stream.
#include <cuda_runtime_api.h>

#include "fault.h"
#include "runtime_state.h"

using namespace pagedkv::emulator;

namespace {

template <class Handle>
cudaError_t add_graph(RuntimeState& state, const Graph& graph, Handle* handle) {
  *handle = reinterpret_cast<Handle>(++state.handles);
  state.graphs[*handle] = graph;
  return cudaSuccess;
}

cudaError_t destroy_graph(const void* handle) {
  const auto destroy = [&](RuntimeState& state) {
    return state.graphs.erase(handle) > 0 ? cudaSuccess : cudaErrorInvalidValue;
  };
  return call(destroy, Effect::kDestroys);
}

}  // namespace

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return call([&](RuntimeState& state) {
    if (stream == nullptr || stream == cudaStreamLegacy) return cudaErrorStreamCaptureUnsupported;
    state.queue(stream)->capturing = true;
    state.captures[stream] = {.mode = mode};
    return add_graph(state, {}, &state.captures[stream].graph);
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     cudaStreamCaptureStatus* captureStatus_out,
                                     unsigned long long* /*id_out*/, cudaGraph_t* graph_out,
                                     const cudaGraphNode_t** /*dependencies_out*/,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edgeData_out*/,
#endif
                                     size_t* /*numDependencies_out*/) {
  const cudaError_t status = cudaStreamIsCapturing(stream, captureStatus_out);
  if (status != cudaSuccess || *captureStatus_out != cudaStreamCaptureStatusActive) return status;
  return call([&](RuntimeState& state) {
    *graph_out = state.captures.at(stream).graph;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  return call([&](RuntimeState& state) {
    state.queue(stream)->capturing = false;
    *pGraph = nullptr;
    const auto ended = state.captures.extract(stream);
    if (ended.empty()) return cudaErrorIllegalState;
    if (ended.mapped().invalidated) {
      state.graphs.erase(ended.mapped().graph);
      return cudaErrorStreamCaptureInvalidated;
    }
    *pGraph = ended.mapped().graph;
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return call(
      [&](RuntimeState& state) { return add_graph(state, state.graphs.at(graph), pGraphExec); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return call([&](RuntimeState& state) {
    const Graph& graph = state.graphs.at(graphExec);
    for (const auto& node : graph.nodes) state.enqueue(stream, node);
    state.enqueue(stream, [held = graph.user_objects] {});
    return cudaSuccess;
  });
}

// A destructor runs under the runtime's lock, so it hangs if it calls CUDA, which is forbidden.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* object_out, void* ptr, cudaHostFn_t destroy,
                                 unsigned initialRefcount, unsigned /*flags*/) {
  return call([&](RuntimeState& state) {
    if (initialRefcount != 1) fault("only one reference to a user object is emulated");
    *object_out = reinterpret_cast<cudaUserObject_t>(++state.handles);
    state.user_objects[*object_out] = {ptr, destroy};
    return cudaSuccess;
  });
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned /*count*/) {
  const auto release = [&](RuntimeState& state) {
    return state.user_objects.erase(object) > 0 ? cudaSuccess : cudaErrorInvalidValue;
  };
  return call(release, Effect::kDestroys);
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object,
                                      unsigned /*count*/, unsigned flags) {
  return call([&](RuntimeState& state) {
    if (flags != 0) fault("moving a reference to a graph is not emulated");
    state.graphs.at(graph).user_objects.push_back(state.user_objects.at(object));
    return cudaSuccess;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy_graph(graph); }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) { return destroy_graph(graphExec); }
