// What the module needs of the operating system and the standard library does not offer.
#pragma once

#include <cstddef>

namespace pagedkv::python {

/// What the shared library at `path` reaches when it calls `name`, which it or one that it depends
/// on defines. Returns null if there is none, or if the library is not loaded yet.
void* find_loaded_symbol(const char* path, const char* name);

/// Asks for huge pages behind memory that has not been touched yet, if it is large enough.
void prefer_huge_pages(const void* data, size_t bytes);

}  // namespace pagedkv::python
