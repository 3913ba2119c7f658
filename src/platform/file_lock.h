#pragma once

#include <chrono>

#include "platform/file.h"

namespace pagedkv {

/// An exclusive lock on a file. It shuts out every other `File` opened on the same path, in this
/// process or another.
class FileLock {
 public:
  /// `file` must outlive the lock. Errors: IoError, with ETIMEDOUT once `timeout` has passed.
  FileLock(const File& file, std::chrono::seconds timeout);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

  /// False on a file system without locks, such as NFS without its lock service.
  bool is_held() const { return descriptor_ >= 0; }

 private:
  int descriptor_;
};

}  // namespace pagedkv
