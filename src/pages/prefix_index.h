// Finds the pages of a prompt's longest known prefix. A radix tree over token ids, which are
// compared and never hashed. It holds no references: the pool tells it when a page must go.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "model/model.h"
#include "pagedkv/sequence.h"
#include "pages/history.h"
#include "pages/pool.h"
#include "pages/prefix_node.h"

namespace pagedkv {

class PrefixIndex {
 public:
  PrefixIndex(const Model& model, int64_t rewind, Pool& pool);
  PrefixIndex(const PrefixIndex&) = delete;
  PrefixIndex& operator=(const PrefixIndex&) = delete;
  ~PrefixIndex();

  /// The longest prefix of `prompt` from which every layer and state can go on. The caller takes
  /// references to its pages, and pins its cursor.
  History find(const std::string& scope, std::span<const Token> prompt);

  /// Moves the cursor over `tokens`, which `history` now holds, and offers their pages.
  void extend(History& history, std::span<const Token> tokens);

  /// Offers the states at the end of `history`, if its cursor is there.
  void offer_snapshot(History& history);

  /// Offers the pages past `position`: when `history` has a new copy of one, and before it lets go
  /// of them, since the copies that the index prefers may be older than their extensions.
  void offer_pages(History& history, int64_t position);

  /// Takes a page or a snapshot out of the index.
  void forget(Page* page) noexcept;

  /// Releases the cached pages on the path to `cursor` anew, last first. For whoever has held them
  /// in another order, which would have a prefix evicted before its extensions.
  void requeue(const Cursor& cursor) noexcept;

  /// The first position that a hit of `length` needs in `group`, for its window and the rewind.
  [[nodiscard]] int64_t first_needed(size_t group, int64_t length) const;

  /// The slots of `page` that the index uses.
  [[nodiscard]] int64_t indexed_slots(const Page& page) const;

  static void pin(const Cursor& cursor) { ++cursor.node->cursors; }
  void unpin(const Cursor& cursor) noexcept;
  void move_back(Cursor& cursor, int64_t length) noexcept;
  static const std::string& scope(const Cursor& cursor);
  static std::vector<Token> tokens(const Cursor& cursor);

 private:
  [[nodiscard]] bool ends_page(const PrefixNode& node) const;
  [[nodiscard]] PrefixNode* earlier_in_page(const PrefixNode& node) const;
  [[nodiscard]] Page* reusable_page(const History& history, size_t group,
                                    const PrefixNode& node) const;
  [[nodiscard]] History history_at(PrefixNode* node, int64_t length) const;
  [[nodiscard]] bool can_grow(const PrefixNode& node, const History& history) const;
  PrefixNode* add_child(PrefixNode* parent, std::span<const Token> tokens);
  PrefixNode* append(PrefixNode* node, const History& history, std::span<const Token> tokens);
  PrefixNode* split(PrefixNode* node, int64_t position);
  void move(Cursor& cursor, PrefixNode* node, int64_t length) noexcept;
  void adopt(PrefixNode* node, const History& history) noexcept;
  void demote(Page* page) noexcept;
  void prune(PrefixNode* node) noexcept;

  const Model& model_;
  int64_t rewind_;
  Pool& pool_;
  std::map<std::string, PrefixNode> roots_;
};

}  // namespace pagedkv
