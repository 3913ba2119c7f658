#include "tiers/prefixes/store_set.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "store/touch.h"

namespace pagedkv {
namespace {

using Status = Store::Status;

constexpr size_t kMaxUnusable = 1 << 14;

}  // namespace

template <class Call>
StoreSet::Statuses StoreSet::guarded(size_t count, const Call& call) {
  Statuses statuses;
  try {
    if (count > 0) statuses = call();
  } catch (...) {
    if (!std::current_exception()) throw;  // Not an exception: the thread is being cancelled.
  }
  if (statuses.size() != count) statuses.assign(count, Status::kFailed);
  if (std::ranges::count(statuses, Status::kFailed) > 0) ++errors_;
  return statuses;
}

StoreSet::Statuses StoreSet::contains(size_t store, std::span<const std::string> keys) {
  return guarded(keys.size(), [&] { return stores_[store]->contains(keys); });
}

StoreSet::Statuses StoreSet::get(size_t store, std::span<const std::string> keys, int64_t max_bytes,
                                 std::span<Buffer> values) {
  for (Buffer& value : values) value.resize(0);
  const auto place = [&](size_t index, size_t size) -> std::span<std::byte> {
    if (index >= keys.size() || std::cmp_greater(size, max_bytes)) return {};
    return values[index].resize(static_cast<int64_t>(size));
  };
  return guarded(keys.size(), [&] { return stores_[store]->get(keys, place); });
}

StoreSet::Statuses StoreSet::put(size_t store, std::span<const std::string> keys,
                                 std::span<const Store::Bytes> values) {
  Statuses statuses = guarded(keys.size(), [&] { return stores_[store]->put(keys, values); });
  // Writes go to the stores in order, so a key is usable everywhere only after the last store.
  if (store + 1 < size()) return statuses;
  const std::scoped_lock lock(mutex_);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (statuses[i] == Status::kOk) unusable_.erase(keys[i]);
  }
  return statuses;
}

StoreSet::Statuses StoreSet::contains_usable(size_t store, std::span<const std::string> keys) {
  Statuses statuses = guarded(keys.size(), [&] { return touch(*stores_[store], keys); });
  const std::scoped_lock lock(mutex_);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (statuses[i] == Status::kOk && unusable_.contains(keys[i])) statuses[i] = Status::kMissing;
  }
  return statuses;
}

void StoreSet::note_unusable(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  if (unusable_.size() == kMaxUnusable) unusable_.clear();
  unusable_.insert(key);
}

bool all_failed(std::span<const Store::Status> statuses) {
  return !statuses.empty() && std::ranges::count(statuses, Status::kFailed) == std::ssize(statuses);
}

}  // namespace pagedkv
