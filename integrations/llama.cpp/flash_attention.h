// A FLASH_ATTN_EXT node of ggml, in pagedkv's terms.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ggml.h"
#include "pagedkv/executor.h"
#include "pagedkv/paged_attention.h"

namespace pagedkv::llama {

/// ggml lists dimensions from the innermost.
struct FlashAttention {
  explicit FlashAttention(const ggml_tensor& node);

  /// Why the node is left to ggml, if it is. This reads no data, since a graph has none yet when
  /// its nodes are given to back ends.
  [[nodiscard]] std::optional<std::string> reason_to_decline() const;

  /// Reads the cache in place. `plan` has a request for each stream, and a block for each of `k`'s.
  void compute(const ops::AttentionPlan& plan, Executor& executor) const;

  [[nodiscard]] int64_t tokens() const { return q.ne[1]; }
  [[nodiscard]] int64_t streams() const { return q.ne[3]; }
  [[nodiscard]] int64_t cells() const { return k.ne[1]; }

  const ggml_tensor& out;      // [dim, heads, tokens, streams]
  const ggml_tensor& q;        // [dim, tokens, heads, streams]
  const ggml_tensor& k;        // [dim, cells, kv_heads, streams], or one stream with `kv_rows`
  const ggml_tensor& v;        // The same.
  const ggml_tensor* mask;     // [columns, tokens, 1, streams], or null
  const ggml_tensor* sinks;    // [heads], or null
  const ggml_tensor* kv_rows;  // [columns, streams]: the cell of each column, or null
};

}  // namespace pagedkv::llama
