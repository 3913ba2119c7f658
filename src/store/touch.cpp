#include "store/touch.h"

#include <utility>

namespace pagedkv {

constinit std::atomic<BuiltInTouch::TouchIfValkey> BuiltInTouch::linked_valkey = nullptr;

std::vector<Store::Status> touch(Store& store, std::span<const std::string> keys) {
  if (auto* directory = dynamic_cast<DirectoryStore*>(&store)) {
    return BuiltInTouch::directory(*directory, keys);
  }
  if (const auto if_valkey = BuiltInTouch::linked_valkey.load()) {
    if (auto statuses = if_valkey(store, keys)) return std::move(*statuses);
  }
  return store.contains(keys);
}

}  // namespace pagedkv
