// The public view of a record, which needs no cache.
#include <optional>
#include <utility>

#include "pagedkv/record.h"
#include "store/escape.h"
#include "store/record/record.h"

namespace pagedkv {
namespace {

RecordInfo read_record_info(const std::filesystem::path& path, bool verify) {
  const File file(path);
  return naming_record(path.string(), [&] {
    const RecordReader record(file);
    if (verify) record.verify();
    std::optional<std::string> model_id = unescape(record.text("model_id"));
    if (!model_id) fail<BadRecord>("it is damaged: the field model_id has a stray %");
    RecordInfo info{.version = record.number("version"),
                    .kind = record.text("kind"),
                    .model_id = std::move(*model_id),
                    .length = record.number("length"),
                    .bytes = record.bytes(),
                    .metadata = record.metadata(),
                    .tensors = {}};
    for (const PlacedTensor& tensor : record.tensors()) {
      info.tensors.push_back({tensor.name, safetensors_name(tensor.dtype), tensor.shape});
    }
    return info;
  });
}

}  // namespace

RecordInfo inspect_record(const std::filesystem::path& path) {
  return read_record_info(path, false);
}
RecordInfo verify_record(const std::filesystem::path& path) { return read_record_info(path, true); }

}  // namespace pagedkv
