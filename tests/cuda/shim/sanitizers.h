// The sanitizers' entry points, each null unless its sanitizer is linked. The files that switch
// fibers are built without instrumentation, so the compiler's macros would not tell.
#pragma once

#include <cstddef>

extern "C" {
[[gnu::weak]] void __asan_poison_memory_region(const volatile void* start, size_t bytes);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* start, size_t bytes);
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** saved, const void* stack, size_t bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** left, size_t* bytes);

[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* token);
[[gnu::weak]] void __tsan_release(void* token);
[[gnu::weak]] void __tsan_read_range(void* start, size_t bytes);
[[gnu::weak]] void __tsan_write_range(void* start, size_t bytes);
[[gnu::weak]] void AnnotateIgnoreWritesBegin(const char* file, int line);
[[gnu::weak]] void AnnotateIgnoreWritesEnd(const char* file, int line);
}

namespace pagedkv::emulator {

inline bool finds_races() { return __tsan_acquire != nullptr; }

/// What precedes a `release` happens before what follows a later `acquire` of the same token.
inline void release(void* token) {
  if (finds_races()) __tsan_release(token);
}

inline void acquire(void* token) {
  if (finds_races()) __tsan_acquire(token);
}

inline void note_read(const void* start, size_t bytes) {
  if (finds_races()) __tsan_read_range(const_cast<void*>(start), bytes);
}

inline void note_write(void* start, size_t bytes) {
  if (finds_races()) __tsan_write_range(start, bytes);
}

/// Hides the emulator's own work. ThreadSanitizer sees `memset` and `memmove` even in files that
/// are not instrumented.
template <class Work>
void unseen(const Work& work) {
  if (finds_races()) AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  work();
  if (finds_races()) AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
}

}  // namespace pagedkv::emulator
