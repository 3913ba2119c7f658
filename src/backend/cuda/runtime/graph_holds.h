// Lets a CUDA graph keep alive the memory that its kernels use.
#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "backend/cuda/runtime/api.h"

namespace pagedkv::cuda {

/// It must never be destroyed, since CUDA may call back at any time. Its GPU must be the current
/// one whenever it is used.
/// Threads: calls may overlap.
class GraphHolds {
 public:
  /// Keeps `owner` until the graph that `stream` is being captured into, its copies and their
  /// launches are all gone.
  void add(std::shared_ptr<void> owner, cudaStream_t stream);

  /// Drops the owners whose graphs are gone. CUDA's callback cannot, since it may not call CUDA.
  void collect() noexcept;

 private:
  struct Hold;
  static void release(void* hold);

  std::mutex mutex_;
  std::list<std::shared_ptr<void>> released_;
};

}  // namespace pagedkv::cuda
