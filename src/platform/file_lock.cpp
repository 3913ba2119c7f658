#include "platform/file_lock.h"

#include <sys/file.h>

#include <cerrno>
#include <thread>

#include "base/interrupt.h"
#include "platform/file_calls.h"

namespace pagedkv {

FileLock::FileLock(const File& file, std::chrono::seconds timeout)
    : descriptor_(file.descriptor()) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (file_calls().flock(descriptor_, LOCK_EX | LOCK_NB) != 0) {
    if (errno == ENOLCK || errno == ENOSYS || errno == EOPNOTSUPP) {
      descriptor_ = -1;
      return;
    }
    if (errno != EWOULDBLOCK && errno != EINTR) fail_io("lock", file.path(), errno);
    if (std::chrono::steady_clock::now() > deadline) fail_io("lock", file.path(), ETIMEDOUT);
    check_interrupt();
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
}

// Closing the file would not release the lock if a child of fork() has the descriptor too.
FileLock::~FileLock() {
  if (is_held()) file_calls().flock(descriptor_, LOCK_UN);
}

}  // namespace pagedkv
