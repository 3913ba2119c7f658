// Numbers a stream's cells so that the tokens of a prompt can attend together.
//
// A plan joins consecutive tokens while their ranges have the same gaps. llama.cpp puts new tokens
// wherever it finds room: into holes, or over the oldest cells of a window's ring. In the order of
// its cells, the gaps then move with every token, and a prompt would run as slowly as decoding.
// So a request lists its stream's cells three times over, and each cell is read from one of them:
//   0  older cells that lie after the first new one, which are the oldest of a ring
//   1  older cells that lie before it
//   2  new cells
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "mask_ranges.h"

namespace pagedkv::llama {

inline constexpr int64_t kCellCopies = 3;

/// The `visible` of a plan.
struct VisibleKeys {
  std::vector<int64_t> starts{0};
  Ranges ranges;
};

/// Adds the tokens of one stream, which has `cells` in all.
void add_in_order(std::span<const Ranges> tokens, int64_t cells, VisibleKeys& keys);

}  // namespace pagedkv::llama
