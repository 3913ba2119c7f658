// Attention over keys and values that the caller owns, on the kernels and the planner of `Cache`.
// An engine makes one plan for each step, and attends with it in every layer.
//
// The rules of ops.h hold here too. Plans are made on the host, so their tensors are best there
// too. One on a GPU is copied first, which waits for the stream.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "pagedkv/export.h"
#include "pagedkv/layer.h"
#include "pagedkv/ops.h"
#include "pagedkv/tensor.h"

namespace pagedkv::detail {
struct PlanImpl;
}  // namespace pagedkv::detail

namespace pagedkv::ops {

/// Query token t sees the keys of its request in `ranges[starts[t]]` up to `ranges[starts[t + 1]]`.
struct VisibleRanges {
  TensorView starts;  ///< [tokens + 1], cumulative.
  TensorView ranges;  ///< [count, 2]: start and stop. A token's ranges rise, and do not overlap.
};

/// The first four say which keys a query sees. A request's queries stand at the positions of its
/// last tokens.
struct PlanOptions {
  bool causal = true;               ///< It sees no later key.
  std::optional<int64_t> window{};  ///< It sees only keys that are fewer positions away than this.
  std::optional<int64_t> chunk{};   ///< It sees only its own run of this many positions.
  std::optional<VisibleRanges> visible{};  ///< Takes the place of the other three.
  /// With both of these, the plan can be refilled, and so be used in a CUDA graph. They are the
  /// most queries of a batch, and the most blocks that its `kv_lengths` cover, over all requests.
  std::optional<int64_t> max_tokens{};
  std::optional<int64_t> max_blocks{};
  Stream stream = nullptr;  ///< For reading tensors that lie on a GPU.
};

struct RefillOptions {
  std::optional<VisibleRanges> visible{};  ///< Given if, and only if, the plan was made with it.
  /// A stream of the GPU that has used the plan: the one on which its graphs are launched.
  Stream stream = nullptr;
};

/// What the queries of one batch attend to. It keeps no tensor, and its copies share one plan.
/// Threads: calls may use one plan at once. A graph that uses it must not run at the same time as
/// any other work that does. Such a graph keeps the plan's memory alive.
class PAGEDKV_API AttentionPlan {
 public:
  /// The queries of all requests.
  [[nodiscard]] int64_t tokens() const;

  /// Makes this the plan of another batch, with the same block size and rule of visibility. On a
  /// GPU it enqueues the change, after which captured calls replay with the new batch. If that has
  /// more tokens or higher blocks than their tensors, they write nothing: see `synchronize`.
  /// Errors: InvalidArgument if the plan has no `max_tokens`, or the batch exceeds its capacity.
  ///         Error if CUDA fails, after which the plan must be refilled before it is used.
  void refill(const TensorView& query_starts, const TensorView& kv_lengths,
              const TensorView& block_tables, const RefillOptions& options = {});

 private:
  friend struct detail::PlanImpl;
  explicit AttentionPlan(std::shared_ptr<detail::PlanImpl> impl);

  std::shared_ptr<detail::PlanImpl> impl_;
};

/// Request r has the query tokens from `query_starts[r]` up to `query_starts[r + 1]`, and
/// `kv_lengths[r]` keys, the new ones among them. Its key i lies in slot i % block_size of block
/// `block_tables[r][i / block_size]`. Entries of blocks in which no query sees a key are not read.
/// Requests whose tables begin alike read those blocks once.
PAGEDKV_API AttentionPlan plan_attention(const TensorView& query_starts,
                                         const TensorView& kv_lengths,
                                         const TensorView& block_tables, int64_t block_size,
                                         const PlanOptions& options = {});

struct AttentionOptions {
  std::optional<float> scale{};    ///< Multiplies q.k; 1 / sqrt(head_dim) by default.
  std::optional<float> softcap{};  ///< Scores become softcap * tanh(score / softcap).
  /// [query_heads]: one more logit for each head, unscaled and with no value.
  std::optional<TensorView> sink_logits{};
  /// [tokens, query_heads] of float32: receives the natural log-sum-exp, sink logit included.
  std::optional<MutableTensorView> lse{};
  /// [query_heads]: a score then loses slope * the distance between its query and its key.
  std::optional<TensorView> alibi_slopes{};
};

/// Attends from `q`, [tokens, query_heads, head_dim], into `out`, [tokens, query_heads, value_dim].
/// Rows past the plan's tokens are padding, and are left alone. `out` may be `q` itself. A query
/// that sees no key gets zeros, and a log-sum-exp of minus infinity even with a sink.
///
/// The caches are [blocks, block_size, kv_heads, dim] with any strides, so HND storage is a
/// permuted view, and an MLA value a slice of its key. With one KV head they may lack that
/// dimension. Or they are in the x-split layout of `reshape_and_cache`. They hold float32, float16,
/// bfloat16 or FP8, whose codes are multiplied by the scales. `kv_cache_dtype` names the format of
/// FP8 that is held in uint8. With "q8_0", each cache of uint8 holds rows of ggml's q8_0, at 34
/// bytes for 32 channels. Slots that no query sees may hold anything.
PAGEDKV_API void paged_attention(const AttentionPlan& plan, const TensorView& q,
                                 const TensorView& key_cache, const TensorView& value_cache,
                                 const MutableTensorView& out,
                                 const AttentionOptions& attention = {},
                                 std::string_view kv_cache_dtype = "auto",
                                 const Scale& k_scale = 1.0F, const Scale& v_scale = 1.0F,
                                 const Options& options = {});

// The packed form is for engines that let pagedkv choose what a block holds. It has the fastest
// layout and every format. A `pool` is [blocks, packed_bytes] of uint8, with each block dense and
// aligned to 4 bytes. Whole blocks may be copied, but their bytes mean nothing to another
// kind of device, instruction set or release. `layer` has no `rope`, since the caller rotates q and
// k.

/// The size of a block of one layer. It is proportional to `block_size`.
PAGEDKV_API int64_t packed_bytes(const Layer& layer, int64_t block_size);

/// Stores `k` and `v`, [tokens, kv_heads, dim], at `slot_mapping`, as `reshape_and_cache` would.
/// A latent layer takes no `v`.
PAGEDKV_API void write_packed(const Layer& layer, const TensorView& k,
                              const std::optional<TensorView>& v, const MutableTensorView& pool,
                              const TensorView& slot_mapping, const Options& options = {});

/// `paged_attention` over what `write_packed` has stored for that layer. If the layer has a
/// `window` or a `chunk`, the plan must have the same.
PAGEDKV_API void packed_attention(const AttentionPlan& plan, const Layer& layer,
                                  const TensorView& q, const TensorView& pool,
                                  const MutableTensorView& out,
                                  const AttentionOptions& attention = {},
                                  const Options& options = {});

}  // namespace pagedkv::ops
