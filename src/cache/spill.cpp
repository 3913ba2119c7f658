// Fits the spill file and the back end's memory to the pool, with no system call under the cache's
// lock.
#include <exception>
#include <vector>

#include "cache/impl.h"

namespace pagedkv::detail {

void CacheImpl::grow_spill(int64_t bytes) {
  spill_file->grow(bytes);
  const std::scoped_lock lock(mutex);
  manager.pool().set_spill_file_bytes(spill_file->size());
}

void CacheImpl::shrink_spill() {
  if (!spill_file) return;
  const std::scoped_lock resizing(resize_mutex);
  std::unique_lock lock(mutex);
  const int64_t bytes = manager.pool().trim_spill();
  lock.unlock();
  spill_file->shrink(bytes);
}

void CacheImpl::discard_empty_slabs() {
  const std::scoped_lock resizing(resize_mutex);
  std::unique_lock lock(mutex);
  const std::vector<Range> ranges = manager.pool().withhold_empty_slabs();
  lock.unlock();
  std::exception_ptr error;
  try {
    for (const Range range : ranges) backend->discard(range);
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  manager.pool().end_withholding();
  if (error) std::rethrow_exception(error);
}

}  // namespace pagedkv::detail
