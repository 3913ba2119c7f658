// How a cache ends: by losing its last reference, in the garbage collector, or at exit.
//
// Its pending writes are finished on another thread. A finalizer can run anywhere, even inside a
// store or under the lock that a store needs, so it must be free to stop waiting for them.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "arguments.h"
#include "pagedkv/cache.h"
#include "python_store.h"

namespace pagedkv::python {

struct CacheAndStores {
  Cache cache;
  bool has_stores = false;
  std::vector<std::shared_ptr<PythonStore>> python_stores;
};

/// Every call needs the GIL.
class CacheOwner {
 public:
  explicit CacheOwner(CacheAndStores parts);
  CacheOwner(const CacheOwner&) = delete;
  CacheOwner& operator=(const CacheOwner&) = delete;
  /// Waits for the writes, but not for a Python store that has stopped answering, nor past Ctrl-C.
  ~CacheOwner();

  [[nodiscard]] Cache& cache() const { return parts_->cache; }
  [[nodiscard]] bool has_stores() const { return parts_->has_stores; }

  void note_step() { idle_collections_ = 0; }

  /// The collector closes the files and sockets of a store that it takes. So it is shown a store
  /// only while nothing is left to write, and that must not change during a collection.
  void start_collection(bool full) noexcept;
  void end_collection() { shown_ = false; }
  /// Shows the collector the Python stores, which may refer back to the cache.
  int traverse(visitproc visit, void* arg) const;
  /// The collector has found the cache to be garbage. This never waits.
  void finalize() noexcept;

 private:
  std::shared_ptr<CacheAndStores> parts_;
  bool shown_ = false;
  int64_t idle_collections_ = 0;  // The full collections since the last step.
  bool finalized_ = false;        // Its stores then belong to the pending writes.
};

/// Call it as a collection of that generation starts, and as it ends.
void note_collection(bool starts, int generation);

/// Waits for the writes of all caches, dropped ones too. Returns false if it gave up on a Python
/// store that had stopped answering. Errors: whatever a signal handler raises.
bool finish_writes();

/// Stops all calls into Python, and waits for those under way unless `finish_writes` gave up.
void shut_down();

/// Call it in a forked child, whose inherited caches have no threads.
void forget_caches();

}  // namespace pagedkv::python
