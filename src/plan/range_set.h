#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "pagedkv/sequence.h"

namespace pagedkv {

/// A set of positions, as sorted ranges that neither touch nor are empty.
class RangeSet {
 public:
  RangeSet() = default;
  explicit RangeSet(Range range) { append(range); }

  /// The union of ranges in any order.
  static RangeSet from(std::span<const Range> ranges);

  /// Adds a range that starts at or after the start of the last one.
  void append(Range range);

  /// After this, the next `append` cannot fail.
  void reserve_one();

  /// Removes every position from `stop` on.
  void cut(int64_t stop) noexcept;

  [[nodiscard]] RangeSet without(const RangeSet& other) const;
  [[nodiscard]] bool contains(Range range) const;
  [[nodiscard]] bool intersects(Range range) const;
  [[nodiscard]] bool empty() const { return ranges_.empty(); }
  [[nodiscard]] std::span<const Range> ranges() const { return ranges_; }

 private:
  /// The first range that ends after `position`.
  [[nodiscard]] std::vector<Range>::const_iterator reaching(int64_t position) const;

  std::vector<Range> ranges_;
};

}  // namespace pagedkv
