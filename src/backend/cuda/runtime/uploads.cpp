#include "backend/cuda/runtime/uploads.h"

#include <algorithm>
#include <bit>

#include "base/check.h"

namespace pagedkv::cuda {
namespace {

constexpr int64_t kLeastArena = 1 << 20;

/// The size of an arena in which such uploads let the host run a few steps ahead of the GPU.
int64_t room_for(int64_t upload_bytes) {
  return upload_bytes + 3 * std::min<int64_t>(upload_bytes, 8 << 20);
}

}  // namespace

void UploadPool::reserve(int64_t upload_bytes) {
  const std::scoped_lock lock(mutex_);
  const auto suffices = [&](const Arena& arena) {
    return arena.reserved && arena.bytes >= room_for(upload_bytes);
  };
  if (std::ranges::any_of(arenas_, suffices)) return;
  arenas_.emplace_front(room_for(upload_bytes), memory_).reserved = true;
}

void UploadPool::trim() {
  const std::scoped_lock lock(mutex_);
  reclaim();
  arenas_.remove_if([](const Arena& arena) { return !arena.reserved && arena.taken.empty(); });
}

/// Stops at the first region whose work is not done, so that a call costs few queries.
void UploadPool::reclaim() {
  while (!released_.empty() && is_done(released_.front().released)) {
    released_.front().arena->taken.erase(released_.front().start);
    spare_.splice(spare_.end(), released_, released_.begin());
  }
}

/// Takes the first gap that is large enough, if there is one.
bool UploadPool::place(Region& region, int64_t bytes) {
  for (Arena& arena : arenas_) {
    int64_t gap = 0;
    for (const auto& [start, end] : arena.taken) {
      if (start - gap >= bytes) break;
      gap = end;
    }
    if (arena.bytes - gap < bytes) continue;
    arena.taken.emplace(gap, gap + bytes);
    region.arena = &arena;
    region.start = gap;
    return true;
  }
  return false;
}

std::list<UploadPool::Region> UploadPool::take(int64_t bytes) {
  bytes = round_up(std::max<int64_t>(bytes, 1), UploadList::kAlignment);
  std::unique_lock lock(mutex_);
  reclaim();
  std::list<Region> taken;
  if (spare_.empty()) spare_.emplace_back();
  taken.splice(taken.end(), spare_, spare_.begin());
  while (!place(taken.front(), bytes)) {
    const auto oldest = std::ranges::find_if(
        released_, [&](const Region& region) { return region.arena->bytes >= room_for(bytes); });
    if (oldest == released_.end()) {
      const auto wanted = static_cast<uint64_t>(std::max(room_for(bytes), kLeastArena));
      arenas_.emplace_back(static_cast<int64_t>(std::bit_ceil(wanted)), memory_);
      continue;
    }
    std::list<Region> awaited;
    awaited.splice(awaited.end(), released_, oldest);
    lock.unlock();
    const cudaError_t status = cudaEventSynchronize(awaited.front().released.get());
    lock.lock();
    if (status == cudaSuccess) awaited.front().arena->taken.erase(awaited.front().start);
    std::list<Region>& home = status == cudaSuccess ? spare_ : released_;
    home.splice(home.begin(), awaited);
    check(status, "run earlier work");
  }
  return taken;
}

// Once it has delegated, the destructor gives the region back even if a copy fails.
Upload::Upload(UploadPool& pool, const UploadList& arrays, cudaStream_t stream,
               int64_t scratch_bytes)
    : Upload(pool, stream, arrays.bytes_, arrays.bytes_ + scratch_bytes) {
  std::byte* host = region_.front().arena->host.get() + region_.front().start;
  const auto send = [&](void* to, int64_t offset, size_t bytes) {
    if (bytes == 0) return;
    check(cudaMemcpyAsync(to, host + offset, bytes, cudaMemcpyHostToDevice, stream),
          "upload a plan");
  };
  bool uses_region = false;
  for (const UploadList::Array& array : arrays.arrays_) {
    std::ranges::copy(array.bytes, host + array.offset);
    if (array.to != nullptr) send(array.to, array.offset, array.bytes.size());
    uses_region |= array.to == nullptr;
  }
  if (uses_region) send(device(), 0, sent_);
}

Upload::~Upload() {
  record_or_wait(region_.front().released.get(), stream_);
  const std::scoped_lock lock(pool_.mutex_);
  pool_.released_.splice(pool_.released_.end(), region_);
}

void upload_now(UploadPool& pool, const UploadList& arrays) {
  const OwnedStream stream = make_stream();
  const Upload upload(pool, arrays, stream.get());
  check(cudaStreamSynchronize(stream.get()), "upload a plan");
}

}  // namespace pagedkv::cuda
