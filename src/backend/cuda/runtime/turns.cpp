#include "backend/cuda/runtime/turns.h"

namespace pagedkv::cuda {

Turns::Turn::Turn(Turns& turns, cudaStream_t stream)
    : lock_(turns.mutex_), end_(turns.end_.get()), stream_(stream) {
  check(cudaStreamWaitEvent(stream, end_, 0), "order work between streams");
}

Turns::Turn::~Turn() { record_or_wait(end_, stream_); }

void Turns::precede(cudaStream_t stream) noexcept {
  const cudaError_t status = cudaStreamWaitEvent(stream, end_.get(), 0);
  clear_error(status);
  if (status != cudaSuccess) wait();
}

}  // namespace pagedkv::cuda
