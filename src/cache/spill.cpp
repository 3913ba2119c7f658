// Resizes the spill file to fit the pool's spill region, with no I/O under the cache's lock.
#include "cache/impl.h"

namespace pagedkv::detail {

void CacheImpl::grow_spill(int64_t bytes) {
  spill_file->grow(bytes);
  const std::scoped_lock lock(mutex);
  manager.pool().set_spill_file_bytes(spill_file->size());
}

void CacheImpl::shrink_spill() {
  if (!spill_file) return;
  const std::scoped_lock resizing(spill_mutex);
  std::unique_lock lock(mutex);
  const int64_t bytes = manager.pool().trim_spill();
  lock.unlock();
  spill_file->shrink(bytes);
}

}  // namespace pagedkv::detail
