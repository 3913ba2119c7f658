#include "pages/pool.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <iterator>
#include <unordered_map>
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

std::string whole_number(double value) {
  std::array<char, 64> digits{};
  char* end = digits.data() + digits.size();
  return {digits.data(), std::to_chars(digits.data(), end, value, std::chars_format::fixed, 0).ptr};
}

}  // namespace

void PageRef::on_first_reference(Page* page) noexcept { page->slab().pool->make_live(page); }

void PageRef::on_last_reference(Page* page) noexcept { page->slab().pool->retire(page); }

Pool::Pool(std::span<const int64_t> page_bytes, int64_t memory, int64_t spill,
           std::function<void(Page*)> unindex, std::function<SlabSet()> pinned_slabs)
    : unindex_(std::move(unindex)),
      pinned_slabs_(std::move(pinned_slabs)),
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

std::vector<int64_t> Pool::past_live_slabs(std::span<const int64_t> counts) const {
  std::vector<int64_t> rest(counts.size());
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    rest[kind] = std::max<int64_t>(0, counts[kind] - memory_.available_pages(kind));
  }
  return rest;
}

int64_t Pool::slabs_short(std::span<const int64_t> counts) const {
  int64_t slabs = 0;
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    slabs += spill_.slabs_needed(kind, counts[kind] - memory_.available_pages(kind));
  }
  return slabs - memory_.idle_slabs() - spill_.idle_slabs();
}

bool Pool::fits(std::span<const int64_t> counts) const {
  const int64_t missing = slabs_short(counts);
  return missing <= 0 || missing <= compaction_gain(memory_, counts) +
                                        compaction_gain(spill_, past_live_slabs(counts));
}

bool Pool::fits_in_memory(std::span<const int64_t> counts) const {
  const int64_t missing = memory_.slabs_needed(counts) - memory_.idle_slabs();
  return missing <= 0 || missing <= compaction_gain(memory_, counts);
}

bool Pool::fits_after_release(std::span<const int64_t> counts,
                              std::span<const Page* const> released) const {
  std::unordered_map<const Slab*, int64_t> by_slab;
  for (const Page* page : released) {
    if (memory_.contains(page->address())) ++by_slab[&page->slab()];
  }
  std::vector<int64_t> rest(counts.begin(), counts.end());
  int64_t idle = 0;
  for (const auto& [slab, pages] : by_slab) {
    rest[slab->kind] -= pages;
    if (pages < slab->live) continue;
    // The whole slab becomes idle, so none of its pages counts for its kind.
    rest[slab->kind] += memory_.pages_per_slab(slab->kind);
    ++idle;
  }
  return slabs_short(rest) <= idle;
}

std::string Pool::describe_shortage(std::span<const int64_t> counts) const {
  const std::vector<int64_t> rest = past_live_slabs(counts);
  double needed = 0;  // It may be beyond any integer.
  int64_t spare = 0;
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    needed += static_cast<double>(counts[kind]) * static_cast<double>(memory_.page_bytes(kind));
    spare += memory_.spare_slabs(kind, counts[kind]) + spill_.spare_slabs(kind, rest[kind]);
  }
  const int64_t spill_free = spill_.capacity() - spill_.used_bytes();
  std::string text = concat(whole_number(needed), " bytes, and live sequences hold ",
                            memory_.used_bytes(), " of ", memory_.capacity(), " bytes");
  if (spill_.capacity() > 0) {
    text += concat(" and ", spill_.used_bytes(), " of the ", spill_.capacity(), " that may spill");
  }
  text += concat(", with ", free_bytes() + spill_free, " free and ", cached_bytes_, " cached");
  if (needed > static_cast<double>(free_bytes() + cached_bytes_ + spill_free)) return text;
  text += concat(
      ". That would be enough, but it is tied up in partly used slabs, each of which "
      "gives its ",
      slab_bytes_, " bytes to one kind of page");
  if (slabs_short(counts) > spare) return text;
  return text +
         ". They cannot be compacted while an open step, a read or a record uses their "
         "pages, so try again once that has ended";
}

bool Pool::needs_withheld(std::span<const int64_t> counts) const {
  const int64_t withheld = memory_.withheld_slabs();
  return withheld > 0 && memory_.slabs_needed(counts) > memory_.idle_slabs() - withheld;
}

std::vector<int64_t> Pool::spilled_share(std::span<const int64_t> counts, int64_t idle) const {
  std::vector<int64_t> rest = past_live_slabs(counts);
  // Memory's idle slabs go first to the kinds that would otherwise need a new slab in the spill
  // region, as `fits` assumes, and then to any kind.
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
  const int64_t idle = memory_.idle_slabs() + compaction_gain(memory_, counts);
  const int64_t slabs = spill_.live_slabs() + spill_.slabs_needed(spilled_share(counts, idle));
  const int64_t bytes =
      std::min(slabs * slab_bytes_, spill_.capacity());  // Compaction does the rest.
  return bytes > spill_file_bytes_ ? bytes : 0;
}

std::vector<std::vector<PageRef>> Pool::take(std::span<const int64_t> counts) {
  std::vector<int64_t> in_memory(counts.begin(), counts.end());
  compact(memory_, counts);
  if (memory_.fits(counts)) return take_from(memory_, std::move(in_memory));
  std::vector<int64_t> spilled = spilled_share(counts, memory_.idle_slabs());
  compact(spill_, spilled);
  std::vector<std::vector<PageRef>> taken = take_from(spill_, std::move(spilled));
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
    for (; counts[kind] > 0; --counts[kind]) {
      // A kind that can do without another slab must not take one that a later kind needs.
      const bool may_use_idle_slab =
          region.slabs_needed(kind, counts[kind]) > 0 ||
          region.slabs_needed(counts) < region.idle_slabs() - region.withheld_slabs();
      taken[kind].push_back(allocate(region, kind, may_use_idle_slab));
    }
  }
  return taken;
}

PageRef Pool::allocate(Region& region, size_t kind, bool may_use_idle_slab) {
  while (true) {
    if (Page* page = region.allocate(kind, may_use_idle_slab)) {
      page->slots = {};
      return PageRef(page);
    }
    // The page fits, so cached ones are in the way. That happens only in memory.
    Page* victim = eviction_.victim();
    eviction_.remember(*victim);
    ++evicted_pages_;
    discard(victim);
  }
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

void Pool::drop_cached() {
  while (Page* page = eviction_.victim()) discard(page);
  eviction_.forget_evicted();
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
