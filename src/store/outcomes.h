#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "base/check.h"
#include "pagedkv/store.h"

namespace pagedkv {

/// The statuses of one call to a store. A key counts as failed until its status is set.
class Outcomes {
 public:
  explicit Outcomes(size_t keys) : statuses_(keys, Store::Status::kFailed) {}

  void set(size_t index, Store::Status status) { statuses_[index] = status; }

  /// Keeps the first reason for a failure.
  void note_error(const IoError& error) {
    if (!reason_) reason_ = error;
  }

  /// Returns the statuses, or throws the first reason if every key failed.
  std::vector<Store::Status> finish() && {
    const auto failed = std::ranges::count(statuses_, Store::Status::kFailed);
    if (reason_ && failed > 0 && failed == std::ssize(statuses_)) throw IoError(*reason_);
    return std::move(statuses_);
  }

 private:
  std::vector<Store::Status> statuses_;
  std::optional<IoError> reason_;
};

inline void require_pairs(std::span<const std::string> keys, std::span<const Store::Bytes> values) {
  require(keys.size() == values.size(), "put: there are ", keys.size(), " keys and ", values.size(),
          " values; pass one value for each key");
}

}  // namespace pagedkv
