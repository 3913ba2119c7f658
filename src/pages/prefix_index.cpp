#include "pages/prefix_index.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/check.h"
#include "pages/prefix_node.h"

namespace pagedkv {
namespace {

/// The node on the path to `node` that holds the last of the first `length` tokens.
PrefixNode* node_at(PrefixNode* node, int64_t length) {
  while (node->parent != nullptr && node->start >= length) node = node->parent;
  return node;
}

int64_t common_length(std::span<const Token> a, std::span<const Token> b) {
  // Most nodes match in full, and `equal` compares many tokens at a time.
  if (a.size() <= b.size() && std::equal(a.begin(), a.end(), b.begin())) return std::ssize(a);
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

/// The child that starts with `token` and starts that bidirectional range, or none if it is empty.
PrefixNode* find_child(const PrefixNode& node, Token token, std::span<const Token> range = {}) {
  for (auto [child, end] = node.children.equal_range(token); child != end; ++child) {
    if (std::ranges::equal(child->second->range_tokens(), range)) return child->second.get();
  }
  return nullptr;
}

/// The child that a prompt which goes on with `rest` follows. It enters a bidirectional range only
/// if it has all of its ids, and prefers the longest.
PrefixNode* follow(const PrefixNode& node, std::span<const Token> rest) {
  // Most nodes have one causal child, which needs no search.
  if (node.children.size() == 1) {
    const auto& [token, child] = *node.children.begin();
    if (!child->range) return token == rest[0] ? child.get() : nullptr;
  }
  PrefixNode* best = nullptr;
  for (auto [child, end] = node.children.equal_range(rest[0]); child != end; ++child) {
    const std::span<const Token> range = child->second->range_tokens();
    if (common_length(range, rest) < std::ssize(range)) continue;
    if (best == nullptr || range.size() > best->range_tokens().size()) best = child->second.get();
  }
  return best;
}

/// The place of `node` among its parent's children.
auto entry_of(const PrefixNode& node) {
  auto entry = node.parent->children.lower_bound(node.tokens[0]);
  while (entry->second.get() != &node) ++entry;
  return entry;
}

/// Counts a use of `last` and of all that leads to it.
void count_hit(PrefixNode* last) {
  for (; last->usage.uses < Usage::kMaxUses; last = last->parent) ++last->usage.uses;
}

/// Counts tokens that were computed again. The parent's uses are the limit, so that a sequence
/// cannot make its own tokens look popular by rewinding and repeating them.
void count_repeat(PrefixNode& node) {
  if (node.usage.uses < node.parent->usage.uses) ++node.usage.uses;
}

/// Counts the return of a prefix that was evicted after `uses`.
void count_return(PrefixNode* node, uint8_t uses) {
  uses = std::min<uint8_t>(uses + 1, Usage::kMaxUses);
  for (; node->usage.uses < uses; node = node->parent) node->usage.uses = uses;
}

}  // namespace

Cursor::Cursor(PrefixIndex* index, PrefixNode* node, int64_t length) noexcept
    : index_(index), node_(node), length_(length) {
  ++node->cursors;
}

Cursor& Cursor::operator=(Cursor&& other) noexcept {
  const Cursor old(std::move(*this));
  index_ = other.index_;
  node_ = std::exchange(other.node_, nullptr);
  length_ = other.length_;
  return *this;
}

Cursor::~Cursor() {
  if (node_ != nullptr && --node_->cursors == 0) index_->prune(node_);
}

PrefixNode* Cursor::last_node() const { return node_at(node_, length_); }

Cursor Cursor::prefix(int64_t length) const noexcept {
  if (length >= length_) return {index_, node_, length_};
  return {index_, node_at(node_, length), length};
}

const std::string& Cursor::scope() const { return *node_->scope; }

std::vector<Token> Cursor::tokens(int64_t start) const {
  std::vector<Token> ids(length_ - start);
  for (const PrefixNode* node = last_node(); node->stop() > start; node = node->parent) {
    const int64_t first = std::max(node->start, start);
    std::copy_n(node->tokens.begin() + (first - node->start),
                std::min(node->stop(), length_) - first, ids.begin() + (first - start));
  }
  return ids;
}

void Cursor::leave_digest(const PrefixDigest& digest) const {
  node_at(node_, digest.position)->digest = std::make_unique<PrefixDigest>(digest);
}

std::optional<PrefixDigest> Cursor::find_digest(int64_t position) const {
  for (const PrefixNode* node = node_at(node_, position); node != nullptr; node = node->parent) {
    if (node->digest && node->digest->position <= position) return *node->digest;
  }
  return std::nullopt;
}

PrefixIndex::PrefixIndex(const Model& model, int64_t rewind, Pool& pool)
    : model_(model), rewind_(rewind), pool_(pool) {}

PrefixIndex::~PrefixIndex() {
  // Nodes are deleted leaf by leaf, since the path of a long prompt is too deep for recursion.
  for (auto& [scope, root] : roots_) {
    PrefixNode* node = root.get();
    while (!root->children.empty()) {
      while (!node->children.empty()) node = node->children.begin()->second.get();
      node = node->parent;
      node->children.erase(node->children.begin());
    }
  }
}

int64_t PrefixIndex::first_needed(size_t group, int64_t length) const {
  return model_.groups[group].window.first_key(length - rewind_ - 1);
}

bool PrefixIndex::ends_page(const PrefixNode& node) const {
  return node.stop() % model_.page_size == 0;
}

PrefixNode* PrefixIndex::earlier_in_page(const PrefixNode& node) const {
  return node.start % model_.page_size == 0 ? nullptr : node.parent;
}

Page* PrefixIndex::reusable_page(const SequencePages& sequence, size_t group,
                                 const PrefixNode& node) const {
  Page* page = sequence.tables[group].find(node.start / model_.page_size);
  return page != nullptr && !page->slots.has_gap ? page : nullptr;
}

int64_t PrefixIndex::indexed_slots(const Page& page) const {
  return page.node_ == nullptr ? 0 : (page.node_->stop() - 1) % model_.page_size + 1;
}

PrefixNode* PrefixIndex::root_of(const std::string& scope) {
  auto entry = roots_.find(scope);
  if (entry == roots_.end()) {
    entry = roots_.emplace(scope, std::make_unique<PrefixNode>()).first;
    entry->second->scope = &entry->first;
    entry->second->usage = {.key = std::hash<std::string>()(scope), .uses = Usage::kMaxUses};
  }
  return entry->second.get();
}

PrefixIndex::Match PrefixIndex::longest_match(PrefixNode* root,
                                              std::span<const Token> prompt) const {
  // [group]: the position from which no token is missing, up to the start of the current page.
  std::vector<int64_t> unbroken_from(model_.groups.size(), 0);
  PrefixNode* node = root;
  PrefixNode* best = node;
  int64_t best_length = 0;
  int64_t length = 0;
  BidirectionalRanges ranges;
  while (length == node->stop() && length < std::ssize(prompt)) {
    node = follow(*node, prompt.subspan(length));
    if (node == nullptr) break;
    if (!node->range_tokens().empty()) ranges.push_back({length, node->range_stop()});
    length += common_length(node->tokens, prompt.subspan(length));
    bool usable = model_.states.empty() || (length == node->stop() && node->snapshot != nullptr);
    for (size_t group = 0; group < model_.groups.size(); ++group) {
      const Page* page = node->pages[group];
      int64_t from = page == nullptr ? node->stop() : unbroken_from[group];
      if (page != nullptr && page->slots.first > 0) {
        from = node->start - node->start % model_.page_size + page->slots.first;
      }
      usable = usable && from <= first_needed(group, length);
      if (ends_page(*node)) unbroken_from[group] = from;
    }
    if (usable && length >= node->range_stop()) {
      best = node;
      best_length = length;
    }
  }
  ranges.resize(ranges_before(ranges, best_length).size());
  return {best, best_length, std::move(ranges)};
}

int64_t PrefixIndex::match(const std::string& scope, std::span<const Token> prompt) const {
  const auto root = roots_.find(scope);
  return root == roots_.end() ? 0 : longest_match(root->second.get(), prompt).length;
}

SequencePages PrefixIndex::find(const std::string& scope, std::span<const Token> prompt,
                                bool count) {
  const Cursor root(this, root_of(scope), 0);  // It removes a new root if the heap runs out.
  auto [node, length, ranges] = longest_match(root.node_, prompt);
  if (count) count_hit(length == node->stop() ? node : node->parent);
  SequencePages sequence = sequence_at(node, length);
  sequence.bidirectional = std::move(ranges);
  return sequence;
}

SequencePages PrefixIndex::sequence_at(PrefixNode* node, int64_t length) {
  SequencePages sequence;
  sequence.length = length;
  sequence.cursor = {this, node, length};
  sequence.tables.reserve(model_.groups.size());
  for (size_t group = 0; group < model_.groups.size(); ++group) {
    const Range held{first_needed(group, length), length};
    sequence.tables.emplace_back(find_pages(sequence.cursor, group, held)).held = RangeSet(held);
  }
  std::vector<const PrefixNode*> with_snapshot;
  for (const PrefixNode* at = node; at != nullptr && at->stop() >= length - rewind_;
       at = at->parent) {
    if (at->snapshot != nullptr) with_snapshot.push_back(at);
  }
  std::ranges::reverse(with_snapshot);
  for (const PrefixNode* at : with_snapshot) {
    sequence.snapshots.push_back({at->stop(), PageRef(at->snapshot)});
  }
  return sequence;
}

GroupTable PrefixIndex::find_pages(const Cursor& cursor, size_t group, Range positions) const {
  const int64_t page_size = model_.page_size;
  const int64_t first = positions.start / page_size;
  // No reference is taken until all pages are found, since that would reorder the eviction queues.
  std::vector<Page*> pages(ceil_div(positions.stop, page_size) - first);
  for (const PrefixNode* node = node_at(cursor.node_, positions.stop);
       node->stop() > positions.start; node = node->parent) {
    if (node->stop() < positions.stop && !ends_page(*node)) continue;
    const int64_t index = node->start / page_size;
    Page* page = node->pages[group];
    const int64_t first_slot = std::max<int64_t>(positions.start - index * page_size, 0);
    if (page == nullptr || page->slots.first > first_slot) return {};
    pages[index - first] = page;
  }
  GroupTable table;
  table.entries.reserve(pages.size());
  int64_t index = first;
  for (Page* page : pages) table.entries.push_back({index++, PageRef(page)});
  return table;
}

PageRef PrefixIndex::find_snapshot(const Cursor& cursor) {
  const PrefixNode* node = cursor.last_node();
  if (node->stop() != cursor.length() || node->snapshot == nullptr) return {};
  return PageRef(node->snapshot);
}

void PrefixIndex::share_pages(SequencePages& sequence) const noexcept {
  const int64_t page_size = model_.page_size;
  const Cursor& cursor = sequence.cursor;
  for (const PrefixNode* node = cursor.last_node(); node->parent != nullptr; node = node->parent) {
    const int64_t stop = std::min(node->stop(), cursor.length());
    const auto snapshot =
        std::ranges::lower_bound(sequence.snapshots, stop, {}, &Snapshot::position);
    if (node->snapshot != nullptr && node->stop() == stop && snapshot != sequence.snapshots.end() &&
        snapshot->position == stop) {
      snapshot->page = PageRef(node->snapshot);
    }
    if (stop % page_size != 0 && stop != sequence.length) continue;
    const int64_t index = node->start / page_size;
    for (size_t group = 0; group < sequence.tables.size(); ++group) {
      GroupTable& table = sequence.tables[group];
      const auto entry = table.entries.begin() + (table.from(index) - table.entries.cbegin());
      Page* page = node->pages[group];
      if (page != nullptr && entry != table.entries.end() && entry->index == index &&
          page->slots.first <= table.first_held_slots(index, page_size).start) {
        entry->page = PageRef(page);
      }
    }
  }
}

void PrefixIndex::extend(SequencePages& sequence, std::span<const Token> tokens) {
  const int64_t before = sequence.cursor.length();
  const int64_t stop = before + std::ssize(tokens);
  const auto up_to = [&](int64_t position) {
    return tokens.first(position - before).subspan(sequence.cursor.length() - before);
  };
  for (const Range range : ranges_before(ranges_after(sequence.bidirectional, before), stop)) {
    pass_causal(sequence, up_to(range.start));
    pass_range(sequence, up_to(range.stop));
  }
  pass_causal(sequence, up_to(stop));
  offer_pages(sequence, before);
}

void PrefixIndex::pass_causal(SequencePages& sequence, std::span<const Token> tokens) {
  Cursor& cursor = sequence.cursor;
  while (!tokens.empty()) {
    PrefixNode* node = cursor.last_node();
    if (cursor.length() < node->stop() &&
        node->tokens[cursor.length() - node->start] != tokens[0]) {
      node = split(node, cursor.length());
      count_repeat(*node);
    }
    bool is_new = false;
    if (cursor.length() == node->stop()) {
      PrefixNode* child = find_child(*node, tokens[0]);
      is_new = child == nullptr;
      node = is_new ? append(node, sequence, tokens) : child;
    }
    const int64_t known =
        common_length(std::span(node->tokens).subspan(cursor.length() - node->start), tokens);
    cursor = {this, node, cursor.length() + known};
    if (!is_new && cursor.length() == node->stop()) count_repeat(*node);
    tokens = tokens.subspan(known);
  }
}

void PrefixIndex::pass_range(SequencePages& sequence, std::span<const Token> tokens) {
  const int64_t start = sequence.cursor.length();
  const int64_t stop = start + std::ssize(tokens);
  // The sequence's cursor moves only at the end, so that it is not left inside the range if the
  // heap runs out.
  Cursor cursor(this, split(sequence.cursor.last_node(), start), start);
  while (cursor.length() < stop) {
    const int64_t at = cursor.length();
    const auto range = at == start ? tokens : std::span<const Token>();
    PrefixNode* node = find_child(*cursor.node_, tokens[at - start], range);
    if (node == nullptr) {
      const int64_t count = std::min(model_.page_size - at % model_.page_size, stop - at);
      auto in_range = std::make_unique<NodeRange>(NodeRange{stop, {range.begin(), range.end()}});
      node = add_child(cursor.node_, tokens.subspan(at - start, count));
      node->range = std::move(in_range);
      count_new(node, node->tokens);
    } else {
      count_repeat(*node);
    }
    cursor = {this, node, node->stop()};
  }
  sequence.cursor = std::move(cursor);
}

// Adds the tokens up to the end of a page. Returns the node that ends with them.
PrefixNode* PrefixIndex::append(PrefixNode* node, const SequencePages& sequence,
                                std::span<const Token> tokens) {
  const int64_t room = model_.page_size - node->stop() % model_.page_size;
  tokens = tokens.first(std::min(room, std::ssize(tokens)));
  if (can_grow(*node, sequence)) {
    node->tokens.insert(node->tokens.end(), tokens.begin(), tokens.end());
  } else {
    node = add_child(node, tokens);
  }
  count_new(node, tokens);
  return node;
}

void PrefixIndex::count_new(PrefixNode* node, std::span<const Token> tokens) {
  node->usage.append(tokens);
  count_return(node, pool_.recall_uses(node->usage.key));
}

bool PrefixIndex::can_grow(const PrefixNode& node, const SequencePages& sequence) const {
  if (ends_page(node) || !node.children.empty() || node.range) return false;
  if (node.snapshot != nullptr || node.duplicates != nullptr) return false;
  for (size_t group = 0; group < node.pages.size(); ++group) {
    if (node.pages[group] != reusable_page(sequence, group, node)) return false;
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
  child->scope = parent->scope;
  return parent->children.emplace(tokens[0], std::move(child))->second.get();
}

// Returns the new front part. `node` stays the back part, so pointers to it stay valid.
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
  front->scope = node->scope;
  std::unique_ptr<PrefixNode>& below = front->children.emplace(*middle, nullptr)->second;
  std::unique_ptr<PrefixNode>& above = entry_of(*node)->second;
  node->tokens.erase(node->tokens.begin(), middle);
  node->start = position;
  node->parent = front.get();
  below = std::exchange(above, std::move(front));
  return node->parent;
}

void PrefixIndex::offer_pages(SequencePages& sequence, int64_t position) {
  const int64_t length = sequence.cursor.length();
  if (length <= position) return;
  PrefixNode* node = sequence.cursor.last_node();
  if (length < node->stop()) {
    // The sequence ends inside this node. Splitting it pays only if one of the sequence's pages
    // has tokens that are not yet indexed in that page.
    bool offers_more = false;
    for (size_t group = 0; group < node->pages.size(); ++group) {
      const Page* page = reusable_page(sequence, group, *node);
      offers_more |= page != nullptr && indexed_slots(*page) < length % model_.page_size;
    }
    node = offers_more ? split(node, length) : node->parent;
  }
  for (; node->stop() > position; node = node->parent) adopt(node, sequence);
}

void PrefixIndex::adopt(PrefixNode* node, const SequencePages& sequence) noexcept {
  for (size_t group = 0; group < node->pages.size(); ++group) {
    Page* page = reusable_page(sequence, group, *node);
    if (page == nullptr) continue;
    const Page* present = node->pages[group];
    if (page->node_ == nullptr || page->node_->stop() < node->stop()) {
      remove_duplicate(page);
      page->node_ = node;
      if (present != page) add_duplicate(page);
    }
    const auto holds_more = [&](const Page* other) {
      return other != nullptr && other->slots.first < page->slots.first;
    };
    if (holds_more(present)) continue;
    if (present != nullptr && present->refs() > 0 && present->slots.first == page->slots.first)
      continue;
    if (page->node_ == node) remove_duplicate(page);
    // The page holds the tokens of the earlier nodes too, so their shorter copies can go.
    for (PrefixNode* at = node; at != nullptr; at = earlier_in_page(*at)) {
      if (holds_more(at->pages[group])) continue;
      Page* replaced = std::exchange(at->pages[group], page);
      if (replaced != nullptr && replaced != page && replaced->node_ == at) demote(replaced);
    }
  }
}

void PrefixIndex::demote(Page* page) noexcept {
  if (page->refs() > 0) {
    add_duplicate(page);
  } else {
    page->node_ = nullptr;
    pool_.free_cached(page);
  }
}

void PrefixIndex::add_duplicate(Page* page) noexcept {
  page->duplicate_ = true;
  page->previous_duplicate_ = nullptr;
  page->next_duplicate_ = std::exchange(page->node_->duplicates, page);
  if (page->next_duplicate_ != nullptr) page->next_duplicate_->previous_duplicate_ = page;
}

void PrefixIndex::remove_duplicate(Page* page) noexcept {
  if (!std::exchange(page->duplicate_, false)) return;
  Page* previous = page->previous_duplicate_;
  Page* next = page->next_duplicate_;
  (previous != nullptr ? previous->next_duplicate_ : page->node_->duplicates) = next;
  if (next != nullptr) next->previous_duplicate_ = previous;
}

Page* PrefixIndex::take_duplicate(const PrefixNode& node, size_t kind) noexcept {
  Page* page = node.duplicates;
  while (page != nullptr && page->slab().kind != kind) page = page->next_duplicate_;
  if (page != nullptr) remove_duplicate(page);
  return page;
}

void PrefixIndex::offer_snapshot(SequencePages& sequence) {
  if (sequence.snapshots.empty() || sequence.cursor.length() != sequence.length) return;
  Page* page = sequence.snapshots.back().page.get();
  if (page->node_ != nullptr) return;
  PrefixNode* node = split(sequence.cursor.last_node(), sequence.length);
  page->node_ = node;
  if (Page* replaced = std::exchange(node->snapshot, page)) demote(replaced);
}

void PrefixIndex::remove(Page* page) noexcept {
  PrefixNode* const deepest = page->node_;
  const size_t group = page->slab().kind;
  remove_duplicate(page);
  if (group == model_.groups.size()) {
    if (deepest->snapshot == page) deepest->snapshot = take_duplicate(*deepest, group);
  } else {
    for (PrefixNode* at = deepest; at != nullptr; at = earlier_in_page(*at)) {
      if (at->pages[group] != page) continue;
      at->pages[group] = take_duplicate(*at, group);
      if (at->pages[group] != nullptr || ends_page(*at)) continue;
      // A branch within the same page holds these tokens as well.
      for (const auto& [token, child] : at->children) {
        at->pages[group] = child->pages[group];
        if (at->pages[group] != nullptr) break;
      }
    }
  }
  page->node_ = nullptr;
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
    parent->children.erase(entry_of(*node));
    node = parent;
  }
}

void PrefixIndex::requeue(const Cursor& cursor, int64_t start) noexcept {
  // Only a layer without a window needs all earlier pages, and whoever holds one holds those too.
  const auto is_held = [&](const PrefixNode& node) {
    for (size_t group = 0; group < node.pages.size(); ++group) {
      const Page* page = node.pages[group];
      if (model_.groups[group].window == Window{} && page != nullptr && page->refs() == 0) {
        return false;
      }
    }
    return true;
  };
  for (PrefixNode* node = cursor.last_node(); node->parent != nullptr; node = node->parent) {
    if (node->stop() <= start && is_held(*node)) return;
    const auto touch = [](Page* page) {
      if (page != nullptr) PageRef(page).reset();
    };
    touch(node->snapshot);
    std::ranges::for_each(node->pages, touch);
  }
}

}  // namespace pagedkv
