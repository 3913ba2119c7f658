#include "commands.h"
#include "pagedkv/record.h"

namespace pagedkv::cli {

Report inspect(const std::filesystem::path& file) {
  const RecordInfo record = inspect_record(file);
  Fields metadata;
  for (const auto& [name, text] : record.metadata) metadata.push_back({name, text});
  List tensors;
  for (const RecordInfo::Tensor& tensor : record.tensors) {
    const List shape(tensor.shape.begin(), tensor.shape.end());
    tensors.emplace_back(Fields{{"name", tensor.name}, {"dtype", tensor.dtype}, {"shape", shape}});
  }
  return {Fields{{"path", file.native()},
                 {"version", record.version},
                 {"kind", record.kind},
                 {"model_id", record.model_id},
                 {"length", record.length},
                 {"bytes", record.bytes},
                 {"metadata", metadata},
                 {"tensors", tensors}}};
}

}  // namespace pagedkv::cli
