// A node of the prefix index. Only src/pages includes this.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "pagedkv/sequence.h"
#include "pages/eviction.h"
#include "pages/page.h"

namespace pagedkv {

/// Consecutive tokens within one page. Nodes end where prompts diverge, at a snapshot, and at the
/// end of a page.
struct PrefixNode {
  int64_t start = 0;
  std::vector<Token> tokens;
  // [group]: a page that holds every token from its `first` slot to this node's end, or null.
  std::vector<Page*> pages;
  Page* snapshot = nullptr;  // The states at this node's end.
  // Other live pages and snapshots for the same tokens. One of them takes the place of a page that
  // is evicted, so that whatever a sequence holds can still be found.
  Page* duplicates = nullptr;
  int64_t cursors = 0;
  Usage usage;  // Of the prefix that ends with this node.
  PrefixNode* parent = nullptr;
  const std::string* scope = nullptr;                     // Only in a root, which has no tokens.
  std::map<Token, std::unique_ptr<PrefixNode>> children;  // By their first token.

  [[nodiscard]] int64_t stop() const { return start + std::ssize(tokens); }
};

/// For a page that is indexed.
inline const PrefixNode& node_of(const IndexFields& page) { return *page.node_; }

}  // namespace pagedkv
