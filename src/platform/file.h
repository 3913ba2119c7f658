// Files and directories. Every error is an IoError naming the path.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <utility>

namespace pagedkv {

/// Throws "cannot <verb> <path>: <the text of code>".
[[noreturn]] void fail_io(const char* verb, const std::filesystem::path& path, int code);

/// Errors: InvalidArgument if `path` holds a null character, at which the system would cut it.
void require_no_null(const std::filesystem::path& path);

/// Whether `ulimit -f` allows a file of that size. Trying would raise SIGXFSZ and end the process.
bool within_file_limit(int64_t size);

/// Whether an errno value says that the disk, or the user's quota on it, is full.
bool is_full(int code);

/// Whether an errno value says that there is no such file, or that another client of NFS has
/// deleted it.
bool is_gone(int code);

/// Whether an errno value says that the disk takes no more data, though it may still be read.
bool is_full_or_read_only(int code);

/// Makes `path`, for its owner alone, and its parents. Does nothing if the directory exists.
void make_private_directory(const std::filesystem::path& path);

struct FileStatus {
  int64_t size = 0;
  std::pair<int64_t, int64_t> modified;  // Seconds since the epoch, and nanoseconds.
};

/// Empty unless `path` is a regular file. A symbolic link is not followed.
std::optional<FileStatus> regular_file_status(const std::filesystem::path& path);

/// An open regular file. Several threads may read and write at once.
class File {
 public:
  /// Opens for reading.
  explicit File(std::filesystem::path path);
  /// Opens for reading and writing, and refuses a symbolic link. A new file is for its owner alone.
  static File open_or_create(std::filesystem::path path);
  /// A new file in `folder` that vanishes when it is closed. Its path is the folder's.
  static File nameless(const std::filesystem::path& folder);
  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  int64_t size() const;
  /// Fills all of `out`. Meeting the end of the file is an error.
  void read(int64_t offset, std::span<std::byte> out) const;
  void write(int64_t offset, std::span<const std::byte> bytes) const;
  /// Does nothing if the system refuses, as it does on a read-only disk.
  void set_modified(std::chrono::nanoseconds since_epoch) const;

  int descriptor() const { return descriptor_; }
  const std::filesystem::path& path() const { return path_; }

 private:
  friend class NewFile;
  File() = default;
  File(std::filesystem::path path, int flags);

  std::filesystem::path path_;
  int descriptor_ = -1;
};

/// A file that takes the place of `path` all at once on commit, or else leaves no trace.
class NewFile {
 public:
  /// The start of the name of a file that is still being written, or whose writer was killed.
  static constexpr const char* kTemporaryPrefix = ".pagedkv-new-";

  explicit NewFile(const std::filesystem::path& path);
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  ~NewFile();

  void write(int64_t offset, std::span<const std::byte> bytes) const { file_.write(offset, bytes); }
  /// A commit closes it.
  const File& file() const { return file_; }

  /// Returns once the bytes and the name are on the disk. If only syncing the folder fails,
  /// the new file is in place but may not survive a power cut.
  void commit();
  /// Other processes still see the whole file or none of it, but a power cut may damage it.
  void commit_without_sync();

 private:
  File file_;                        // Its path is the final one, for messages.
  std::filesystem::path target_;     // That path with symbolic links resolved.
  std::filesystem::path temporary_;  // Empty while the file has no name of its own.
};

}  // namespace pagedkv
