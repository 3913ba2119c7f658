// Lets work on any stream use the same memory, one piece of work after another.
#pragma once

#include <mutex>

#include "backend/cuda/runtime/api.h"

namespace pagedkv::cuda {

/// Its GPU must be the current one whenever it is made, used or destroyed.
class Turns {
 public:
  /// What is enqueued on `stream` during its life runs after the work of all earlier turns. The
  /// host waits only for another thread to finish enqueuing.
  class Turn {
   public:
    Turn(Turns& turns, cudaStream_t stream);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    std::scoped_lock<std::mutex> lock_;
    cudaEvent_t end_;
    cudaStream_t stream_;
  };

  /// Makes later work on `stream` wait for all turns so far. It is for destructors.
  void precede(cudaStream_t stream) noexcept;

  /// The same for the host.
  void wait() noexcept { clear_error(cudaEventSynchronize(end_.get())); }

  /// Calls `change` once the GPU has done the work of all earlier turns, and before the next one.
  template <class Change>
  void between(const Change& change) {
    const std::scoped_lock lock(mutex_);
    check(cudaEventSynchronize(end_.get()), "run earlier work");
    change();
  }

 private:
  std::mutex mutex_;
  Event end_ = make_event();  // Of the latest turn.
};

}  // namespace pagedkv::cuda
