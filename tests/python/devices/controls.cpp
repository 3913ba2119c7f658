// What emulator.py calls, through ctypes. Each status is CUDA's.
#include <cuda_runtime_api.h>

#include "cuda/shim/emulator.h"

#pragma GCC visibility push(default)
extern "C" {

int emulator_configure(int unified, int eager) {
  pagedkv::emulator::configure({.unified = unified != 0, .eager = eager != 0});
  return cudaSuccess;
}

int emulator_count(pagedkv::emulator::Counters* counters) {
  *counters = pagedkv::emulator::counters();
  return cudaSuccess;
}

int emulator_set_device(int device) { return cudaSetDevice(device); }

int emulator_measure(size_t* free, size_t* total) { return cudaMemGetInfo(free, total); }

int emulator_allocate(void** start, size_t bytes) { return cudaMalloc(start, bytes); }

int emulator_copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

int emulator_make_stream(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
}

int emulator_destroy_stream(cudaStream_t stream) { return cudaStreamDestroy(stream); }

int emulator_synchronize(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

int emulator_begin_capture(cudaStream_t stream) {
  return cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
}

int emulator_end_capture(cudaStream_t stream, cudaGraphExec_t* graph) {
  cudaGraph_t captured = nullptr;
  cudaError_t status = cudaStreamEndCapture(stream, &captured);
  if (status == cudaSuccess) status = cudaGraphInstantiate(graph, captured, 0);
  return status == cudaSuccess ? cudaGraphDestroy(captured) : status;
}

int emulator_launch(cudaGraphExec_t graph, cudaStream_t stream) {
  return cudaGraphLaunch(graph, stream);
}

int emulator_order(cudaStream_t first, cudaStream_t then) {
  cudaEvent_t event = nullptr;
  cudaError_t status = cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  if (status == cudaSuccess) status = cudaEventRecord(event, first);
  if (status == cudaSuccess) status = cudaStreamWaitEvent(then, event, 0);
  return status == cudaSuccess ? cudaEventDestroy(event) : status;
}
}
#pragma GCC visibility pop
