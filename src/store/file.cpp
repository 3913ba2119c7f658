#include "store/file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <random>
#include <string>
#include <system_error>
#include <utility>

#include "base/check.h"

namespace pagedkv {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kPrivate = 0600;
constinit std::atomic<FileCalls*> replaced_calls = nullptr;

template <class Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

int open_path(const fs::path& path, int flags) {
  require_whole(path);
  return uninterrupted(
      [&] { return file_calls().open(path.c_str(), flags | O_CLOEXEC, kPrivate); });
}

void require_regular(const struct stat& status, const fs::path& path) {
  if (S_ISREG(status.st_mode)) return;
  throw IoError(concat(path.native(), " is not a regular file"),
                S_ISDIR(status.st_mode) ? EISDIR : EINVAL);
}

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

fs::path temporary_beside(const fs::path& path) {
  std::random_device random;
  return folder_of(path) / concat(NewFile::kTemporaryPrefix, random(), "-", random());
}

/// A file without a name vanishes with a killed writer. Returns -1 where there is no such thing.
int open_nameless([[maybe_unused]] const fs::path& folder) {
#ifdef O_TMPFILE
  static const bool can_name_it = ::access("/proc/self/fd", X_OK) == 0;
  if (can_name_it) return open_path(folder, O_TMPFILE | O_RDWR);
#endif
  return -1;
}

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

FileCalls& file_calls() {
  static auto* const real = new FileCalls;  // Never freed: writers may outlive static objects.
  FileCalls* replaced = replaced_calls.load();
  return replaced != nullptr ? *replaced : *real;
}

void replace_file_calls(FileCalls* calls) { replaced_calls.store(calls); }

void require_whole(const fs::path& path) {
  require(path.native().find('\0') == std::string::npos, "the path ", path.c_str(),
          "... holds a null character");
}

bool within_file_limit(int64_t size) {
  rlimit most{};
  return ::getrlimit(RLIMIT_FSIZE, &most) != 0 || std::cmp_less_equal(size, most.rlim_cur);
}

void fail_io(const char* verb, const fs::path& path, int code) {
  throw IoError(
      concat("cannot ", verb, " ", path.native(), ": ", std::generic_category().message(code)),
      code);
}

File::File(fs::path path, int flags) : File() {
  path_ = std::move(path);
  descriptor_ = open_path(path_, flags | O_NONBLOCK);  // Or a named pipe would wait for ever.
  struct stat status {};
  if (descriptor_ < 0 || ::fstat(descriptor_, &status) != 0) fail_io("open", path_, errno);
  require_regular(status, path_);
}

File File::nameless(const fs::path& folder) {
  File file;
  file.path_ = folder;
  file.descriptor_ = open_nameless(folder);
  if (file.descriptor_ >= 0) return file;
  const fs::path name = temporary_beside(folder / "file");
  file.descriptor_ = open_path(name, O_CREAT | O_EXCL | O_RDWR);
  if (file.descriptor_ < 0 || ::unlink(name.c_str()) != 0) {
    fail_io("create a file in", folder, errno);
  }
  return file;
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

int64_t File::size() const {
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0) fail_io("read", path_, errno);
  return status.st_size;
}

void File::read(int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = uninterrupted(
        [&] { return file_calls().pread(descriptor_, out.data(), out.size(), offset); });
    if (count < 0) fail_io("read", path_, errno);
    if (count == 0) {
      throw IoError(concat("cannot read ", path_.native(), ": it ends at byte ", offset), EIO);
    }
    offset += count;
    out = out.subspan(count);
  }
}

void File::write(int64_t offset, std::span<const std::byte> bytes) const {
  if (!within_file_limit(offset + std::ssize(bytes))) fail_io("write", path_, EFBIG);
  while (!bytes.empty()) {
    const ssize_t count = uninterrupted(
        [&] { return file_calls().pwrite(descriptor_, bytes.data(), bytes.size(), offset); });
    if (count <= 0) fail_io("write", path_, count < 0 ? errno : ENOSPC);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

NewFile::NewFile(const fs::path& path) : target_(path) {
  require_whole(path);
  file_.path_ = path;
  struct stat status {};
  if (::stat(path.c_str(), &status) == 0) {
    require_regular(status, path);
    std::error_code gone;
    if (fs::path real = fs::canonical(path, gone); !gone) target_ = std::move(real);
  }
  file_.descriptor_ = open_nameless(folder_of(target_));
  if (file_.descriptor_ >= 0) return;
  temporary_ = temporary_beside(target_);
  file_.descriptor_ = open_path(temporary_, O_CREAT | O_EXCL | O_RDWR);
  if (file_.descriptor_ < 0) fail_io("create", path, errno);
}

NewFile::~NewFile() {
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void NewFile::commit() {
  const auto sync = [](const File& file) {
    return uninterrupted([&] { return file_calls().fsync(file.descriptor_); }) == 0;
  };
  if (!sync(file_)) fail_io("write", file_.path_, errno);
  commit_without_sync();
  File folder;
  folder.descriptor_ = open_path(folder_of(target_), O_RDONLY | O_DIRECTORY);
  if (folder.descriptor_ >= 0 && sync(folder)) return;
  // A folder that may only be written, or a file system that does not sync folders, offers no more.
  if (errno != EACCES && errno != EINVAL) fail_io("sync the folder of", file_.path_, errno);
}

void NewFile::commit_without_sync() {
  if (temporary_.empty()) {  // A link cannot replace a file, so the name comes in two steps.
    fs::path name = temporary_beside(target_);
    const std::string self = "/proc/self/fd/" + std::to_string(file_.descriptor_);
    if (::linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      fail_io("create", file_.path_, errno);
    }
    temporary_ = std::move(name);
  }
  if (file_calls().rename(temporary_.c_str(), target_.c_str()) != 0) {
    fail_io("replace", file_.path_, errno);
  }
  temporary_.clear();
}

}  // namespace pagedkv
