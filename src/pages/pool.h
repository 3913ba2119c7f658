// Hands out pages from the memory budget, evicting cached ones as needed, and then from the spill
// region, whose addresses lie past the budget. If one kind of page lacks room that another has
// left unused, it compacts the other first. The cache's mutex guards all of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "pagedkv/sequence.h"
#include "pages/eviction.h"
#include "pages/page.h"
#include "pages/region.h"
#include "plan/plan.h"

namespace pagedkv {

/// In every call, `counts` gives a number of pages for each kind.
class Pool {
 public:
  using SlabSet = std::unordered_set<const Slab*>;
  using Mover = std::function<void(std::span<const PageMove>)>;

  /// `page_bytes` gives the size of each kind of page. A `spill` of 0 bytes turns spilling off.
  /// `unindex` must take a page out of the prefix index, and `pinned_slabs` must list the slabs
  /// that have a pinned page.
  /// Errors: InvalidArgument if `memory` cannot hold one page of each kind, or `spill` one slab.
  Pool(std::span<const int64_t> page_bytes, int64_t memory, int64_t spill,
       std::function<void(Page*)> unindex, std::function<SlabSet()> pinned_slabs);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  /// `move` must copy the bytes of pages. A pool of several kinds needs it before `take`.
  void set_mover(Mover move) { move_ = std::move(move); }

  /// Whether that many more pages could be live, in the two regions together.
  [[nodiscard]] bool fits(std::span<const int64_t> counts) const;
  /// The same without the spill region.
  [[nodiscard]] bool fits_in_memory(std::span<const int64_t> counts) const;
  /// Whether they would fit, without compaction, once the live pages `released` were let go.
  [[nodiscard]] bool fits_after_release(std::span<const int64_t> counts,
                                        std::span<const Page* const> released) const;
  /// For pages that do not fit: what they need, what there is, and why it is not enough.
  [[nodiscard]] std::string describe_shortage(std::span<const int64_t> counts) const;

  /// The size to which the spill file must grow before `take`. It is 0 if the file is large enough,
  /// and also if the pages do not fit at all.
  [[nodiscard]] int64_t spill_file_needed(std::span<const int64_t> counts) const;
  void set_spill_file_bytes(int64_t bytes) { spill_file_bytes_ = bytes; }
  /// Gives up the unused end of the spill region. Returns the size to which the file may shrink.
  int64_t trim_spill() { return spill_file_bytes_ = spill_.trim(); }

  /// Returns [kind][page]. The pages must fit, the spill file must be large enough, and
  /// `needs_withheld` must be false. Only what memory cannot hold even by evicting and compacting
  /// is spilled. Any page that is not pinned may get another address.
  std::vector<std::vector<PageRef>> take(std::span<const int64_t> counts);

  /// Evicts every cached page.
  void drop_cached();

  /// Returns the addresses of the empty slabs in memory, and hands none of them out until
  /// `end_withholding`, so that they can be discarded outside the lock. `fits` still counts them.
  std::vector<Range> withhold_empty_slabs() { return memory_.withhold_empty_slabs(); }
  void end_withholding() noexcept { memory_.end_withholding(); }
  /// Whether `take` must wait for `end_withholding`.
  [[nodiscard]] bool needs_withheld(std::span<const int64_t> counts) const;

  /// Estimates whether `bytes` of new pages need more than the free memory.
  [[nodiscard]] bool may_evict(double bytes) const;
  /// Estimates whether they may even evict one of the `recent_bytes` that were cached last.
  [[nodiscard]] bool may_evict_recent(double bytes, double recent_bytes) const;

  [[nodiscard]] const Region& memory() const { return memory_; }
  [[nodiscard]] const Region& spill() const { return spill_; }
  [[nodiscard]] int64_t cached_bytes() const { return cached_bytes_; }
  [[nodiscard]] int64_t free_bytes() const {
    return memory_.capacity() - memory_.used_bytes() - cached_bytes_;
  }
  [[nodiscard]] int64_t evicted_pages() const { return evicted_pages_; }

 private:
  friend class InvariantChecker;
  friend class PageRef;      // For `make_live` and `retire`.
  friend class PrefixIndex;  // For `free_cached` and `recall_uses`.

  void make_live(Page* page) noexcept;
  void retire(Page* page) noexcept;
  /// Frees a cached page that the index no longer has.
  void free_cached(Page* page) noexcept;
  uint8_t recall_uses(uint64_t key) noexcept { return eviction_.recall(key); }

  Region& region_of(const Page& page) {
    return page.address() < memory_.capacity() ? memory_ : spill_;
  }
  /// The part of `counts` that memory's live slabs have no room for.
  [[nodiscard]] std::vector<int64_t> past_live_slabs(std::span<const int64_t> counts) const;
  /// The part of `counts` that goes to the spill region, if memory has `idle` idle slabs.
  [[nodiscard]] std::vector<int64_t> spilled_share(std::span<const int64_t> counts,
                                                   int64_t idle) const;
  /// The slabs that are missing in the two regions together, before any compaction.
  [[nodiscard]] int64_t slabs_short(std::span<const int64_t> counts) const;
  std::vector<std::vector<PageRef>> take_from(Region& region, std::vector<int64_t> counts);
  /// A new page, for which it evicts as many as it takes. The page must fit.
  PageRef allocate(Region& region, size_t kind, bool may_use_idle_slab);

  // These are in compaction.cpp.
  /// The live slabs that `compact` could make idle.
  [[nodiscard]] int64_t compaction_gain(const Region& region,
                                        std::span<const int64_t> counts) const;
  /// Makes live slabs idle, by moving their live pages, until `counts` fit or no more can be.
  void compact(Region& region, std::span<const int64_t> counts);
  void vacate(Region& region, std::span<const Slab* const> slabs);

  void dequeue(Page* page) noexcept;
  void discard(Page* page) noexcept;

  const std::function<void(Page*)> unindex_;
  const std::function<SlabSet()> pinned_slabs_;
  Mover move_;
  const int64_t slab_bytes_;
  Region memory_;
  Region spill_;
  int64_t spill_file_bytes_ = 0;
  EvictionPolicy eviction_;
  int64_t cached_bytes_ = 0;
  int64_t evicted_pages_ = 0;
};

}  // namespace pagedkv
