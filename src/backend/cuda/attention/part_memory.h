// The memory for partial results. A call needs it only until its merge, so all calls share one.
#pragma once

#include <atomic>
#include <cstdint>

#include "backend/cuda/runtime/turns.h"

namespace pagedkv::cuda {

/// Its GPU must be the current one whenever it is made, used or destroyed.
/// Threads: calls may overlap.
class PartMemory {
 public:
  /// The work that is enqueued on `stream` during its life has the memory to itself.
  class Use {
   public:
    Use(PartMemory& parts, cudaStream_t stream) : turn_(parts.turns_, stream), parts_(parts) {}

    [[nodiscard]] float* data() const { return reinterpret_cast<float*>(parts_.memory_.get()); }

   private:
    Turns::Turn turn_;
    PartMemory& parts_;
  };

  /// If there are fewer `bytes` so far, it allocates, and waits for the work that uses the old
  /// ones.
  void reserve(int64_t bytes) {
    if (bytes <= bytes_) return;
    DeviceMemory larger = allocate_device(bytes);
    turns_.between([&] {
      if (bytes <= bytes_) return;
      memory_.swap(larger);
      bytes_ = bytes;
    });
  }

 private:
  Turns turns_;
  DeviceMemory memory_;
  std::atomic<int64_t> bytes_ = 0;
};

}  // namespace pagedkv::cuda
