// Orders the work on one cache's pages between streams, without making the host wait.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "backend/cuda/runtime/api.h"

namespace pagedkv::cuda {

/// An access is a step, a read or a transfer. A page passes from one access to another only after
/// the first has ended on the host, so each access waits, on the GPU, for all that ended before it
/// began. Accesses that are open together share no slot that either writes, and may overlap.
class Timeline {
 public:
  /// Work on one stream. The cache's GPU must be the current one when it begins and ends.
  class Access {
   public:
    Access(Timeline& timeline, cudaStream_t stream);
    Access(const Access&) = delete;
    Access& operator=(const Access&) = delete;
    ~Access();

   private:
    Timeline& timeline_;
    cudaStream_t stream_;
    std::vector<std::shared_ptr<Event>> awaited_;
    std::shared_ptr<Event> end_;
  };

  /// Waits for every access.
  ~Timeline();

 private:
  std::mutex mutex_;
  // The end of each finished access, until a later one that waited for it has finished too.
  std::vector<std::shared_ptr<Event>> ends_;
  size_t open_ = 0;
};

}  // namespace pagedkv::cuda
