#include "platform/spill_file.h"

#include <sys/ioctl.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/fs.h>
#endif

#include <algorithm>
#include <cerrno>
#include <span>
#include <system_error>
#include <vector>

#include "base/check.h"
#include "platform/file_calls.h"

namespace pagedkv {
namespace {

// The file grows by this much at a time, so that few steps wait for the file system.
constexpr int64_t kGrowth = int64_t{16} << 20;
constexpr int64_t kZeros = int64_t{1} << 20;

/// A mapping is written back in whole system pages.
int64_t whole_pages(int64_t bytes) { return round_up(bytes, sysconf(_SC_PAGESIZE)); }

File create_in(const std::filesystem::path& directory) {
  require_no_null(directory);
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  if (error) fail_io("create the spill directory", directory, error.value());
  return File::nameless(directory);
}

/// A copy-on-write file system such as Btrfs needs new space for every write, even to blocks that
/// were allocated in advance.
void disable_copy_on_write([[maybe_unused]] int descriptor) {
#ifdef FS_NOCOW_FL
  long flags = 0;
  if (::ioctl(descriptor, FS_IOC_GETFLAGS, &flags) != 0) return;
  flags |= FS_NOCOW_FL;
  ::ioctl(descriptor, FS_IOC_SETFLAGS, &flags);  // Other file systems refuse, and need nothing.
#endif
}

}  // namespace

SpillFile::SpillFile(const std::filesystem::path& directory, int64_t limit)
    : file_(create_in(directory)), limit_(limit) {
  disable_copy_on_write(descriptor());
}

// Closing would not free the disk space while a forked child still has the file open.
SpillFile::~SpillFile() { shrink(0); }

void SpillFile::grow(int64_t bytes) {
  if (bytes <= size_ || try_grow(std::min(round_up(bytes, kGrowth), limit_)) == 0) return;
  const int code = try_grow(bytes);
  if (code == 0) return;
  throw IoError(concat("cannot grow the spill file in ", file_.path().native(), " from ", size_,
                       " to ", bytes, " bytes: ", std::generic_category().message(code),
                       "; make room there, or close sequences"),
                code);
}

int SpillFile::try_grow(int64_t bytes) {
  bytes = whole_pages(bytes);
  if (!within_file_limit(bytes)) return EFBIG;
  const int code = allocate(bytes);
  if (code == 0) size_ = bytes;
  if (code != 0) shrink(size_);  // A failed call may have allocated a part.
  return code;
}

int SpillFile::allocate(int64_t bytes) {
  int code = EINTR;
  while (code == EINTR) {
    code = file_calls().fallocate(descriptor(), size_, bytes - size_) == 0 ? 0 : errno;
  }
  if (code != EOPNOTSUPP && code != ENOSYS) return code;
  const std::vector<std::byte> zeros(kZeros);
  try {
    for (int64_t at = size_; at < bytes; at += kZeros) {
      file_.write(at, std::span(zeros).first(std::min(kZeros, bytes - at)));
    }
  } catch (const IoError& error) {
    return error.code();
  }
  // Some file systems report that they are full only when the file is synced.
  return file_calls().fsync(descriptor()) == 0 ? 0 : errno;
}

void SpillFile::shrink(int64_t bytes) noexcept {
  size_ = std::min(size_, whole_pages(bytes));
  // If this fails, the file only stays larger than it needs to be.
  [[maybe_unused]] const int result = ::ftruncate(descriptor(), size_);
}

}  // namespace pagedkv
