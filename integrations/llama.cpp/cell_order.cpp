#include "cell_order.h"

#include <algorithm>
#include <optional>

namespace pagedkv::llama {
namespace {

/// Some cells, divided by whether they lie in other ranges.
struct Division {
  Ranges inside;
  Ranges outside;
};

Division divide(const Ranges& cells, const Ranges& by) {
  Division parts;
  auto other = by.begin();
  for (Range rest : cells) {
    while (rest.start < rest.stop) {
      while (other != by.end() && other->stop <= rest.start) ++other;
      const bool inside = other != by.end() && other->start <= rest.start;
      const int64_t edge = other == by.end() ? rest.stop : inside ? other->stop : other->start;
      const int64_t stop = std::min(edge, rest.stop);
      (inside ? parts.inside : parts.outside).push_back({rest.start, stop});
      rest.start = stop;
    }
  }
  return parts;
}

/// The next token of a sequence sees just one cell that the token before it does not: its own.
std::optional<int64_t> own_cell(const Ranges& token, const Ranges& before) {
  const Ranges added = divide(token, before).outside;
  if (added.size() != 1 || added[0].stop - added[0].start != 1) return std::nullopt;
  return added[0].start;
}

}  // namespace

void add_in_order(std::span<const Ranges> tokens, int64_t cells, VisibleKeys& keys) {
  const auto add = [&](const Ranges& ranges, int64_t copy) {
    for (const Range range : ranges) {
      keys.ranges.push_back({copy * cells + range.start, copy * cells + range.stop});
    }
  };
  while (!tokens.empty()) {
    // A run of tokens lasts while their own cells rise. What its first token sees counts as older.
    size_t run = 1;
    int64_t first_new = cells;
    for (int64_t last_new = -1; run < tokens.size(); ++run) {
      const std::optional<int64_t> own = own_cell(tokens[run], tokens[run - 1]);
      if (!own || *own <= last_new) break;
      first_new = std::min(first_new, *own);
      last_new = *own;
    }
    for (const Ranges& token : tokens.first(run)) {
      const auto [older, newer] = divide(token, tokens[0]);
      const auto [before, after] = divide(older, {{0, first_new}});
      add(after, 0);
      add(before, 1);
      add(newer, 2);
      keys.starts.push_back(std::ssize(keys.ranges));
    }
    tokens = tokens.subspan(run);
  }
}

}  // namespace pagedkv::llama
