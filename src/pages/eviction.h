// Decides which cached page goes next. Pages wait in four queues, for those used once, twice,
// three times and more. The victim has the greatest age, halved for each further use.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "pagedkv/sequence.h"
#include "pages/intrusive_list.h"
#include "pages/page.h"

namespace pagedkv {

/// What the policy knows of a prefix. Its `uses` never fall and are never below those of a longer
/// prefix, and its pages are released after that one's. So it is also evicted after that one.
struct Usage {
  static constexpr uint8_t kMaxUses = 4;

  // Recognises a prefix that returns after eviction. A collision only miscounts uses.
  uint64_t key = 0;
  uint8_t uses = 1;

  /// Extends `key` by `tokens`. The result does not depend on how they are cut into calls.
  void append(std::span<const Token> tokens);
};

class EvictionPolicy {
 public:
  /// How many times as old as a page that was used once the most used page can get.
  static constexpr int kMaxAgeRatio = 1 << (Usage::kMaxUses - 1);

  /// `capacity` is how many of its largest pages the pool can hold.
  explicit EvictionPolicy(int64_t capacity) : capacity_(capacity) {}

  /// Queues an indexed page that has lost its last reference.
  void add(Page* page) noexcept;
  void remove(Page* page) noexcept { queues_[page->queue_].remove(page); }

  /// Null if nothing is cached.
  [[nodiscard]] Page* victim() const noexcept;

  /// Notes the uses of a page that is about to be evicted.
  void remember(const Page& page);

  /// The uses that the prefix had when it was evicted, or 0 if that is too long ago.
  uint8_t recall(uint64_t key) noexcept;

  void forget_evicted() noexcept { evicted_ = std::vector<Bucket>(); }

 private:
  friend class InvariantChecker;

  /// The latest evictions whose keys hash to this bucket, newest first. A mark has bits of the key
  /// above 3 bits of uses, or is 0 if unused.
  struct alignas(64) Bucket {
    std::array<uint32_t, 16> marks{};
  };

  Bucket& bucket(uint64_t key) { return evicted_[(key >> 32) * evicted_.size() >> 32]; }

  int64_t capacity_;
  int64_t clock_ = 0;                                        // Counts calls to `add`.
  std::array<IntrusiveList<Page>, Usage::kMaxUses> queues_;  // [uses - 1], oldest first.
  std::vector<Bucket> evicted_;                              // Empty until the first eviction.
};

}  // namespace pagedkv
