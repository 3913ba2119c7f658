// A page, and references to it. pages/invariants.h lists the rules that its fields obey.
//
// The fields are grouped by owner, and only the owner can write them. The cache's mutex guards all
// of them. Compaction may change a page's address unless the page is pinned (pages/invariants.h),
// so only the address of a pinned page may be used outside the lock.
#pragma once

#include <cstdint>
#include <utility>

#include "pages/intrusive_list.h"

namespace pagedkv {

struct Page;
struct PrefixNode;
struct Slab;

class EvictionFields {
  friend class EvictionPolicy;
  friend class InvariantChecker;

  // While the page is cached: when it joined an eviction queue, and which one.
  uint64_t cached_at_ : 56 = 0;
  uint64_t queue_ : 8 = 0;
};

class PoolFields {
 public:
  /// The offset in the back end's memory.
  [[nodiscard]] int64_t address() const { return address_; }
  [[nodiscard]] const Slab& slab() const { return *slab_; }
  [[nodiscard]] int64_t refs() const { return refs_; }

 private:
  friend class PageRef;
  friend class Region;

  int64_t address_ = 0;
  Slab* slab_ = nullptr;
  int64_t refs_ = 0;
};

class IndexFields {
 public:
  [[nodiscard]] bool is_indexed() const { return node_ != nullptr; }
  /// Whether the index prefers another page with the same tokens. A duplicate is never cached.
  [[nodiscard]] bool is_duplicate() const { return duplicate_; }

 private:
  friend class InvariantChecker;
  friend class PrefixIndex;
  friend const PrefixNode& node_of(const IndexFields& page);

  PrefixNode* node_ = nullptr;  // The deepest node whose tokens the page holds.
  Page* previous_duplicate_ = nullptr;
  Page* next_duplicate_ = nullptr;
  bool duplicate_ = false;
};

/// Which slots of a page hold tokens. It starts empty, and the step or load that writes sets it.
struct WrittenSlots {
  /// No holder sees a slot from here on. A sequence that ends exactly here may append in place,
  /// however many share the page. An open step claims the page by setting this to the page size.
  int32_t filled = 0;
  int32_t first = 0;     ///< Above 0 if the page was loaded from a window that began inside it.
  bool has_gap = false;  ///< Other slots were skipped too, so the index cannot use the page.
};

/// The keys and values of `page_size` tokens of one group, or a snapshot of the recurrent states.
/// Its links serve its slab's free list while it is free, and an eviction queue while it is cached.
struct Page : ListLinks<Page>, EvictionFields, PoolFields, IndexFields {
  WrittenSlots slots;
};

/// One reference to a page, or null. Making, resetting or destroying one that is not null needs the
/// cache's lock. The order of release is the order of eviction, so release a sequence tail first.
class PageRef {
 public:
  PageRef() = default;
  explicit PageRef(Page* page) noexcept : page_(page) {
    if (page->refs_++ == 0) on_first_reference(page);
  }
  PageRef(PageRef&& other) noexcept : page_(std::exchange(other.page_, nullptr)) {}
  PageRef& operator=(PageRef&& other) noexcept {
    release(std::exchange(page_, std::exchange(other.page_, nullptr)));
    return *this;
  }
  ~PageRef() { release(page_); }

  /// Another reference to the same page.
  [[nodiscard]] PageRef share() const noexcept { return PageRef(page_); }
  void reset() noexcept { release(std::exchange(page_, nullptr)); }

  [[nodiscard]] Page* get() const { return page_; }
  Page* operator->() const { return page_; }
  Page& operator*() const { return *page_; }
  explicit operator bool() const { return page_ != nullptr; }

 private:
  static void release(Page* page) noexcept {
    if (page != nullptr && --page->refs_ == 0) on_last_reference(page);
  }
  // These tell the page's pool, and are defined with it.
  static void on_first_reference(Page* page) noexcept;
  static void on_last_reference(Page* page) noexcept;

  Page* page_ = nullptr;
};

}  // namespace pagedkv
