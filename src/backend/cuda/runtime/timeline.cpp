#include "backend/cuda/runtime/timeline.h"

#include <algorithm>

namespace pagedkv::cuda {

Timeline::Access::Access(Timeline& timeline, cudaStream_t stream)
    : timeline_(timeline), stream_(stream), end_(std::make_shared<Event>(make_event())) {
  const std::scoped_lock lock(timeline.mutex_);
  awaited_ = timeline.ends_;
  for (const auto& end : awaited_) {
    check(cudaStreamWaitEvent(stream, end->get(), 0), "order work between streams");
  }
  timeline.ends_.reserve(timeline.ends_.size() + timeline.open_ + 1);  // Ending must not fail.
  ++timeline.open_;
}

Timeline::Access::~Access() {
  const bool recorded = record_or_wait(end_->get(), stream_);
  const std::scoped_lock lock(timeline_.mutex_);
  --timeline_.open_;
  if (!recorded) return;
  std::erase_if(timeline_.ends_,
                [&](const auto& end) { return std::ranges::count(awaited_, end); });
  timeline_.ends_.push_back(end_);
}

Timeline::~Timeline() {
  for (const auto& end : ends_) clear_error(cudaEventSynchronize(end->get()));
}

}  // namespace pagedkv::cuda
