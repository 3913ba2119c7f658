#pragma once

#include <cstdint>
#include <filesystem>

#include "platform/file.h"

namespace pagedkv {

/// The file that spilled pages are mapped from. It has no name, so it vanishes with the process.
/// Its disk space is allocated as it grows, so a write to the mapping cannot run out of space.
/// Not thread-safe.
class SpillFile {
 public:
  /// Starts empty, and makes `directory` if need be. Errors: IoError.
  SpillFile(const std::filesystem::path& directory, int64_t limit);
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;
  ~SpillFile();

  /// Grows to at least `bytes`, which are within the limit. Errors: IoError, with nothing changed.
  void grow(int64_t bytes);
  /// Frees the disk space past `bytes`.
  void shrink(int64_t bytes) noexcept;

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] int descriptor() const { return file_.descriptor(); }

 private:
  /// Each returns 0 or an errno value.
  int try_grow(int64_t bytes);
  int allocate(int64_t bytes);

  File file_;
  int64_t limit_;
  int64_t size_ = 0;
};

}  // namespace pagedkv
