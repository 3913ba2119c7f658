#include "platform/file_calls.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>

namespace pagedkv {
namespace {

constinit std::atomic<FileCalls*> replaced_calls = nullptr;

}  // namespace

int FileCalls::open(const char* path, int flags, mode_t mode) { return ::open(path, flags, mode); }
ssize_t FileCalls::pread(int descriptor, void* data, size_t size, off_t offset) {
  return ::pread(descriptor, data, size, offset);
}
ssize_t FileCalls::pwrite(int descriptor, const void* data, size_t size, off_t offset) {
  return ::pwrite(descriptor, data, size, offset);
}
int FileCalls::fallocate([[maybe_unused]] int descriptor, [[maybe_unused]] off_t offset,
                         [[maybe_unused]] off_t size) {
#ifdef __linux__
  return ::fallocate(descriptor, 0, offset, size);
#else
  errno = EOPNOTSUPP;
  return -1;
#endif
}
int FileCalls::fsync(int descriptor) {
#ifdef F_FULLFSYNC  // Apple's fsync stops at the drive's own cache.
  if (::fcntl(descriptor, F_FULLFSYNC) == 0) return 0;
#endif
  return ::fsync(descriptor);
}
int FileCalls::rename(const char* from, const char* to) { return std::rename(from, to); }
int FileCalls::flock(int descriptor, int operation) { return ::flock(descriptor, operation); }
int FileCalls::close(int descriptor) { return ::close(descriptor); }

FileCalls& file_calls() {
  static auto* const real = new FileCalls;  // Never freed: writers may outlive static objects.
  FileCalls* replaced = replaced_calls.load();
  return replaced != nullptr ? *replaced : *real;
}

void replace_file_calls(FileCalls* calls) { replaced_calls.store(calls); }

}  // namespace pagedkv
