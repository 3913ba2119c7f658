#include "platform/file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>
#include <string>
#include <system_error>
#include <utility>

#include "base/check.h"
#include "platform/file_calls.h"

namespace pagedkv {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kPrivate = 0600;

template <class Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

int open_path(const fs::path& path, int flags) {
  require_no_null(path);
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

/// Opens a file without a name, which leaves nothing behind if its writer is killed. Returns -1
/// where the system or the file system has no such files.
int open_nameless([[maybe_unused]] const fs::path& folder) {
#ifdef O_TMPFILE
  static const bool can_name_it = ::access("/proc/self/fd", X_OK) == 0;
  if (can_name_it) return open_path(folder, O_TMPFILE | O_RDWR);
#endif
  return -1;
}

}  // namespace

void require_no_null(const fs::path& path) {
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

bool is_full(int code) { return code == ENOSPC || code == EDQUOT; }

bool is_full_or_read_only(int code) { return is_full(code) || code == EROFS || code == EFBIG; }

bool is_gone(int code) { return code == ENOENT || code == ESTALE; }

void make_private_directory(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(path, error)) return;
  fs::create_directories(path.parent_path(), error);  // If it fails, so does the next call.
  if (::mkdir(path.c_str(), 0700) == 0) return;
  const int code = errno;
  if (fs::is_directory(path, error)) return;  // Another process has just made it.
  fail_io("make the directory", path, code == EEXIST ? ENOTDIR : code);
}

std::optional<FileStatus> regular_file_status(const fs::path& path) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
#ifdef __APPLE__
  const timespec time = status.st_mtimespec;
#else
  const timespec time = status.st_mtim;
#endif
  return FileStatus{status.st_size, {time.tv_sec, time.tv_nsec}};
}

File::File(fs::path path) : File(std::move(path), O_RDONLY) {}

File File::open_or_create(fs::path path) {
  return {std::move(path), O_RDWR | O_CREAT | O_NOFOLLOW};
}

File::File(fs::path path, int flags) : File() {
  path_ = std::move(path);
  // Without O_NONBLOCK, opening a named pipe would wait for ever.
  descriptor_ = open_path(path_, flags | O_NONBLOCK);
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

void File::set_modified(std::chrono::nanoseconds since_epoch) const {
  const int64_t time = since_epoch.count();
  const timespec stamp{.tv_sec = time / 1'000'000'000, .tv_nsec = time % 1'000'000'000};
  const std::array<timespec, 2> times{stamp, stamp};
  ::futimens(descriptor_, times.data());
}

NewFile::NewFile(const fs::path& path) : target_(path) {
  require_no_null(path);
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
  // A folder that cannot be read, or whose file system does not sync folders, is no error.
  if (errno != EACCES && errno != EINVAL) fail_io("sync the folder of", file_.path_, errno);
}

void NewFile::commit_without_sync() {
  // linkat() cannot replace a file, so a file without a name first gets a temporary one.
  if (temporary_.empty()) {
    fs::path name = temporary_beside(target_);
    const std::string self = "/proc/self/fd/" + std::to_string(file_.descriptor_);
    if (::linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      fail_io("create", file_.path_, errno);
    }
    temporary_ = std::move(name);
  }
  // NFS may report a full disk or a failed write only now.
  if (file_calls().close(std::exchange(file_.descriptor_, -1)) != 0) {
    fail_io("write", file_.path_, errno);
  }
  if (file_calls().rename(temporary_.c_str(), target_.c_str()) != 0) {
    fail_io("replace", file_.path_, errno);
  }
  temporary_.clear();
}

}  // namespace pagedkv
