#pragma once

#include <cstdint>

namespace pagedkv {

/// A number that changes in the child at every fork(). Locks and threads that were made while it
/// had another value belong to an ancestor, and must not be used.
uint64_t process_generation();

}  // namespace pagedkv
