#include "backend/cuda/runtime/graph_holds.h"

#include <tuple>
#include <utility>

namespace pagedkv::cuda {

struct GraphHolds::Hold {
  GraphHolds& holds;
  std::list<std::shared_ptr<void>> owner;  // A list of one, which is spliced without allocating.
};

void GraphHolds::release(void* hold) {
  const std::unique_ptr<Hold> ended(static_cast<Hold*>(hold));
  const std::scoped_lock lock(ended->holds.mutex_);
  ended->holds.released_.splice(ended->holds.released_.end(), ended->owner);
}

void GraphHolds::add(std::shared_ptr<void> owner, cudaStream_t stream) {
  constexpr std::string_view kWhat = "tie a plan to a graph";
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), kWhat);
  // An earlier call has ruined the capture, which the launches will report.
  if (status != cudaStreamCaptureStatusActive) return;
  std::unique_ptr<Hold> hold(new Hold{*this, {std::move(owner)}});
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(&object, hold.get(), release, 1, cudaUserObjectNoDestructorSync),
        kWhat);
  std::ignore = hold.release();
  const cudaError_t retained = cudaGraphRetainUserObject(graph, object, 1, 0);
  clear_error(cudaUserObjectRelease(object, 1));
  check(retained, kWhat);
}

void GraphHolds::collect() noexcept {
  std::list<std::shared_ptr<void>> dropped;  // They go after the lock, since they call CUDA.
  const std::scoped_lock lock(mutex_);
  dropped.swap(released_);
}

}  // namespace pagedkv::cuda
