#pragma once

#include <cstddef>
#include <functional>

#include "pagedkv/export.h"

namespace pagedkv {

/// Gives the kernels their threads. Implement it to run pagedkv on a thread pool of your own.
class PAGEDKV_API Executor {
 public:
  virtual ~Executor() = default;

  /// Calls `task(i)` once for each i below `count`, on any threads, and returns when all are done.
  /// Long tasks come first, so handing them out in rising order balances best. Tasks do not throw,
  /// wait for each other or call back. Results never depend on the order or the thread count.
  /// Threads: steps that run at once call this at once.
  virtual void parallel_for(size_t count, const std::function<void(size_t)>& task) = 0;
};

}  // namespace pagedkv
