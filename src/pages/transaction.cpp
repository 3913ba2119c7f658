#include "pages/transaction.h"

#include <algorithm>
#include <string>
#include <unordered_set>
#include <utility>

#include "base/best_effort.h"
#include "base/check.h"

namespace pagedkv {
namespace {

/// How a sequence gets the page for its first new token.
enum class Tail : uint8_t {
  kFresh,    // It has none.
  kInPlace,  // Nobody sees the slots that it writes.
  kCopy,
  kSeize,  // Only the index sees them, and there is no room for a copy: the index loses them.
};

struct Needs {
  std::vector<Tail> tails;      // [sequence][group]
  std::vector<int64_t> counts;  // [kind]
};

int64_t pages_touched(const Growth& growth, int64_t page_size) {
  return ceil_div(growth.history->length % page_size + growth.count, page_size);
}

Page* tail_page(const Growth& growth, size_t group, int64_t page_size) {
  return growth.history->tables[group].find(growth.history->length / page_size);
}

Needs count_needs(Books& books, std::span<const Growth> batch, bool per_token, bool seize) {
  const Model& model = books.model();
  Needs needs;
  needs.counts.resize(model.groups.size() + (model.states.empty() ? 0 : 1));
  std::unordered_set<const Page*> claimed;
  const auto choose = [&](const Page* page, int64_t slot) {
    if (page == nullptr) return Tail::kFresh;
    if (page->refs > 1) {
      return page->filled == slot && claimed.insert(page).second ? Tail::kInPlace : Tail::kCopy;
    }
    if (books.index().indexed_slots(*page) <= slot) return Tail::kInPlace;
    return seize ? Tail::kSeize : Tail::kCopy;
  };
  for (const Growth& growth : batch) {
    for (size_t group = 0; group < model.groups.size(); ++group) {
      const Tail tail = choose(tail_page(growth, group, model.page_size),
                               growth.history->length % model.page_size);
      const bool has_first = tail == Tail::kInPlace || tail == Tail::kSeize;
      needs.tails.push_back(tail);
      needs.counts[group] += pages_touched(growth, model.page_size) - (has_first ? 1 : 0);
    }
    if (!model.states.empty()) needs.counts.back() += per_token ? growth.count : 1;
  }
  return needs;
}

Needs least_needs(Books& books, std::span<const Growth> batch, bool per_token) {
  Needs needs = count_needs(books, batch, per_token, false);
  return books.pool().fits(needs.counts) ? needs : count_needs(books, batch, per_token, true);
}

template <class T>
void reserve_more(std::vector<T>& items, size_t more) {
  const size_t size = items.size() + more;
  if (size > items.capacity()) items.reserve(std::max(size, 2 * items.size()));
}

/// Makes room in the history for all that `growth` may commit.
void reserve_entries(const Growth& growth) {
  for (size_t group = 0; group < growth.pages.size(); ++group) {
    GroupTable& table = growth.history->tables[group];
    reserve_more(table.entries, growth.pages[group].size());
    table.held.reserve_one();
  }
  reserve_more(growth.history->snapshots, growth.snapshots.size());
}

[[noreturn]] void out_of_pages(Books& books, std::span<const int64_t> counts) {
  const Pool& pool = books.pool();
  const SpillPool& spill = books.spill();
  const std::string spilled =
      spill.capacity() == 0
          ? ""
          : concat(" and ", spill.used_bytes(), " of the ", spill.capacity(), " that may spill");
  int64_t pages = 0;
  double bytes = 0;
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    pages += counts[kind];
    bytes += static_cast<double>(counts[kind]) * static_cast<double>(pool.page_bytes(kind));
  }
  fail<OutOfPages>("step: out of pages: the batch needs ", pages, " more (", bytes / (1 << 20),
                   " MiB), and live sequences hold ", pool.used_bytes(), " of ", pool.capacity(),
                   " bytes", spilled, "; close sequences, step fewer tokens or raise memory");
}

}  // namespace

bool Transaction::fits(Books& books, std::span<const Growth> batch, bool per_token) {
  return books.spill().fits(least_needs(books, batch, per_token).counts);
}

Transaction::Transaction(Books& books, std::vector<Growth> batch, bool per_token)
    : books_(books), batch_(std::move(batch)) {
  const Model& model = books.model();
  const int64_t page_size = model.page_size;
  SpillPool& pool = books.spill();
  const Needs needs = least_needs(books, batch_, per_token);
  if (!pool.fits(needs.counts)) out_of_pages(books, needs.counts);

  // What can throw comes before the first change.
  copies_.reserve(std::ranges::count(needs.tails, Tail::kCopy));
  for (Growth& growth : batch_) {
    growth.pages.assign(model.groups.size(), std::vector<Page*>(pages_touched(growth, page_size)));
    if (!model.states.empty()) growth.snapshots.resize(per_token ? growth.count : 1);
    reserve_entries(growth);
  }
  std::vector<size_t> next(needs.counts.size());
  const std::vector<std::vector<Page*>> taken = pool.take(needs.counts);
  const auto fresh = [&](size_t kind) { return taken[kind][next[kind]++]; };

  auto tail = needs.tails.begin();
  for (Growth& growth : batch_) {
    const int64_t slot = growth.history->length % page_size;
    for (size_t group = 0; group < model.groups.size(); ++group, ++tail) {
      std::vector<Page*>& pages = growth.pages[group];
      Page* old = tail_page(growth, group, page_size);
      if (*tail == Tail::kSeize && old->node != nullptr) books.index().forget(old);
      if (*tail == Tail::kInPlace || *tail == Tail::kSeize) {
        pages[0] = old;
      } else {
        pages[0] = fresh(group);
        pages[0]->holed = *tail == Tail::kCopy ? old->holed : slot > 0;
        pages[0]->first = *tail == Tail::kCopy ? old->first : 0;
      }
      if (*tail == Tail::kCopy) copies_.push_back({group, old->address, pages[0]->address, slot});
      std::generate(pages.begin() + 1, pages.end(), [&] { return fresh(group); });
      for (Page* page : pages) page->filled = static_cast<int32_t>(page_size);
    }
    std::ranges::generate(growth.snapshots, [&] { return fresh(books.snapshot_kind()); });
    growth.history->in_step = true;
  }
  if (std::ranges::count(needs.tails, Tail::kSeize) == 0) return;
  best_effort([&] {
    for (Growth& growth : batch_) offer_tail(*growth.history, growth.history->length);
  });
}

