#include "pages/region.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace pagedkv {
namespace {

bool higher(const Slab* a, const Slab* b) { return a->address > b->address; }

}  // namespace

Region::Region(Pool& pool, std::span<const int64_t> page_bytes, int64_t slab_bytes, int64_t address,
               int64_t size, Order order)
    : pool_(pool),
      slab_bytes_(slab_bytes),
      address_(address),
      slab_count_(size / slab_bytes),
      order_(order) {
  for (const int64_t bytes : page_bytes) {
    Kind& kind = kinds_.emplace_back();
    kind.page_bytes = bytes;
    kind.per_slab = slab_bytes / bytes;
  }
}

int64_t Region::slabs_needed(size_t kind, int64_t count) const {
  return ceil_div(std::max<int64_t>(0, count - kinds_[kind].available), kinds_[kind].per_slab);
}

int64_t Region::slabs_needed(std::span<const int64_t> counts) const {
  int64_t slabs = 0;
  for (size_t kind = 0; kind < counts.size(); ++kind) slabs += slabs_needed(kind, counts[kind]);
  return slabs;
}

int64_t Region::spare_slabs(size_t kind, int64_t count) const {
  return std::max<int64_t>(0, kinds_[kind].available - count) / kinds_[kind].per_slab;
}

Page* Region::allocate(size_t kind, bool may_use_idle_slab) {
  Slab* slab = kinds_[kind].live_with_room.front();
  if (slab == nullptr && may_use_idle_slab) {
    slab = kinds_[kind].idle_with_room.front();
    if (slab == nullptr) slab = take_empty_slab(kind);
  }
  if (slab == nullptr) return nullptr;
  Page* page = slab->free.front();
  slab->free.remove(page);
  ++slab->occupied;
  return page;
}

Slab* Region::take_empty_slab(size_t kind) {
  if (std::ssize(empty_) == withheld_) {
    if (std::ssize(slabs_) == slab_count_) return nullptr;
    // Reserve room for every slab, so that `deallocate` never allocates.
    if (empty_.capacity() <= slabs_.size()) empty_.reserve(2 * slabs_.size() + 1);
    Slab& added = slabs_.emplace_back();
    added.pool = &pool_;
    added.address = address_ + (std::ssize(slabs_) - 1) * slab_bytes_;
    empty_.push_back(&added);
  }
  const bool lowest = order_ == Order::kLowest;
  Slab* slab = lowest ? empty_.front() : empty_.back();
  if (lowest || slab->pages.empty() || slab->kind != kind) format(*slab, kind);
  if (lowest) std::ranges::pop_heap(empty_, higher);
  empty_.pop_back();
  return slab;
}

void Region::resize(Slab& slab, size_t count) {
  slab.pages.reserve(count);
  while (slab.pages.size() + spare_pages_.size() < count) {
    const size_t all = (chunks_.size() + 1) * std::tuple_size_v<PageChunk>;
    if (spare_pages_.capacity() < all) spare_pages_.reserve(2 * all);
    PageChunk& chunk = *chunks_.emplace_back(std::make_unique<PageChunk>());
    for (size_t i = chunk.size(); i-- > 0;) spare_pages_.push_back(&chunk[i]);
  }
  const auto move_last = [](std::vector<Page*>& from, std::vector<Page*>& to) {
    to.push_back(from.back());
    from.pop_back();
  };
  while (slab.pages.size() < count) move_last(spare_pages_, slab.pages);
  while (slab.pages.size() > count) move_last(slab.pages, spare_pages_);
}

void Region::format(Slab& slab, size_t kind) {
  resize(slab, kinds_[kind].per_slab);
  slab.kind = kind;
  slab.free = {};
  int64_t address = slab.address;
  for (Page* page : slab.pages) {
    page->slab_ = &slab;
    page->address_ = address;
    address += kinds_[kind].page_bytes;
    slab.free.push_back(page);
  }
}

void Region::count_live(Page* page, int64_t change) noexcept {
  Slab* slab = page->slab_;
  Kind& kind = kinds_[slab->kind];
  const bool was_live = slab->live > 0;
  slab->live += change;
  used_bytes_ += change * kind.page_bytes;
  kind.available -= change;
  if (was_live != (slab->live > 0)) {
    live_slabs_ += change;
    kind.live_slabs += change;
    kind.available += change * kind.per_slab;
  }
  relist(slab);
}

void Region::deallocate(Page* page) noexcept {
  Slab* slab = page->slab_;
  slab->free.push_front(page);
  --slab->occupied;
  relist(slab);
  if (slab->occupied > 0) return;
  empty_.push_back(slab);
  if (order_ == Order::kLowest) std::ranges::push_heap(empty_, higher);
}

void Region::relist(Slab* slab) noexcept {
  Kind& kind = kinds_[slab->kind];
  IntrusiveList<Slab>* list = slab->live > 0 ? &kind.live_with_room : &kind.idle_with_room;
  if (slab->free.front() == nullptr || slab->occupied == 0) list = nullptr;
  if (list == slab->list) return;
  if (slab->list != nullptr) slab->list->remove(slab);
  if (list != nullptr) list->push_back(slab);
  slab->list = list;
}

void Region::swap_places(Page* a, Page* b) noexcept {
  const int64_t page_bytes = kinds_[a->slab_->kind].page_bytes;
  const auto place_of = [&](const Page* page) -> Page*& {
    return page->slab_->pages[(page->address_ - page->slab_->address) / page_bytes];
  };
  std::swap(place_of(a), place_of(b));
  std::swap(a->slab_, b->slab_);
  std::swap(a->address_, b->address_);
}

std::vector<Range> Region::withhold_empty_slabs() {
  std::vector<Range> ranges;
  for (const Slab& slab : slabs_) {
    if (slab.occupied > 0) continue;
    if (ranges.empty() || ranges.back().stop != slab.address) ranges.push_back({slab.address, 0});
    ranges.back().stop = slab.address + slab_bytes_;
  }
  withheld_ = std::ssize(empty_);
  return ranges;
}

int64_t Region::trim() {
  int64_t count = std::ssize(slabs_);
  while (count > 0 && slabs_[count - 1].occupied == 0) --count;
  const int64_t bytes = count * slab_bytes_;
  std::erase_if(empty_, [&](const Slab* slab) { return slab->address >= address_ + bytes; });
  if (order_ == Order::kLowest) std::ranges::make_heap(empty_, higher);
  for (; std::ssize(slabs_) > count; slabs_.pop_back()) resize(slabs_.back(), 0);
  return bytes;
}

}  // namespace pagedkv
