// Looking into the files that `Sequence::save` and a `DirectoryStore` write.
// Threads: calls may overlap.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "pagedkv/export.h"

namespace pagedkv {

/// What `pagedkv inspect` prints.
struct RecordInfo {
  /// One tensor of the file, without its data.
  struct Tensor {
    std::string name;
    std::string dtype;  ///< As safetensors spells it, such as "F16".
    std::vector<int64_t> shape;
  };

  int64_t version = 0;   ///< Of the record format.
  std::string kind;      ///< "sequence"; or from a store, "block", "states" and others.
  std::string model_id;  ///< That of the cache which wrote it.
  int64_t length = 0;    ///< The position at which its tokens end.
  int64_t bytes = 0;     ///< The size of the file.
  /// Every field of the header, the layers' shapes among them. All are printable ASCII.
  std::map<std::string, std::string> metadata;
  std::vector<Tensor> tensors;  ///< In the file's order.
};

/// Reads and checks a record's header, but none of its data.
/// Errors: IoError; BadRecord for a damaged header, or a file that is cut short, foreign or of a
/// newer version.
[[nodiscard]] PAGEDKV_API RecordInfo inspect_record(const std::filesystem::path& path);

/// As `inspect_record`, and checks every byte against the checksums, a piece at a time.
/// Errors: the same, and BadRecord for damaged data.
PAGEDKV_API RecordInfo verify_record(const std::filesystem::path& path);

}  // namespace pagedkv
