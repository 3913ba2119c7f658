// Reads ggml's additive mask as ranges of visible cells. A cell is one token's row in the cache.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ggml.h"

namespace pagedkv::llama {

/// Half-open. An array of these is the `ranges` of a plan.
struct Range {
  int64_t start;
  int64_t stop;
};

/// Rising, with gaps between them.
using Ranges = std::vector<Range>;

/// The cells that each of `tokens` sees in one stream, which is an index into a node's dimension 3.
/// `kv_rows` may be null. There is no result if ranges cannot say what the mask does: it holds
/// another value than 0 and minus infinity, or `kv_rows` makes a token see one cell twice.
std::optional<std::vector<Ranges>> visible_cells(const ggml_tensor& mask,
                                                 const ggml_tensor* kv_rows, int64_t stream,
                                                 int64_t tokens);

}  // namespace pagedkv::llama
