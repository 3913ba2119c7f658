// Functions that examine the files that `Sequence::save` and a `DirectoryStore` write.
// Threads: calls may overlap.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "pagedkv/export.h"

namespace pagedkv {

/// Describes a record: a saved sequence, or a file of a store. `pagedkv inspect` prints it.
struct RecordInfo {
  /// One tensor of the file, without its data.
  struct Tensor {
    std::string name;            ///< The tensor's name in the file.
    std::string dtype;           ///< The element type as safetensors spells it, such as "F16".
    std::vector<int64_t> shape;  ///< The size of each dimension.
  };

  int64_t version = 0;  ///< The version of the record format.
  std::string kind;  ///< "sequence" for a saved sequence. A store has "block", "states" and others.
  std::string model_id;  ///< The `model_id` of the cache that wrote the record.
  int64_t length = 0;    ///< The position at which the record's tokens end.
  int64_t bytes = 0;     ///< The size of the file.
  /// Every field of the header, including the layers' shapes. All are printable ASCII.
  std::map<std::string, std::string> metadata;
  std::vector<Tensor> tensors;  ///< The tensors, in the file's order.
};

/// Reads and checks a record's header, but none of its data.
/// Errors: IoError; BadRecord for a damaged header, or a file that is cut short, no record or of a
/// newer version.
[[nodiscard]] PAGEDKV_API RecordInfo inspect_record(const std::filesystem::path& path);

/// Does what `inspect_record` does, and also checks every byte against the checksums. It reads the
/// file a piece at a time.
/// Errors: as for `inspect_record`, and BadRecord for damaged data.
PAGEDKV_API RecordInfo verify_record(const std::filesystem::path& path);

}  // namespace pagedkv