std::vector<SlotMove> Transaction::moves(std::span<const Kept> kept) const {
  const Model& model = books_.model();
  std::vector<SlotMove> moves;
  for (size_t i = 0; i < batch_.size(); ++i) {
    for (int64_t to = 0; to < std::ssize(kept[i].path); ++to) {
      const int64_t from = kept[i].path[to];
      for (size_t group = 0; group < model.groups.size() && from != to; ++group) {
        moves.push_back({group, batch_[i].slot(group, from, model.page_size),
                         batch_[i].slot(group, to, model.page_size)});
      }
    }
  }
  return moves;
}

void Transaction::commit(std::span<const Kept> kept) noexcept {
  for (size_t i = 0; i < batch_.size(); ++i) {
    Growth& growth = batch_[i];
    History& history = *growth.history;
    if (kept[i].count == 0) {
      give_back(growth);
      continue;
    }
    const int64_t before = history.length;
    commit_pages(growth, kept[i].count);
    commit_snapshots(growth, kept[i]);
    history.length += kept[i].count;
    history.in_step = false;
    best_effort([&] { offer(growth, kept[i], before); });
    books_.release_passed(history);
  }
}

void Transaction::commit_pages(Growth& growth, int64_t count) {
  const int64_t page_size = books_.model().page_size;
  const int64_t before = growth.history->length;
  for (size_t group = 0; group < growth.pages.size(); ++group) {
    GroupTable& table = growth.history->tables[group];
    int64_t index = before / page_size;
    for (Page* page : growth.pages[group]) {
      const int64_t slots = std::min(page_size, before + count - index * page_size);
      page->filled = static_cast<int32_t>(slots);
      if (slots <= 0) {
        books_.pool().release(page);
      } else if (table.entries.empty() || table.entries.back().index != index) {
        table.entries.push_back({index, page});
      } else if (table.entries.back().page != page) {
        books_.pool().release(std::exchange(table.entries.back().page, page));
      }
      ++index;
    }
    table.held.append({before, before + count});
  }
}

void Transaction::commit_snapshots(Growth& growth, const Kept& kept) {
  History& history = *growth.history;
  if (growth.snapshots.size() == 1) {
    history.snapshots.push_back({history.length + kept.count, growth.snapshots[0]});
  } else if (!growth.snapshots.empty()) {
    for (int64_t i = 0; i < kept.count; ++i) {
      Page* page = std::exchange(growth.snapshots[kept.token(i)], nullptr);
      history.snapshots.push_back({history.length + i + 1, page});
    }
    for (Page* rejected : growth.snapshots) {
      if (rejected != nullptr) books_.pool().release(rejected);
    }
  }
}

void Transaction::offer(Growth& growth, const Kept& kept, int64_t before) {
  History& history = *growth.history;
  const Visibility& visibility = history.visibility;
  // Up to the first token that the slide hid a key from.
  const int64_t count =
      std::clamp<int64_t>(visibility.sinks + visibility.recent - before, 0, kept.count);
  if (count == 0 || growth.tokens.empty() || history.cursor.length != before ||
      !visibility.hidden.empty()) {
    return offer_tail(history, before);
  }
  for (int64_t i = 0; i < count; ++i) growth.tokens[i] = growth.tokens[kept.token(i)];
  books_.index().extend(history, std::span(growth.tokens).first(count));
  if (growth.count > 1) books_.index().offer_snapshot(history);
}

void Transaction::offer_tail(History& history, int64_t length) {
  books_.index().offer_pages(history, length - length % books_.model().page_size);
}

void Transaction::give_back(Growth& growth) noexcept {
  const int64_t page_size = books_.model().page_size;
  for (size_t group = 0; group < growth.pages.size(); ++group) {
    const Page* own = tail_page(growth, group, page_size);
    for (Page* page : growth.pages[group]) {
      if (page == own) {
        page->filled = static_cast<int32_t>(growth.history->length % page_size);
      } else {
        books_.pool().release(page);
      }
    }
  }
  for (Page* page : growth.snapshots) books_.pool().release(page);
  growth.history->in_step = false;
}

void Transaction::abort() noexcept {
  for (Growth& growth : batch_) give_back(growth);
}

}  // namespace pagedkv
