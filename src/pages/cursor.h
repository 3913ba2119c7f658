#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pagedkv/sequence.h"

namespace pagedkv {

class PrefixIndex;
struct PrefixNode;

/// A digest of the first `position` tokens, which spares hashing them again for each record.
struct PrefixDigest {
  int64_t position = 0;
  std::array<std::byte, 32> digest{};
};

/// Names a prefix in the prefix index, and keeps its token ids there, but not its pages. Every call
/// but `length` needs the cache's lock, and so does the destructor. prefix_index.cpp defines them.
class Cursor {
 public:
  Cursor() = default;
  Cursor(Cursor&& other) noexcept
      : index_(other.index_), node_(std::exchange(other.node_, nullptr)), length_(other.length_) {}
  Cursor& operator=(Cursor&& other) noexcept;
  ~Cursor();

  [[nodiscard]] int64_t length() const { return length_; }
  [[nodiscard]] const std::string& scope() const;
  /// The ids from position `start` on.
  [[nodiscard]] std::vector<Token> tokens(int64_t start = 0) const;

  /// Leaves a digest for all cursors with the same first tokens. It may be forgotten.
  void leave_digest(const PrefixDigest& digest) const;
  /// The last digest that was left at or before `position`.
  [[nodiscard]] std::optional<PrefixDigest> find_digest(int64_t position) const;

  /// A new cursor for at most the first `length` tokens of this one.
  [[nodiscard]] Cursor prefix(int64_t length) const noexcept;

 private:
  friend class InvariantChecker;
  friend class PrefixIndex;

  Cursor(PrefixIndex* index, PrefixNode* node, int64_t length) noexcept;

  /// The node that holds the last token. Splits may have moved that token above `node_`.
  [[nodiscard]] PrefixNode* last_node() const;

  PrefixIndex* index_ = nullptr;
  PrefixNode* node_ = nullptr;
  int64_t length_ = 0;
};

}  // namespace pagedkv
