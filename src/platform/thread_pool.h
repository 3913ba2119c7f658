#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "pagedkv/executor.h"

namespace pagedkv {

/// A pool of `threads`, the caller among them. It sleeps when idle, and starts new workers in a
/// forked child.
std::shared_ptr<Executor> make_thread_pool(int64_t threads);

/// The pool that is used when the host names none: one thread for each CPU.
std::shared_ptr<Executor> default_executor();

/// Runs tasks on `executor`, or on this thread when waking others would cost more than `work`, the
/// rough count of bytes moved or of multiply-adds. The first exception of a task cancels the tasks
/// that have not started, and is rethrown.
void run_tasks(Executor& executor, int64_t count, int64_t work,
               const std::function<void(int64_t)>& task);

}  // namespace pagedkv
