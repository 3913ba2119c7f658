#include "pages/pool.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/check.h"

namespace pagedkv {
namespace {

// The spill file is mapped at the start of its region, which must suit any size of system page.
constexpr int64_t kSpillAlignment = int64_t{64} << 10;

/// The smallest multiple of the largest page that every kind fills well.
int64_t choose_slab_bytes(std::span<const int64_t> page_bytes, int64_t memory) {
  constexpr int64_t kMaxMultiple = 16;
  constexpr double kGoodWaste = 0.02;
  // With fewer slabs than this, the partly used ones would waste more than a better fit saves.
  constexpr int64_t kMinSlabs = 256;
  const int64_t largest = std::ranges::max(page_bytes);
  int64_t best = largest;
  double best_waste = 1;
  for (int64_t multiple = 1; multiple <= kMaxMultiple && best_waste > kGoodWaste; ++multiple) {
    if (memory / largest / multiple < kMinSlabs) break;
    const int64_t bytes = multiple * largest;
    double waste = 0;
    for (const int64_t page : page_bytes) {
      waste = std::max(waste, static_cast<double>(bytes % page) / static_cast<double>(bytes));
    }
    if (waste < best_waste) {
      best = bytes;
      best_waste = waste;
    }
  }
  return best;
}

}  // namespace

void PageRef::on_first_reference(Page* page) noexcept { page->slab().pool->make_live(page); }

void PageRef::on_last_reference(Page* page) noexcept { page->slab().pool->retire(page); }

Pool::Pool(std::span<const int64_t> page_bytes, int64_t memory, int64_t spill,
           std::function<void(Page*)> unindex)
    : unindex_(std::move(unindex)),
      slab_bytes_(choose_slab_bytes(page_bytes, memory)),
      memory_(*this, page_bytes, slab_bytes_, 0, memory, Region::Order::kLatest),
      spill_(*this, page_bytes, slab_bytes_,
             spill > 0 ? round_up(memory_.capacity(), kSpillAlignment) : 0, spill,
             Region::Order::kLowest),
      eviction_(memory / std::ranges::max(page_bytes)) {
  const int64_t least = checked_mul(slab_bytes_, std::ssize(page_bytes), "Cache: a page's size");
  require(memory >= least, "Cache: memory is ", memory, " bytes, too little for one token; give ",
          least, " or more");
  require(spill == 0 || spill >= slab_bytes_, "Cache: the size of spill is ", spill,
          " bytes, too little for a page; give ", slab_bytes_, " or more");
}

bool Pool::fits(std::span<const int64_t> counts) const {
  int64_t slabs = 0;
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    slabs += spill_.slabs_needed(kind, counts[kind] - memory_.available_pages(kind));
  }
  return slabs <= memory_.idle_slabs() + spill_.idle_slabs();
}

std::vector<int64_t> Pool::spilled_share(std::span<const int64_t> counts) const {
  std::vector<int64_t> rest(counts.size());
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    rest[kind] = std::max<int64_t>(0, counts[kind] - memory_.available_pages(kind));
  }
  // Memory's idle slabs go first to the kinds that would otherwise need a new slab in the spill
  // region, as `fits` assumes, and then to any kind.
  int64_t idle = memory_.idle_slabs();
  for (const bool first_round : {true, false}) {
    for (size_t kind = 0; kind < counts.size(); ++kind) {
      const int64_t per_slab = memory_.pages_per_slab(kind);
      const int64_t slabs = std::min(idle, first_round ? spill_.slabs_needed(kind, rest[kind])
                                                       : ceil_div(rest[kind], per_slab));
      rest[kind] -= std::min(rest[kind], slabs * per_slab);
      idle -= slabs;
    }
  }
  return rest;
}

int64_t Pool::spill_file_needed(std::span<const int64_t> counts) const {
  if (spill_.capacity() == 0 || memory_.fits(counts) || !fits(counts)) return 0;
  const int64_t slabs = spill_.live_slabs() + spill_.slabs_needed(spilled_share(counts));
  return slabs * slab_bytes_ > spill_file_bytes_ ? slabs * slab_bytes_ : 0;
}

std::vector<std::vector<PageRef>> Pool::take(std::span<const int64_t> counts) {
  std::vector<int64_t> in_memory(counts.begin(), counts.end());
  if (memory_.fits(counts)) return take_from(memory_, std::move(in_memory));
  std::vector<std::vector<PageRef>> taken = take_from(spill_, spilled_share(counts));
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    in_memory[kind] -= std::ssize(taken[kind]);
    taken[kind].reserve(counts[kind]);
  }
  // Memory's pages are taken last, since eviction cannot be undone. They go in front, since the
  // start of a sequence is its most reusable part.
  std::vector<std::vector<PageRef>> resident = take_from(memory_, std::move(in_memory));
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    taken[kind].insert(taken[kind].begin(), std::move_iterator(resident[kind].begin()),
                       std::move_iterator(resident[kind].end()));
  }
  return taken;
}

std::vector<std::vector<PageRef>> Pool::take_from(Region& region, std::vector<int64_t> counts) {
  std::vector<std::vector<PageRef>> taken(counts.size());
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    taken[kind].reserve(counts[kind]);
    while (counts[kind] > 0) {
      // A kind that can do without another slab must not take one that a later kind needs.
      const bool may_use_idle_slab = region.slabs_needed(kind, counts[kind]) > 0 ||
                                     region.slabs_needed(counts) < region.idle_slabs();
      if (Page* page = region.allocate(kind, may_use_idle_slab)) {
        page->slots = {};
        taken[kind].emplace_back(page);
        --counts[kind];
        continue;
      }
      // The pages fit, so cached ones are in the way. That happens only in memory.
      Page* victim = eviction_.victim();
      eviction_.remember(*victim);
      ++evicted_pages_;
      discard(victim);
    }
  }
  return taken;
}

void Pool::make_live(Page* page) noexcept {
  if (page->is_indexed()) dequeue(page);
  region_of(*page).count_live(page, 1);
}

void Pool::retire(Page* page) noexcept {
  Region& region = region_of(*page);
  region.count_live(page, -1);
  if (!page->is_indexed()) return region.deallocate(page);
  if (&region == &spill_) {
    // The spill file holds only live pages.
    if (!page->is_duplicate()) ++evicted_pages_;
    unindex_(page);
    return region.deallocate(page);
  }
  eviction_.add(page);
  cached_bytes_ += memory_.page_bytes(page->slab().kind);
  if (page->is_duplicate()) discard(page);
}

void Pool::dequeue(Page* page) noexcept {
  eviction_.remove(page);
  cached_bytes_ -= memory_.page_bytes(page->slab().kind);
}

void Pool::free_cached(Page* page) noexcept {
  dequeue(page);
  memory_.deallocate(page);
}

void Pool::discard(Page* page) noexcept {
  unindex_(page);
  free_cached(page);
}

std::vector<Range> Pool::drop_cached() {
  while (Page* page = eviction_.victim()) discard(page);
  eviction_.forget_evicted();
  return memory_.empty_ranges();
}

bool Pool::may_evict(double bytes) const {
  return static_cast<double>(free_bytes()) < 2 * bytes;  // Twice, as slabs are not always full.
}

bool Pool::may_evict_recent(double bytes, double recent_bytes) const {
  // Older pages go first, except those that were used often enough to be allowed a greater age.
  const auto not_live = static_cast<double>(free_bytes() + cached_bytes_);
  return may_evict(bytes) && not_live < EvictionPolicy::kMaxAgeRatio * (bytes + recent_bytes);
}

}  // namespace pagedkv
