#include "tiers/prefixes/stored_parts.h"

#include <algorithm>
#include <string>

#include "base/check.h"
#include "platform/thread_pool.h"

namespace pagedkv {
namespace {

using Status = Store::Status;

// The bytes of records that are fetched at once, and then unpacked on the cache's threads.
constexpr int64_t kBatchBytes = int64_t{16} << 20;

}  // namespace

void StoredParts::probe(std::vector<Part> parts) {
  std::erase_if(parts, [&](const Part& part) { return !stores_with_.try_emplace(part).second; });
  const std::vector<std::string> keys = keys_.of(parts);
  for (size_t store = 0; store < stores_.size(); ++store) {
    if (down_[store]) continue;
    StoreSet::Statuses statuses;
    call_store_([&] { statuses = stores_.contains(store, keys); });
    down_[store] = all_failed(statuses);
    for (size_t i = 0; i < parts.size(); ++i) {
      if (statuses[i] == Status::kOk) stores_with_[parts[i]].push_back(store);
    }
  }
}

std::optional<size_t> StoredParts::first_store_with(const Part& part) const {
  const auto found = stores_with_.find(part);
  if (found == stores_with_.end()) return std::nullopt;
  const auto store = std::ranges::find_if(found->second, [&](size_t i) { return !down_[i]; });
  return store == found->second.end() ? std::nullopt : std::optional(*store);
}

std::optional<Part> StoredParts::longest_in_block(size_t group, int64_t start) const {
  for (Part part = whole_block(group, start); part.stop > start; --part.stop) {
    if (has(part)) return part;
  }
  return std::nullopt;
}

bool StoredParts::fetch(std::span<const Part> parts, const Unpack& unpack) {
  std::set<Part> unpacked;
  for (size_t store = 0; store < stores_.size(); ++store) {
    std::vector<Part> batch;
    int64_t bytes = 0;
    for (const Part& part : parts) {
      if (!unpacked.contains(part) && first_store_with(part) == store) {
        batch.push_back(part);
        bytes += part_bytes(context_.model(), part);
      }
      if (batch.empty() || (bytes < kBatchBytes && &part != &parts.back())) continue;
      fetch_batch(store, std::exchange(batch, {}), unpack, unpacked);
      bytes = 0;
    }
  }
  return unpacked.size() == parts.size();
}

void StoredParts::fetch_batch(size_t store, std::span<const Part> parts, const Unpack& unpack,
                              std::set<Part>& unpacked) {
  const std::vector<std::string> keys = keys_.of(parts);
  int64_t largest = 0;
  for (const Part& part : parts) largest = std::max(largest, part_bytes(context_.model(), part));
  largest +=
      2 * std::ssize(context_.identity.at("model_id"));  // JSON doubles quotes and backslashes.
  if (buffers_.size() < parts.size()) buffers_.resize(parts.size());
  StoreSet::Statuses statuses;
  call_store_([&] {
    statuses = stores_.get(store, keys, largest, std::span(buffers_).first(parts.size()));
  });
  down_[store] = parts.size() > 1 && all_failed(statuses);
  run_tasks(context_.executor, std::ssize(parts), std::ssize(parts) * largest, [&](int64_t i) {
    if (statuses[i] != Status::kOk) return;
    try {
      const RecordReader record(buffers_[i].bytes());
      check_part(context_, record, parts[i], keys[i]);
      unpack(parts[i], record);
    } catch (const BadRecord& error) {
      statuses[i] = Status::kFailed;
      stores_.count_error(
          concat("store ", store, " has a bad record under ", keys[i], ": ", error.what()));
    }
  });
  for (size_t i = 0; i < parts.size(); ++i) {
    if (statuses[i] == Status::kOk) {
      unpacked.insert(parts[i]);
    } else {
      std::erase(stores_with_[parts[i]], store);
      stores_.note_unusable(keys[i]);
    }
  }
}

}  // namespace pagedkv
