#pragma once

#include <cstdint>

namespace pagedkv {

/// A number that changes in the child at every fork(). Locks and threads that were made while it
/// had another value belong to an ancestor, and must not be used.
uint64_t process_generation();

/// The number of CPUs that this process may run on.
int64_t available_cpus();

}  // namespace pagedkv
