// The runtime's calls for graphs that are captured from one stream.
#include <cuda_runtime_api.h>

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
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  return call([&](RuntimeState& state) {
    state.queue(stream)->capturing = false;
    *pGraph = nullptr;
    const auto ended = state.captures.extract(stream);
    if (ended.empty()) return cudaErrorIllegalState;
    if (ended.mapped().invalidated) return cudaErrorStreamCaptureInvalidated;
    return add_graph(state, ended.mapped().graph, pGraph);
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return call(
      [&](RuntimeState& state) { return add_graph(state, state.graphs.at(graph), pGraphExec); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return call([&](RuntimeState& state) {
    for (const auto& node : state.graphs.at(graphExec)) state.enqueue(stream, node);
    return cudaSuccess;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy_graph(graph); }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) { return destroy_graph(graphExec); }
