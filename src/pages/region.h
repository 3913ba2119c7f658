// A range of addresses, cut into equal slabs that each hold pages of one kind.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "pagedkv/sequence.h"
#include "pages/intrusive_list.h"
#include "pages/page.h"

namespace pagedkv {

class Pool;

/// A slab is live while it has a live page, and idle otherwise. An idle slab is empty if it has no
/// cached page either, and can then go to any kind.
struct Slab : ListLinks<Slab> {
  Pool* pool = nullptr;
  int64_t address = 0;
  size_t kind = 0;
  int64_t live = 0;
  int64_t occupied = 0;  // The pages that are live or cached.
  IntrusiveList<Page> free;
  IntrusiveList<Slab>* list = nullptr;  // The list that the slab is on, if any.
  // In order of address. A page that moves joins another slab, and pointers to it stay valid.
  std::vector<Page*> pages;
};

class Region {
 public:
  /// Which empty slab is used next.
  enum class Order : uint8_t {
    kLatest,  // The one emptied last, whose memory is most likely in the CPU's caches.
    kLowest,  // The one at the lowest address, so that the file behind the region can shrink.
  };

  /// `page_bytes` gives the size of each kind of page. `size` is rounded down to whole slabs.
  Region(Pool& pool, std::span<const int64_t> page_bytes, int64_t slab_bytes, int64_t address,
         int64_t size, Order order);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  /// The idle slabs that must become live for that many more live pages.
  [[nodiscard]] int64_t slabs_needed(size_t kind, int64_t count) const;
  [[nodiscard]] int64_t slabs_needed(std::span<const int64_t> counts) const;
  [[nodiscard]] bool fits(std::span<const int64_t> counts) const {
    return slabs_needed(counts) <= idle_slabs();
  }
  /// The live slabs that a kind could do without, and still have room for `count` more pages.
  [[nodiscard]] int64_t spare_slabs(size_t kind, int64_t count) const;

  /// Takes a page off a free list, or returns null if none is free. The caller must give the page
  /// its first reference at once.
  Page* allocate(size_t kind, bool may_use_idle_slab);
  /// Records that `page` has become live (1), or is no longer live (-1).
  void count_live(Page* page, int64_t change) noexcept;
  void deallocate(Page* page) noexcept;

  /// Gives each of two live pages of one kind the other's place.
  void swap_places(Page* a, Page* b) noexcept;

  /// Hands out none of the slabs that are empty now until `end_withholding`, and returns their
  /// addresses. They still count as idle. Only for `Order::kLatest`.
  std::vector<Range> withhold_empty_slabs();
  void end_withholding() noexcept { withheld_ = 0; }
  [[nodiscard]] int64_t withheld_slabs() const { return withheld_; }
  /// Forgets the empty slabs at the end. Returns the bytes up to the end of the last other slab.
  int64_t trim();

  [[nodiscard]] int64_t address() const { return address_; }
  [[nodiscard]] int64_t capacity() const { return slab_count_ * slab_bytes_; }
  [[nodiscard]] bool contains(int64_t address) const {
    return address >= address_ && address < address_ + capacity();
  }
  [[nodiscard]] int64_t used_bytes() const { return used_bytes_; }
  [[nodiscard]] const std::deque<Slab>& slabs() const { return slabs_; }
  [[nodiscard]] int64_t live_slabs() const { return live_slabs_; }
  [[nodiscard]] int64_t live_slabs(size_t kind) const { return kinds_[kind].live_slabs; }
  [[nodiscard]] int64_t idle_slabs() const { return slab_count_ - live_slabs_; }
  [[nodiscard]] int64_t page_bytes(size_t kind) const { return kinds_[kind].page_bytes; }
  [[nodiscard]] int64_t pages_per_slab(size_t kind) const { return kinds_[kind].per_slab; }
  /// The free and cached pages in the live slabs of that kind.
  [[nodiscard]] int64_t available_pages(size_t kind) const { return kinds_[kind].available; }

 private:
  friend class InvariantChecker;

  struct Kind {
    int64_t page_bytes = 0;
    int64_t per_slab = 0;
    int64_t available = 0;
    int64_t live_slabs = 0;
    // Slabs with a free page. Live ones fill first, so that idle ones can go to another kind.
    IntrusiveList<Slab> live_with_room;
    IntrusiveList<Slab> idle_with_room;
  };

  using PageChunk = std::array<Page, 64>;

  /// Gives `slab` that many `Page` objects. If it throws, the slab is as it was.
  void resize(Slab& slab, size_t count);
  Slab* take_empty_slab(size_t kind);
  void format(Slab& slab, size_t kind);
  void relist(Slab* slab) noexcept;

  Pool& pool_;
  const int64_t slab_bytes_;
  const int64_t address_;
  const int64_t slab_count_;
  const Order order_;
  std::vector<Kind> kinds_;
  // Every `Page` object, side by side, since a sequence mostly walks them in the order they were
  // made.
  std::vector<std::unique_ptr<PageChunk>> chunks_;
  std::vector<Page*> spare_pages_;  // Those of them that no slab has. It has room for all.
  std::deque<Slab> slabs_;          // Grows with use, lowest address first.
  std::vector<Slab*> empty_;        // A stack for kLatest, and a heap for kLowest.
  int64_t withheld_ = 0;  // The slabs at the bottom of that stack that cannot be used yet.
  int64_t live_slabs_ = 0;
  int64_t used_bytes_ = 0;
};

}  // namespace pagedkv
