#include "tiers/prefixes/store_set.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/best_effort.h"
#include "base/check.h"
#include "base/interrupt.h"
#include "store/touch.h"

namespace pagedkv {
namespace {

using Status = Store::Status;

constexpr size_t kMaxUnusable = 1 << 14;

}  // namespace

template <class Call>
StoreSet::Statuses StoreSet::guarded(size_t store, std::string_view method, size_t count,
                                     const Call& call) {
  if (count == 0) return {};
  std::string reason;
  try {
    Statuses statuses = call();
    if (statuses.size() == count) {
      if (const auto failed = std::ranges::count(statuses, Status::kFailed); failed > 0) {
        count_error(concat("store ", store, " failed in ", method, " for ", failed, " of ", count,
                           " keys"));
      }
      return statuses;
    }
    reason = concat("it gave ", statuses.size(), " results for ", count, " keys");
  } catch (const Interrupted&) {
    throw;
  } catch (const std::exception& error) {
    reason = error.what();
  } catch (...) {
    if (!std::current_exception()) throw;  // Not an exception: the thread is being cancelled.
    reason = "it threw an exception of an unknown type";
  }
  count_error(concat("store ", store, " failed in ", method, ": ", reason));
  return Statuses(count, Status::kFailed);  // NOLINT(modernize-return-braced-init-list)
}

void StoreSet::count_error(std::string_view reason) noexcept {
  const std::scoped_lock lock(mutex_);
  best_effort([&] { last_error_ = reason; });
  ++errors_;
}

std::optional<std::string> StoreSet::last_error() const {
  const std::scoped_lock lock(mutex_);
  return last_error_;
}

StoreSet::Statuses StoreSet::contains(size_t store, std::span<const std::string> keys) {
  return guarded(store, "contains", keys.size(), [&] { return stores_[store]->contains(keys); });
}

StoreSet::Statuses StoreSet::get(size_t store, std::span<const std::string> keys, int64_t max_bytes,
                                 std::span<Buffer> values) {
  for (Buffer& value : values) value.resize(0);
  const auto place = [&](size_t index, size_t size) -> std::span<std::byte> {
    if (index >= keys.size() || std::cmp_greater(size, max_bytes)) return {};
    return values[index].resize(static_cast<int64_t>(size));
  };
  return guarded(store, "get", keys.size(), [&] { return stores_[store]->get(keys, place); });
}

StoreSet::Statuses StoreSet::put(size_t store, std::span<const std::string> keys,
                                 std::span<const Store::Bytes> values) {
  Statuses statuses =
      guarded(store, "put", keys.size(), [&] { return stores_[store]->put(keys, values); });
  // Writes go to the stores in order, so a key is usable everywhere only after the last store.
  if (store + 1 < size()) return statuses;
  const std::scoped_lock lock(mutex_);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (statuses[i] == Status::kOk) unusable_.erase(keys[i]);
  }
  return statuses;
}

StoreSet::Statuses StoreSet::contains_usable(size_t store, std::span<const std::string> keys) {
  Statuses statuses =
      guarded(store, "contains", keys.size(), [&] { return touch(*stores_[store], keys); });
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
