#include "support/invariants.h"

#include <gtest/gtest.h>

#include <mutex>
#include <stdexcept>
#include <vector>

#include "cache/impl.h"
#include "pages/invariants.h"
#include "tiers/prefixes/prefix_stores.h"

namespace pagedkv {

struct WriteQueueChecker {
  /// Recounts the queue's totals of bytes, and returns its cursors.
  static std::vector<const Cursor*> check(const WriteQueue& queue) {
    std::vector<const Cursor*> cursors;
    int64_t waiting = 0;
    for (const WriteQueue::WriteRequest& request : queue.requests_) {
      cursors.push_back(&request.cursor);
      waiting += request.bytes;
    }
    int64_t copied = 0;
    for (const auto& record : queue.records_) copied += std::ssize(record.buffer.bytes());
    // The records that are being sent still count, but have left the list.
    if (waiting != queue.waiting_bytes_ ||
        (queue.sending_ ? copied >= queue.copied_bytes_ : copied != queue.copied_bytes_)) {
      throw std::logic_error("Write queue: a total of bytes differs from a recount");
    }
    return cursors;
  }
};

namespace test {

Invariants::Invariants(const Sequence& sequence) : cache_(detail::Access::impl(sequence)->cache) {}

std::string Invariants::broken() const {
  const std::shared_ptr<detail::CacheImpl> cache = cache_.lock();
  if (cache == nullptr || cache->inherited()) return {};
  const std::scoped_lock lock(cache->mutex);
  try {
    std::vector<const Cursor*> cursors;
    if (auto* stores = dynamic_cast<PrefixStores*>(cache->stores.get())) {
      cursors = WriteQueueChecker::check(stores->queue());
    }
    InvariantChecker::check(cache->manager, cursors);
  } catch (const std::logic_error& error) {
    return error.what();
  }
  return {};
}

void Invariants::expect_after(const char* operation) const {
  const std::string message = broken();
  if (!message.empty()) ADD_FAILURE() << "after " << operation << ": " << message;
}

}  // namespace test
}  // namespace pagedkv
