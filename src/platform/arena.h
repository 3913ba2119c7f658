#pragma once

#include <cstddef>
#include <cstdint>

#include "pagedkv/sequence.h"

namespace pagedkv {

/// A file to map into an arena, `address` bytes from its start and after its memory. The file may
/// be shorter than `bytes` and grow later.
struct MappedFile {
  int descriptor = -1;
  int64_t address = 0;
  int64_t bytes = 0;
};

/// Address space that takes memory only where it is touched, in huge pages if the system has them.
class Arena {
 public:
  /// Errors: InvalidArgument if the system cannot address that much; IoError if it cannot map
  /// `file`.
  explicit Arena(int64_t bytes, const MappedFile& file = {});
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  [[nodiscard]] std::byte* data() const { return data_; }

  /// Gives the memory that lies wholly within `offsets` back to the system.
  void discard(Range offsets);

 private:
  void* mapping_ = nullptr;
  size_t mapped_bytes_ = 0;
  std::byte* data_ = nullptr;
};

}  // namespace pagedkv
