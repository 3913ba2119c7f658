// Tells a store that entries are still in use, without reading them.
#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "pagedkv/store.h"

namespace pagedkv {

/// As `store.contains(keys)`. A built-in store also marks the entries as used, so that it forgets
/// them last.
std::vector<Store::Status> touch(Store& store, std::span<const std::string> keys);

/// How `touch` reaches the private parts of the built-in stores.
struct BuiltInTouch {
  using Statuses = std::vector<Store::Status>;
  using TouchIfValkey = std::optional<Statuses> (*)(Store&, std::span<const std::string>);

  static Statuses directory(DirectoryStore& store, std::span<const std::string> keys);
  /// Empty if `store` is no ValkeyStore.
  static std::optional<Statuses> if_valkey(Store& store, std::span<const std::string> keys);

  /// Points to `if_valkey` once a ValkeyStore has been made. A direct call would make every program
  /// that links the static library need hiredis.
  static std::atomic<TouchIfValkey> linked_valkey;
};

}  // namespace pagedkv
