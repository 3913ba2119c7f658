// Keeps a store's directory within its size, across processes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

#include "platform/file.h"
#include "platform/file_lock.h"

namespace pagedkv {

/// A file in the directory that counts the bytes in use. Writers lock it while they add or delete
/// entries. After a crash or a deletion by hand the count may be too high, which does no harm: the
/// files are counted again before any is deleted. Where the file system has no locks, writers may
/// lose each other's additions, so they count the files again after each sixteenth of the size.
class Ledger {
 public:
  static constexpr std::string_view kEntrySuffix = ".pagedkv";
  static constexpr int64_t kBlock = 4096;

  /// The bytes that a file of `size` bytes adds to the count: whole blocks, and at least one.
  static int64_t charge(int64_t size);

  /// Holds the lock for as long as it lives. Errors: IoError if it is not free within 5 s.
  Ledger(const std::filesystem::path& directory, int64_t size);

  /// Counts the files, and deletes the oldest entries if they exceed the size.
  void recount() { write(make_room(0)); }

  /// Makes room for `entry` and publishes it. Its charge and one block must fit in the size.
  void add(NewFile& entry);

  /// Deletes the oldest entries of a store whose disk had no room for a file of `size` bytes.
  /// Returns false, having deleted nothing, if all of them together would not be enough.
  bool free_disk_space(int64_t size);

 private:
  std::optional<int64_t> read() const;
  void write(int64_t used) const;
  /// Returns the bytes in use afterwards.
  int64_t make_room(int64_t wanted) const;

  File file_;
  FileLock lock_;
  int64_t size_;
};

}  // namespace pagedkv
