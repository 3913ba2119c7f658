// The pool's compaction. Sequences that grew together have their pages in the same slabs, so when
// most of them close, many slabs are nearly unused but none can go to another kind. The live pages
// of the sparsest slabs then move into the others. Pinned pages never move.
#include <algorithm>
#include <vector>

#include "pages/pool.h"

namespace pagedkv {
namespace {

/// [kind]: the slabs that it could do without, if no page were pinned.
std::vector<int64_t> spare_slabs_of(const Region& region, std::span<const int64_t> counts) {
  std::vector<int64_t> spare(counts.size());
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    spare[kind] = region.spare_slabs(kind, counts[kind]);
  }
  return spare;
}

}  // namespace

int64_t Pool::compaction_gain(const Region& region, std::span<const int64_t> counts) const {
  const std::vector<int64_t> spare = spare_slabs_of(region, counts);
  if (std::ranges::max(spare) == 0) return 0;
  std::vector<int64_t> pinned(counts.size());
  for (const Slab* slab : pinned_slabs_()) {
    if (region.contains(slab->address)) ++pinned[slab->kind];
  }
  int64_t gain = 0;
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    gain += std::min(spare[kind], region.live_slabs(kind) - pinned[kind]);
  }
  return gain;
}

void Pool::compact(Region& region, std::span<const int64_t> counts) {
  const int64_t wanted = region.slabs_needed(counts) - region.idle_slabs();
  if (wanted <= 0) return;
  std::vector<int64_t> spare = spare_slabs_of(region, counts);
  if (std::ranges::max(spare) == 0) return;

  const SlabSet pinned = pinned_slabs_();
  std::vector<const Slab*> candidates;
  for (const Slab& slab : region.slabs()) {
    if (slab.live > 0 && spare[slab.kind] > 0 && !pinned.contains(&slab)) {
      candidates.push_back(&slab);
    }
  }
  const auto fuller = [&](const Slab* a, const Slab* b) {
    return a->live * region.page_bytes(a->kind) > b->live * region.page_bytes(b->kind);
  };
  std::ranges::make_heap(candidates, fuller);
  std::vector<const Slab*> chosen;
  while (std::ssize(chosen) < wanted && !candidates.empty()) {
    std::ranges::pop_heap(candidates, fuller);
    if (spare[candidates.back()->kind]-- > 0) chosen.push_back(candidates.back());
    candidates.pop_back();
  }
  if (!chosen.empty()) vacate(region, chosen);
}

void Pool::vacate(Region& region, std::span<const Slab* const> slabs) {
  std::vector<Page*> moving;
  for (const Slab* slab : slabs) {
    for (Page* page : slab->pages) {
      if (page->refs() > 0) moving.push_back(page);
    }
  }
  // Each page gets a new one as its target. New pages that turn out to lie in `slabs` are held as
  // well, so that they are not handed out again. All of them are freed at the end.
  const SlabSet leaving(slabs.begin(), slabs.end());
  std::vector<PageRef> targets;
  std::vector<PageRef> passed_over;
  std::vector<PageMove> moves;
  for (const Page* page : moving) {
    const size_t kind = page->slab().kind;
    PageRef target = allocate(region, kind, false);
    while (leaving.contains(&target->slab())) {
      passed_over.push_back(std::move(target));
      target = allocate(region, kind, false);
    }
    moves.push_back({page->address(), target->address(), region.page_bytes(kind)});
    targets.push_back(std::move(target));
  }
  move_(moves);  // If it throws, every page is still where it was.
  for (size_t i = 0; i < moving.size(); ++i) region.swap_places(moving[i], targets[i].get());
}

}  // namespace pagedkv
