#include "pages/prefix_index.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/check.h"

namespace pagedkv {
namespace {

/// The node that holds the cursor's last token. A split may have moved it up the path.
PrefixNode* node_at(const Cursor& cursor) {
  PrefixNode* node = cursor.node;
  while (node->parent != nullptr && node->start >= cursor.length) node = node->parent;
  return node;
}

PrefixNode* find_child(const PrefixNode& node, Token token) {
  const auto child = node.children.find(token);
  return child == node.children.end() ? nullptr : child->second.get();
}

int64_t common_length(std::span<const Token> a, std::span<const Token> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

void add_spare(Page* page) {
  page->spare = true;
  page->previous_spare = nullptr;
  page->next_spare = std::exchange(page->node->spares, page);
  if (page->next_spare != nullptr) page->next_spare->previous_spare = page;
}

void remove_spare(Page* page) {
  if (!std::exchange(page->spare, false)) return;
  Page* previous = page->previous_spare;
  (previous != nullptr ? previous->next_spare : page->node->spares) = page->next_spare;
  if (page->next_spare != nullptr) page->next_spare->previous_spare = previous;
}

/// Another page of that kind with the tokens of `node`, or null.
Page* take_spare(const PrefixNode& node, size_t kind) {
  Page* page = node.spares;
  while (page != nullptr && page->slab->kind != kind) page = page->next_spare;
  if (page != nullptr) remove_spare(page);
  return page;
}

/// Counts a use of `last` and of all that leads to it.
void count_hit(PrefixNode* last) {
  for (; last->usage.uses < Usage::kMaxUses; last = last->parent) ++last->usage.uses;
}

/// Counts tokens that were computed again. Going back and forth in one sequence earns no more uses
/// than its start has.
void count_repeat(PrefixNode& node) {
  if (node.usage.uses < node.parent->usage.uses) ++node.usage.uses;
}

/// Counts the return of a prefix that was evicted after `uses`.
void count_return(PrefixNode* node, uint8_t uses) {
  uses = std::min<uint8_t>(uses + 1, Usage::kMaxUses);
  for (; node->usage.uses < uses; node = node->parent) node->usage.uses = uses;
}

}  // namespace

PrefixIndex::PrefixIndex(const Model& model, int64_t rewind, Pool& pool)
    : model_(model), rewind_(rewind), pool_(pool) {}

PrefixIndex::~PrefixIndex() {
  // Leaf by leaf: a long prompt is a path too deep for recursion.
  for (auto& [scope, root] : roots_) {
    PrefixNode* node = &root;
    while (!root.children.empty()) {
      while (!node->children.empty()) node = node->children.begin()->second.get();
      node = node->parent;
      node->children.erase(node->children.begin());
    }
  }
}

int64_t PrefixIndex::first_needed(size_t group, int64_t length) const {
  return Visibility::first_sink(length - rewind_ - 1, model_.groups[group].window);
}

bool PrefixIndex::ends_page(const PrefixNode& node) const {
  return node.stop() % model_.page_size == 0;
}

PrefixNode* PrefixIndex::earlier_in_page(const PrefixNode& node) const {
  return node.start % model_.page_size == 0 ? nullptr : node.parent;
}

Page* PrefixIndex::reusable_page(const History& history, size_t group,
                                 const PrefixNode& node) const {
  Page* page = history.tables[group].find(node.start / model_.page_size);
  return page != nullptr && !page->holed ? page : nullptr;
}

int64_t PrefixIndex::indexed_slots(const Page& page) const {
  return page.node == nullptr ? 0 : (page.node->stop() - 1) % model_.page_size + 1;
}

History PrefixIndex::find(const std::string& scope, std::span<const Token> prompt) {
  auto& [name, root] = *roots_.try_emplace(scope).first;
  root.scope = &name;
  root.usage = {.key = std::hash<std::string>()(scope), .uses = Usage::kMaxUses};
  PrefixNode* best = &root;
  int64_t best_length = 0;
  std::vector<int64_t> unbroken_from(model_.groups.size(), 0);
  PrefixNode* node = &root;
  int64_t length = 0;
  while (length == node->stop() && length < std::ssize(prompt)) {
    node = find_child(*node, prompt[length]);
    if (node == nullptr) break;
    length += common_length(node->tokens, prompt.subspan(length));
    bool usable = model_.states.empty() || (length == node->stop() && node->snapshot != nullptr);
    for (size_t group = 0; group < model_.groups.size(); ++group) {
      const Page* page = node->pages[group];
      int64_t from = page == nullptr ? node->stop() : unbroken_from[group];
      if (page != nullptr && page->first > 0) {
        from = node->start - node->start % model_.page_size + page->first;
      }
      usable = usable && from <= first_needed(group, length);
      if (ends_page(*node)) unbroken_from[group] = from;
    }
    if (usable) {
      best = node;
      best_length = length;
    }
  }
  count_hit(best_length == best->stop() ? best : best->parent);
  return history_at(best, best_length);
}

History PrefixIndex::history_at(PrefixNode* node, int64_t length) const {
  History history;
  history.length = length;
  history.cursor = {node, length};
  history.tables.resize(model_.groups.size());
  for (size_t group = 0; group < model_.groups.size(); ++group) {
    GroupTable& table = history.tables[group];
    const int64_t first = first_needed(group, length);
    table.held = RangeSet({first, length});
    for (const PrefixNode* at = node; at->stop() > first; at = at->parent) {
      if (at != node && !ends_page(*at)) continue;
      table.entries.push_back({at->start / model_.page_size, at->pages[group]});
    }
    std::ranges::reverse(table.entries);
  }
  for (const PrefixNode* at = node; at != nullptr && at->stop() >= length - rewind_;
       at = at->parent) {
    if (at->snapshot != nullptr) history.snapshots.push_back({at->stop(), at->snapshot});
  }
  std::ranges::reverse(history.snapshots);
  return history;
}

void PrefixIndex::extend(History& history, std::span<const Token> tokens) {
  Cursor& cursor = history.cursor;
  const int64_t before = cursor.length;
  while (!tokens.empty()) {
    PrefixNode* node = node_at(cursor);
    if (cursor.length < node->stop() && node->tokens[cursor.length - node->start] != tokens[0]) {
      node = split(node, cursor.length);
      count_repeat(*node);
    }
    bool is_new = false;
    if (cursor.length == node->stop()) {
      PrefixNode* child = find_child(*node, tokens[0]);
      is_new = child == nullptr;
      node = is_new ? append(node, history, tokens) : child;
    }
    const int64_t known =
        common_length(std::span(node->tokens).subspan(cursor.length - node->start), tokens);
    move(cursor, node, cursor.length + known);
    if (!is_new && cursor.length == node->stop()) count_repeat(*node);
    tokens = tokens.subspan(known);
  }
  offer_pages(history, before);
}

// Takes the tokens up to the end of a page. Returns the node that ends with them.
PrefixNode* PrefixIndex::append(PrefixNode* node, const History& history,
                                std::span<const Token> tokens) {
  const int64_t room = model_.page_size - node->stop() % model_.page_size;
  tokens = tokens.first(std::min(room, std::ssize(tokens)));
  if (can_grow(*node, history)) {
    node->tokens.insert(node->tokens.end(), tokens.begin(), tokens.end());
  } else {
    node = add_child(node, tokens);
  }
  node->usage.append(tokens);
  count_return(node, pool_.eviction().recall(node->usage.key));
  return node;
}

bool PrefixIndex::can_grow(const PrefixNode& node, const History& history) const {
  if (ends_page(node) || !node.children.empty()) return false;
  if (node.snapshot != nullptr || node.spares != nullptr) return false;
  for (size_t group = 0; group < node.pages.size(); ++group) {
    if (node.pages[group] != reusable_page(history, group, node)) return false;
  }
  return true;
}

PrefixNode* PrefixIndex::add_child(PrefixNode* parent, std::span<const Token> tokens) {
  auto child = std::make_unique<PrefixNode>();
  child->start = parent->stop();
  child->tokens.assign(tokens.begin(), tokens.end());
  child->pages.resize(model_.groups.size());
  child->usage.key = parent->usage.key;
  child->parent = parent;
  return parent->children.emplace(tokens[0], std::move(child)).first->second.get();
}

// Returns the new front part. `node` stays the back part, so that what points to it stays right.
PrefixNode* PrefixIndex::split(PrefixNode* node, int64_t position) {
  if (position == node->stop()) return node;
  const auto middle = node->tokens.begin() + (position - node->start);
  auto front = std::make_unique<PrefixNode>();
  front->start = node->start;
  front->tokens.assign(node->tokens.begin(), middle);
  front->pages = node->pages;
  front->usage = {.key = node->parent->usage.key, .uses = node->usage.uses};
  front->usage.append(front->tokens);
  front->parent = node->parent;
  std::unique_ptr<PrefixNode>& below = front->children[*middle];
  std::unique_ptr<PrefixNode>& above = node->parent->children.at(node->tokens[0]);
  node->tokens.erase(node->tokens.begin(), middle);
  node->start = position;
  node->parent = front.get();
  below = std::exchange(above, std::move(front));
  return node->parent;
}

void PrefixIndex::offer_pages(History& history, int64_t position) {
  const int64_t length = history.cursor.length;
  if (length <= position) return;
  PrefixNode* node = node_at(history.cursor);
  if (length < node->stop()) {
    // The sequence has only the front of this node, worth a split only for a page that is news.
    bool is_news = false;
    for (size_t group = 0; group < node->pages.size(); ++group) {
      const Page* page = reusable_page(history, group, *node);
      is_news |= page != nullptr && indexed_slots(*page) < length % model_.page_size;
    }
    node = is_news ? split(node, length) : node->parent;
  }
  for (; node->stop() > position; node = node->parent) adopt(node, history);
}

void PrefixIndex::adopt(PrefixNode* node, const History& history) noexcept {
  for (size_t group = 0; group < node->pages.size(); ++group) {
    Page* page = reusable_page(history, group, *node);
    if (page == nullptr) continue;
    const Page* present = node->pages[group];
    if (page->node == nullptr || page->node->stop() < node->stop()) {
      remove_spare(page);
      page->node = node;
      if (present != page) add_spare(page);
    }
    const auto holds_more = [&](const Page* other) {
      return other != nullptr && other->first < page->first;
    };
    if (holds_more(present)) continue;
    if (present != nullptr && present->refs > 0 && present->first == page->first) continue;
    if (page->node == node) remove_spare(page);
    // The page holds the earlier nodes too, which may free the shorter copies that they had.
    for (PrefixNode* at = node; at != nullptr; at = earlier_in_page(*at)) {
      if (holds_more(at->pages[group])) continue;
      Page* replaced = std::exchange(at->pages[group], page);
      if (replaced != nullptr && replaced != page && replaced->node == at) demote(replaced);
    }
  }
}

void PrefixIndex::demote(Page* page) noexcept {
  if (page->refs > 0) {
    add_spare(page);
  } else {
    pool_.unindex(page);
  }
}

void PrefixIndex::offer_snapshot(History& history) {
  if (history.snapshots.empty() || history.cursor.length != history.length) return;
  Page* page = history.snapshots.back().page;
  if (page->node != nullptr) return;
  PrefixNode* node = split(node_at(history.cursor), history.length);
  page->node = node;
  if (Page* replaced = std::exchange(node->snapshot, page)) demote(replaced);
}

void PrefixIndex::forget(Page* page) noexcept {
  PrefixNode* const deepest = page->node;
  const size_t group = page->slab->kind;
  remove_spare(page);
  if (group == model_.groups.size()) {
    if (deepest->snapshot == page) deepest->snapshot = take_spare(*deepest, group);
  } else {
    for (PrefixNode* at = deepest; at != nullptr; at = earlier_in_page(*at)) {
      if (at->pages[group] != page) continue;
      at->pages[group] = take_spare(*at, group);
      if (at->pages[group] != nullptr || ends_page(*at)) continue;
      // A branch within the same page holds these tokens as well.
      for (const auto& [token, child] : at->children) {
        at->pages[group] = child->pages[group];
        if (at->pages[group] != nullptr) break;
      }
    }
  }
  pool_.unindex(page);
  prune(deepest);
}

void PrefixIndex::prune(PrefixNode* node) noexcept {
  const auto is_null = [](const Page* page) { return page == nullptr; };
  while (node->cursors == 0 && node->children.empty() && node->snapshot == nullptr &&
         std::ranges::all_of(node->pages, is_null)) {
    PrefixNode* parent = node->parent;
    if (parent == nullptr) {
      roots_.erase(roots_.find(*node->scope));
      return;
    }
    parent->children.erase(parent->children.find(node->tokens[0]));
    node = parent;
  }
}

void PrefixIndex::requeue(const Cursor& cursor) noexcept {
  for (PrefixNode* node = node_at(cursor); node->parent != nullptr; node = node->parent) {
    const auto touch = [&](Page* page) {
      if (page == nullptr || page->refs > 0) return;
      pool_.acquire(page);
      pool_.release(page);
    };
    touch(node->snapshot);
    std::ranges::for_each(node->pages, touch);
  }
}

void PrefixIndex::unpin(const Cursor& cursor) noexcept {
  --cursor.node->cursors;
  prune(cursor.node);
}

void PrefixIndex::move(Cursor& cursor, PrefixNode* node, int64_t length) noexcept {
  const Cursor moved{node, length};
  pin(moved);
  unpin(std::exchange(cursor, moved));
}

void PrefixIndex::move_back(Cursor& cursor, int64_t length) noexcept {
  if (length < cursor.length) move(cursor, node_at({cursor.node, length}), length);
}

const std::string& PrefixIndex::scope(const Cursor& cursor) {
  return *node_at({cursor.node, 0})->scope;
}

std::vector<Token> PrefixIndex::tokens(const Cursor& cursor) {
  std::vector<Token> ids(cursor.length);
  for (const PrefixNode* node = node_at(cursor); node != nullptr; node = node->parent) {
    const int64_t count = std::min(node->stop(), cursor.length) - node->start;
    std::copy_n(node->tokens.begin(), count, ids.begin() + node->start);
  }
  return ids;
}

}  // namespace pagedkv
