// What the `pagedkv` command prints: records' headers, and this build.
#include <algorithm>
#include <iterator>
#include <string>
#include <utility>

#include "c/arguments.h"
#include "pagedkv/build_info.h"
#include "pagedkv/record.h"

using namespace pagedkv;
using namespace pagedkv::c;

struct pagedkv_record {
  RecordInfo info;
};

namespace {

template <class Items>
const auto& item(const Items& items, int64_t index) {
  if (index < 0 || index >= std::ssize(items)) {
    throw Misuse("index is " + std::to_string(index) + ", but the record has " +
                 std::to_string(items.size()) + ", counted from 0");
  }
  return *std::next(items.begin(), index);
}

/// The version and the lists of `BuildInfo` are the same for as long as the process runs.
struct LastingInfo {
  explicit LastingInfo(BuildInfo given) : info(std::move(given)) {
    for (const std::string& name : info.cpu_targets) cpu_targets.push_back(name.c_str());
    for (const std::string& name : info.back_ends) back_ends.push_back(name.c_str());
  }

  BuildInfo info;
  std::vector<const char*> cpu_targets;
  std::vector<const char*> back_ends;
};

}  // namespace

pagedkv_status pagedkv_inspect_record(const char* path, pagedkv_record** record) {
  return create(__func__, record, [&] { return inspect_record(text(path, "path")); });
}

pagedkv_status pagedkv_verify_record(const char* path, pagedkv_record** record) {
  const auto verify = [&] { return verify_record(text(path, "path")); };
  return record != nullptr ? create(__func__, record, verify) : guard(__func__, verify);
}

void pagedkv_record_destroy(pagedkv_record* record) { delete record; }

pagedkv_status pagedkv_record_get_info(const pagedkv_record* record, pagedkv_record_info* info) {
  return guard(__func__, [&] {
    const RecordInfo& held = required(record, "record").info;
    write({.struct_size = 0,
           .version = held.version,
           .kind = held.kind.c_str(),
           .model_id = held.model_id.c_str(),
           .model_id_size = std::ssize(held.model_id),
           .length = held.length,
           .bytes = held.bytes,
           .metadata_count = std::ssize(held.metadata),
           .tensor_count = std::ssize(held.tensors)},
          info, "info");
  });
}

pagedkv_status pagedkv_record_get_metadata(const pagedkv_record* record, int64_t index,
                                           const char** name, const char** value) {
  return guard(__func__, [&] {
    const auto& field = item(required(record, "record").info.metadata, index);
    check_pointer(value, "value");
    required(name, "name") = field.first.c_str();
    *value = field.second.c_str();
  });
}

pagedkv_status pagedkv_record_get_tensor(const pagedkv_record* record, int64_t index,
                                         pagedkv_record_tensor* tensor) {
  return guard(__func__, [&] {
    const RecordInfo::Tensor& held = item(required(record, "record").info.tensors, index);
    write({.struct_size = 0,
           .name = held.name.c_str(),
           .dtype = held.dtype.c_str(),
           .shape = held.shape.data(),
           .ndim = std::ssize(held.shape)},
          tensor, "tensor");
  });
}

pagedkv_status pagedkv_get_build_info(pagedkv_build_info* info) {
  return guard(__func__, [&] {
    const BuildInfo now = build_info();
    static const LastingInfo& lasting = *new LastingInfo(now);  // Outlives exit handlers.
    const auto target =
        std::ranges::find(now.cpu_targets, now.cpu_target) - now.cpu_targets.begin();
    write({.struct_size = 0,
           .version = lasting.info.version.c_str(),
           .cpu_target = lasting.cpu_targets.at(target),
           .cpu_targets = lasting.cpu_targets.data(),
           .cpu_target_count = std::ssize(lasting.cpu_targets),
           .back_ends = lasting.back_ends.data(),
           .back_end_count = std::ssize(lasting.back_ends),
           .available_cpus = now.available_cpus,
           .memory_limit = now.memory_limit},
          info, "info");
  });
}
