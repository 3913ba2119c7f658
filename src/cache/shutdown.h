// Ends a cache's writes to its stores in stages. This is not public: the Python module needs it,
// because its garbage collector must not block. A shared library exports it for that module alone.
#pragma once

#include <chrono>
#include <optional>

#include "pagedkv/cache.h"
#include "pagedkv/export.h"

namespace pagedkv {

/// Whether `Cache::flush` would have nothing to do, and no prefetch is under way.
[[nodiscard]] PAGEDKV_API bool is_flushed(const Cache& cache);

/// Flushes a cache that is about to be destroyed. Returns false if `timeout` passes first. From now
/// on prefetches are cancelled, and a store that fails gets no more writes.
PAGEDKV_API bool drain(Cache& cache, std::optional<std::chrono::milliseconds> timeout = {});

}  // namespace pagedkv
