// Helpers for the tests that only a GPU has.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "cuda/device_array.h"

#ifdef PAGEDKV_EMULATED
#include "cuda/shim/emulator.h"
#endif

namespace pagedkv::test {

/// Fails the test if no tensor core works during its life. Only the emulation can tell.
class ExpectTensorCores {
 public:
#ifdef PAGEDKV_EMULATED
  ~ExpectTensorCores() { EXPECT_GT(emulator::tensor_products(), before_); }

 private:
  int64_t before_ = emulator::tensor_products();
#else
  ~ExpectTensorCores() {}  // Without this, its instances would be unused variables.
#endif
};

inline size_t free_bytes() {
  size_t free = 0;
  size_t total = 0;
  must(cudaMemGetInfo(&free, &total));
  return free;
}

using OwnedStream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;

/// It neither waits for the default stream nor holds it up.
inline OwnedStream independent_stream() {
  cudaStream_t stream = nullptr;
  must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, &cudaStreamDestroy};
}

}  // namespace pagedkv::test
