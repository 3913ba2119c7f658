// The system calls behind files, which tests replace in order to make them fail.
#pragma once

#include <sys/types.h>

#include <cstddef>

namespace pagedkv {

/// Each method returns its result and sets errno like the system call of the same name.
class FileCalls {
 public:
  virtual ~FileCalls() = default;
  virtual int open(const char* path, int flags, mode_t mode);
  virtual ssize_t pread(int descriptor, void* data, size_t size, off_t offset);
  virtual ssize_t pwrite(int descriptor, const void* data, size_t size, off_t offset);
  virtual int fallocate(int descriptor, off_t offset, off_t size);
  virtual int fsync(int descriptor);
  virtual int rename(const char* from, const char* to);
  virtual int flock(int descriptor, int operation);
  /// Only a file whose writes count is closed through this.
  virtual int close(int descriptor);
};

FileCalls& file_calls();

/// For tests: all threads use `calls` from now on. Null brings the real ones back.
void replace_file_calls(FileCalls* calls);

}  // namespace pagedkv
