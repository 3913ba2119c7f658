#include "backend/cuda/runtime/uploads.h"

#include <algorithm>
#include <bit>

namespace pagedkv::cuda {
namespace {

// How far the host may run ahead of the GPU before it waits, which bounds the pool's memory.
constexpr size_t kMaxInFlight = 64;
constexpr int64_t kLeastBytes = 16 << 10;

/// Allocating can stall the GPU, so a plan that grows by a little must not need it each time.
int64_t with_room(int64_t bytes) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max(bytes, kLeastBytes))));
}

}  // namespace

void UploadPool::trim() {
  const std::scoped_lock lock(mutex_);
  released_.remove_if([](const Buffer& buffer) { return is_done(buffer.released); });
}

std::list<UploadPool::Buffer> UploadPool::take(int64_t host_bytes, int64_t device_bytes) {
  std::list<Buffer> taken;
  {
    const std::scoped_lock lock(mutex_);
    auto found = std::ranges::find_if(released_, [&](const Buffer& buffer) {
      return buffer.host_bytes >= host_bytes && buffer.device_bytes >= device_bytes &&
             is_done(buffer.released);
    });
    // Freeing a buffer waits for the GPU, so one that is too small is replaced only in a full pool.
    if (found == released_.end() && released_.size() >= kMaxInFlight) found = released_.begin();
    if (found != released_.end()) taken.splice(taken.end(), released_, found);
  }
  if (taken.empty()) {
    taken.emplace_back().released = make_event();
  } else if (!is_done(taken.front().released)) {
    check(cudaEventSynchronize(taken.front().released.get()), "run earlier work");
  }
  Buffer& buffer = taken.front();
  if (buffer.host_bytes < host_bytes) {
    buffer.host.reset();
    buffer.host = allocate_pinned(buffer.host_bytes = with_room(host_bytes));
  }
  if (buffer.device_bytes < device_bytes) {
    buffer.device.reset();
    buffer.device = allocate_device(buffer.device_bytes = with_room(device_bytes));
  }
  return taken;
}

Upload::Upload(UploadPool& pool, const UploadList& arrays, cudaStream_t stream,
               int64_t scratch_bytes)
    : pool_(pool),
      stream_(stream),
      sent_(arrays.bytes_),
      buffer_(pool.take(sent_, sent_ + scratch_bytes)) {
  if (sent_ == 0) return;
  const UploadPool::Buffer& buffer = buffer_.front();
  for (const UploadList::Array& array : arrays.arrays_) {
    std::ranges::copy(array.bytes, buffer.host.get() + array.offset);
  }
  check(cudaMemcpyAsync(buffer.device.get(), buffer.host.get(), sent_, cudaMemcpyHostToDevice,
                        stream),
        "upload a plan");
}

Upload::~Upload() {
  const cudaError_t status = cudaEventRecord(buffer_.front().released.get(), stream_);
  if (status != cudaSuccess) {
    // Without the event nothing would tell when the buffer is idle, so wait and then free it.
    clear_error(status);
    clear_error(cudaDeviceSynchronize());
    return;
  }
  const std::scoped_lock lock(pool_.mutex_);
  pool_.released_.splice(pool_.released_.end(), buffer_);
}

}  // namespace pagedkv::cuda
