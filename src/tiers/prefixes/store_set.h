// A cache's stores, with every way in which they can fail turned into a counted miss.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "pagedkv/store.h"
#include "store/record/record.h"

namespace pagedkv {

/// Thread-safe. Call it outside the cache's lock. Each call gives a status for each key.
/// Errors: Interrupted, if a store throws it.
class StoreSet {
 public:
  using Statuses = std::vector<Store::Status>;

  explicit StoreSet(std::vector<std::shared_ptr<Store>> stores) : stores_(std::move(stores)) {}

  [[nodiscard]] size_t size() const { return stores_.size(); }

  Statuses contains(size_t store, std::span<const std::string> keys);
  /// Values above `max_bytes` fail.
  Statuses get(size_t store, std::span<const std::string> keys, int64_t max_bytes,
               std::span<Buffer> values);
  Statuses put(size_t store, std::span<const std::string> keys,
               std::span<const Store::Bytes> values);

  /// As `contains`, but a value that was found unusable is missing until it is put again.
  Statuses contains_usable(size_t store, std::span<const std::string> keys);
  void note_unusable(const std::string& key);

  /// It may be called with the cache's lock held.
  void count_error(std::string_view reason) noexcept;
  [[nodiscard]] int64_t errors() const { return errors_; }
  [[nodiscard]] std::optional<std::string> last_error() const;

 private:
  template <class Call>
  Statuses guarded(size_t store, std::string_view method, size_t count, const Call& call);

  const std::vector<std::shared_ptr<Store>> stores_;
  std::atomic<int64_t> errors_ = 0;
  mutable std::mutex mutex_;  // Guards the members below.
  std::optional<std::string> last_error_;
  std::unordered_set<std::string> unusable_;
};

bool all_failed(std::span<const Store::Status> statuses);

}  // namespace pagedkv
