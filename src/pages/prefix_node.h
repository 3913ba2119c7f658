// A node of the prefix index. Only src/pages includes this.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "pagedkv/sequence.h"
#include "pages/cursor.h"
#include "pages/eviction.h"
#include "pages/page.h"

namespace pagedkv {

/// The bidirectional range that a node lies in.
struct NodeRange {
  int64_t stop = 0;
  std::vector<Token> tokens;  // All of its ids in its first node, and none in the others.
};

/// Consecutive tokens within one page. Nodes end where prompts diverge, at a snapshot, at the end
/// of a page, and at both ends of a bidirectional range.
///
/// Each token of such a range depends on all the others, so two ranges share no node unless they
/// have the same ids throughout. A range is therefore a chain of nodes that never splits or
/// branches, and several children of one node may start with the same token.
struct PrefixNode {
  // A cursor and a walk towards the root use these three, so they lie together.
  int64_t start = 0;
  PrefixNode* parent = nullptr;
  int64_t cursors = 0;
  std::vector<Token> tokens;
  std::unique_ptr<NodeRange> range;  // Null for causal tokens, whose nodes then stay small.
  // [group]: a page that holds every token from its `first` slot to this node's end, or null.
  std::vector<Page*> pages;
  Page* snapshot = nullptr;  // The states at this node's end.
  // Other live pages and snapshots for the same tokens. One of them takes the place of a page that
  // is evicted, so that whatever a sequence holds can still be found.
  Page* duplicates = nullptr;
  Usage usage;                           // Of the prefix that ends with this node.
  std::unique_ptr<PrefixDigest> digest;  // For a position up to this node's end, or null.
  const std::string* scope = nullptr;    // That of its root, which has no tokens.
  std::multimap<Token, std::unique_ptr<PrefixNode>> children;  // By their first token.

  [[nodiscard]] int64_t stop() const { return start + std::ssize(tokens); }
  [[nodiscard]] int64_t range_stop() const { return range ? range->stop : 0; }
  [[nodiscard]] std::span<const Token> range_tokens() const {
    return range ? range->tokens : std::span<const Token>();
  }
};

/// For a page that is indexed.
inline const PrefixNode& node_of(const IndexFields& page) { return *page.node_; }

}  // namespace pagedkv
