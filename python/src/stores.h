// The library's stores, for Python to call.
#pragma once

#include <memory>

#include "arguments.h"
#include "pagedkv/store.h"

namespace pagedkv::python {

/// The store for a cache's options, given what pagedkv._store_calls.for_cache returned.
std::shared_ptr<Store> to_store(nb::handle store);

}  // namespace pagedkv::python
