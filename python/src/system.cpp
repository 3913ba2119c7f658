#include "system.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdint>

namespace pagedkv::python {

void* find_loaded_symbol(const char* path, const char* name) {
  void* library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return nullptr;
  void* symbol = dlsym(library, name);
  dlclose(library);  // The address stays valid, since Python never unloads a module.
  if (symbol == nullptr) return nullptr;
  // The linker looks in the global scope first, which is how LD_PRELOAD replaces an OpenMP runtime.
  void* global = dlsym(RTLD_DEFAULT, name);
  return global != nullptr ? global : symbol;
}

void prefer_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (start + bytes) / kHugePage * kHugePage;
  if (end > first + kHugePage) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace pagedkv::python
