#include "pages/transaction.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>
#include <utility>

#include "base/best_effort.h"
#include "base/check.h"

namespace pagedkv {
namespace {

using Tail = PageNeeds::Tail;

int64_t pages_touched(const PendingAppend& append, int64_t page_size) {
  return ceil_div(append.sequence->length % page_size + append.count, page_size);
}

Page* tail_page(const PendingAppend& append, size_t group, int64_t page_size) {
  return append.sequence->tables[group].find(append.sequence->length / page_size);
}

PageNeeds count_needs(PageManager& manager, std::span<const PendingAppend> batch, bool per_token,
                      bool take_over) {
  const Model& model = manager.model();
  PageNeeds needs;
  needs.counts.resize(model.groups.size() + (model.states.empty() ? 0 : 1));
  std::unordered_set<const Page*> claimed;
  const auto choose = [&](const Page* page, int64_t slot) {
    if (page == nullptr) return Tail::kFresh;
    if (page->refs() > 1) {
      return page->slots.filled == slot && claimed.insert(page).second ? Tail::kInPlace
                                                                       : Tail::kCopy;
    }
    if (manager.index().indexed_slots(*page) <= slot) return Tail::kInPlace;
    return take_over ? Tail::kTakeOver : Tail::kCopy;
  };
  for (const PendingAppend& append : batch) {
    for (size_t group = 0; group < model.groups.size(); ++group) {
      const Tail tail = choose(tail_page(append, group, model.page_size),
                               append.sequence->length % model.page_size);
      const bool has_first = tail == Tail::kInPlace || tail == Tail::kTakeOver;
      needs.tails.push_back(tail);
      needs.counts[group] += pages_touched(append, model.page_size) - (has_first ? 1 : 0);
    }
    if (!model.states.empty()) needs.counts.back() += per_token ? append.count : 1;
  }
  return needs;
}

template <class T>
void reserve_more(std::vector<T>& items, size_t more) {
  const size_t size = items.size() + more;
  if (size > items.capacity()) items.reserve(std::max(size, 2 * items.size()));
}

/// Makes room in the sequence's tables for all that `append` may commit.
void reserve_entries(const PendingAppend& append) {
  for (size_t group = 0; group < append.pages.size(); ++group) {
    GroupTable& table = append.sequence->tables[group];
    reserve_more(table.entries, append.pages[group].size());
    table.held.reserve_one();
  }
  reserve_more(append.sequence->snapshots, append.snapshots.size());
  reserve_more(append.sequence->bidirectional, append.bidirectional.size());
}

[[noreturn]] void out_of_pages(PageManager& manager, std::span<const int64_t> counts) {
  fail<OutOfPages>("step: out of pages: the batch needs ",
                   std::reduce(counts.begin(), counts.end()), " more, of ",
                   manager.pool().describe_shortage(counts),
                   "; close sequences, step fewer tokens or raise memory");
}

}  // namespace

PageNeeds page_needs(PageManager& manager, std::span<const PendingAppend> batch, bool per_token) {
  PageNeeds needs = count_needs(manager, batch, per_token, false);
  if (manager.pool().memory().fits(needs.counts)) return needs;
  return count_needs(manager, batch, per_token, true);
}

Transaction::Transaction(PageManager& manager, std::vector<PendingAppend> batch, bool per_token,
                         const PageNeeds& needs)
    : manager_(manager), batch_(std::move(batch)) {
  const Model& model = manager.model();
  const int64_t page_size = model.page_size;
  if (!manager.pool().fits(needs.counts)) out_of_pages(manager, needs.counts);

  // What can throw comes before the first change.
  copies_.reserve(std::ranges::count(needs.tails, Tail::kCopy));
  for (PendingAppend& append : batch_) {
    append.pages.resize(model.groups.size());
    for (auto& pages : append.pages) pages.resize(pages_touched(append, page_size));
    if (!model.states.empty()) append.snapshots.resize(per_token ? append.count : 1);
    reserve_entries(append);
  }
  std::vector<size_t> next;
  std::vector<std::vector<PageRef>> taken;
  if (std::ranges::max(needs.counts) > 0) {  // Most decode steps need no new page.
    next.resize(needs.counts.size());
    taken = manager.pool().take(needs.counts);
  }
  const auto fresh = [&](size_t kind) { return std::move(taken[kind][next[kind]++]); };

  auto tail = needs.tails.begin();
  for (PendingAppend& append : batch_) {
    const int64_t slot = append.sequence->length % page_size;
    for (size_t group = 0; group < model.groups.size(); ++group, ++tail) {
      std::vector<PageRef>& pages = append.pages[group];
      Page* old = tail_page(append, group, page_size);
      if (*tail == Tail::kTakeOver && old->is_indexed()) manager.index().remove(old);
      pages[0] = *tail == Tail::kInPlace || *tail == Tail::kTakeOver ? PageRef(old) : fresh(group);
      if (*tail == Tail::kFresh) pages[0]->slots.has_gap = slot > 0;
      if (*tail == Tail::kCopy) {
        pages[0]->slots = old->slots;
        copies_.push_back({group, old->address(), pages[0]->address(), slot});
      }
      std::generate(pages.begin() + 1, pages.end(), [&] { return fresh(group); });
      for (const PageRef& page : pages) page->slots.filled = static_cast<int32_t>(page_size);
    }
    for (PageRef& snapshot : append.snapshots) snapshot = fresh(manager.snapshot_kind());
    append.sequence->pending = &append;
  }
  if (std::ranges::count(needs.tails, Tail::kTakeOver) == 0) return;
  best_effort([&] {
    for (PendingAppend& append : batch_) offer_tail(*append.sequence, append.sequence->length);
  });
}

std::vector<SlotMove> Transaction::moves(std::span<const Accepted> accepted) const {
  const Model& model = manager_.model();
  std::vector<SlotMove> moves;
  for (size_t i = 0; i < batch_.size(); ++i) {
    for (int64_t to = 0; to < std::ssize(accepted[i].path); ++to) {
      const int64_t from = accepted[i].path[to];
      for (size_t group = 0; group < model.groups.size() && from != to; ++group) {
        moves.push_back({group, batch_[i].slot(group, from, model.page_size),
                         batch_[i].slot(group, to, model.page_size)});
      }
    }
  }
  return moves;
}

void Transaction::commit(std::span<const Accepted> accepted) noexcept {
  for (size_t i = 0; i < batch_.size(); ++i) {
    PendingAppend& append = batch_[i];
    SequencePages& sequence = *append.sequence;
    if (accepted[i].count == 0) {
      roll_back(append);
      continue;
    }
    const int64_t before = sequence.length;
    commit_pages(append, accepted[i].count);
    commit_snapshots(append, accepted[i]);
    sequence.length += accepted[i].count;
    for (const Range range : ranges_before(append.bidirectional, sequence.length)) {
      sequence.bidirectional.push_back(range);
    }
    sequence.pending = nullptr;
    best_effort([&] { offer(append, accepted[i], before); });
    manager_.release_passed(sequence);
  }
}

void Transaction::commit_pages(PendingAppend& append, int64_t count) {
  const int64_t page_size = manager_.model().page_size;
  const int64_t before = append.sequence->length;
  for (size_t group = 0; group < append.pages.size(); ++group) {
    GroupTable& table = append.sequence->tables[group];
    int64_t index = before / page_size;
    for (PageRef& page : append.pages[group]) {
      const int64_t slots = std::min(page_size, before + count - index * page_size);
      if (slots <= 0) {
        page.reset();
        continue;
      }
      page->slots.filled = static_cast<int32_t>(slots);
      if (table.entries.empty() || table.entries.back().index != index) {
        table.entries.push_back({index});
      }
      table.entries.back().page = std::move(page);
      ++index;
    }
    table.held.append({before, before + count});
  }
}

void Transaction::commit_snapshots(PendingAppend& append, const Accepted& accepted) {
  SequencePages& sequence = *append.sequence;
  if (append.snapshots.size() == 1) {
    sequence.snapshots.push_back(
        {sequence.length + accepted.count, std::move(append.snapshots[0])});
  } else if (!append.snapshots.empty()) {
    for (int64_t i = 0; i < accepted.count; ++i) {
      PageRef& page = append.snapshots[accepted.token(i)];
      sequence.snapshots.push_back({sequence.length + i + 1, std::move(page)});
    }
    for (PageRef& rejected : append.snapshots) rejected.reset();
  }
}

void Transaction::offer(PendingAppend& append, const Accepted& accepted, int64_t before) {
  SequencePages& sequence = *append.sequence;
  const Visibility& visibility = sequence.visibility;
  // Tokens can be reused only up to the first one that the slide hid a key from, or that sees such
  // a token.
  const int64_t unhidden =
      std::clamp(visibility.sinks + visibility.recent, before, sequence.length);
  const int64_t count = whole_length(append.bidirectional, unhidden) - before;
  if (count == 0 || append.tokens.empty() || sequence.cursor.length() != before ||
      !visibility.hidden.empty()) {
    return offer_tail(sequence, before);
  }
  for (int64_t i = 0; i < count; ++i) append.tokens[i] = append.tokens[accepted.token(i)];
  manager_.index().extend(sequence, std::span(append.tokens).first(count));
  if (append.count > 1) manager_.index().offer_snapshot(sequence);
}

void Transaction::offer_tail(SequencePages& sequence, int64_t length) {
  manager_.index().offer_pages(sequence, length - length % manager_.model().page_size);
}

void Transaction::roll_back(PendingAppend& append) noexcept {
  const int64_t page_size = manager_.model().page_size;
  for (size_t group = 0; group < append.pages.size(); ++group) {
    const Page* own = tail_page(append, group, page_size);
    for (PageRef& page : append.pages[group]) {
      if (page.get() == own) {
        page->slots.filled = static_cast<int32_t>(append.sequence->length % page_size);
      }
      page.reset();
    }
  }
  for (PageRef& page : append.snapshots) page.reset();
  append.sequence->pending = nullptr;
}

void Transaction::abort() noexcept {
  for (PendingAppend& append : batch_) roll_back(append);
}

}  // namespace pagedkv
