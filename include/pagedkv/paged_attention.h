// Attention over keys and values that the caller owns, on the kernels and the planner of `Cache`.
// An engine makes one plan for each step, and attends with it in every layer.
//
// The rules of ops.h hold here too. Plans are made on the host, so keep their tables there too.
// A table on a GPU is copied first, which waits for the stream.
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

/// Lists the keys that each query sees. Query token t sees the keys of its request in the rows of
/// `ranges` from `starts[t]` up to `starts[t + 1]`.
struct VisibleRanges {
  TensorView starts;  ///< Each token's first row of `ranges`, and then their total: [tokens + 1].
  /// The start and stop of each range: [count, 2]. A token's ranges rise, and do not overlap.
  TensorView ranges;
};

/// The options of `plan_attention`. A request's queries are at the positions of its last tokens.
struct PlanOptions {
  bool causal = true;  ///< Whether a query sees no key after its own position.
  /// A query sees only keys that are fewer than this many positions away. By default there is no
  /// window.
  std::optional<int64_t> window{};
  /// Splits the positions into runs of this many, and a query sees only keys of its own run. By
  /// default there are no chunks.
  std::optional<int64_t> chunk{};
  /// Lists the keys that each query sees, in place of `causal`, `window` and `chunk`.
  std::optional<VisibleRanges> visible{};
  /// The most query tokens that a batch will have. With this and `max_blocks`, the plan can be
  /// refilled, which lets a CUDA graph use it.
  std::optional<int64_t> max_tokens{};
  /// The most blocks that a batch's `kv_lengths` will cover, summed over its requests. It is given
  /// together with `max_tokens`.
  std::optional<int64_t> max_blocks{};
  Stream stream = nullptr;  ///< The stream on which tables that are on a GPU are read.
};

/// The options of `AttentionPlan::refill`.
struct RefillOptions {
  /// The new batch's visible ranges. Give them if, and only if, the plan was made with some.
  std::optional<VisibleRanges> visible{};
  /// If the plan is used on a GPU, the stream on which its CUDA graphs are launched.
  Stream stream = nullptr;
};

/// Says which keys the queries of one batch attend to. `plan_attention` makes it. It refers to no
/// tensor, and copies of it share one plan.
/// Threads: calls may use one plan at once. A CUDA graph that uses it must not run at the same time
/// as any other work that does. Such a graph keeps the plan's memory alive.
class PAGEDKV_API AttentionPlan {
 public:
  /// Returns the number of query tokens in all of the plan's requests.
  [[nodiscard]] int64_t tokens() const;

  /// Replaces the plan's batch with another. The block size, `causal`, `window` and `chunk` stay.
  /// On a GPU it enqueues the change, after which captured calls replay with the new batch. If that
  /// batch has more tokens or higher block ids than the captured tensors, those calls write
  /// nothing, and `synchronize` reports it.
  /// Errors: InvalidArgument if the plan has no `max_tokens`, or the batch exceeds that or
  /// `max_blocks`. Error if CUDA fails, after which the plan must be refilled before it is used.
  void refill(const TensorView& query_starts, const TensorView& kv_lengths,
              const TensorView& block_tables, const RefillOptions& options = {});

 private:
  friend struct detail::PlanImpl;
  explicit AttentionPlan(std::shared_ptr<detail::PlanImpl> impl);

  std::shared_ptr<detail::PlanImpl> impl_;
};

/// Plans one step, for every layer that has these blocks and this mask.
///
/// Request r has the query tokens from `query_starts[r]` up to `query_starts[r + 1]`, and
/// `kv_lengths[r]` keys, counting the new ones. Its key i is in slot i % block_size of block
/// `block_tables[r][i / block_size]`. Table entries of blocks in which no query sees a key are not
/// read. Requests whose tables begin with the same blocks read those blocks once.
PAGEDKV_API AttentionPlan plan_attention(const TensorView& query_starts,
                                         const TensorView& kv_lengths,
                                         const TensorView& block_tables, int64_t block_size,
                                         const PlanOptions& options = {});

/// The options of `paged_attention` and `packed_attention`.
struct AttentionOptions {
  /// Multiplies each dot product of a query and a key. The default is 1 / sqrt(head_dim).
  std::optional<float> scale{};
  /// Turns each score into softcap * tanh(score / softcap). By default there is no cap.
  std::optional<float> softcap{};
  /// Gives each head one more logit in its softmax, unscaled and with no value. It is
  /// [query_heads].
  std::optional<TensorView> sink_logits{};
  /// Receives the natural log-sum-exp of the scores and the sink logit. It is [tokens, query_heads]
  /// of float32.
  std::optional<MutableTensorView> lse{};
  /// Subtracts from each score its head's slope times the distance between the query and the key.
  /// It is [query_heads].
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

/// Returns the bytes in one packed block of `layer`. They are proportional to `block_size`.
///
/// The packed form is for engines that let pagedkv choose the layout inside a block. It is the
/// fastest layout, and has every format. A pool is [blocks, packed_bytes] of uint8, with each block
/// dense and aligned to 4 bytes. Whole blocks may be copied, but their bytes mean nothing to
/// another kind of device, instruction set or release. `layer` must have no `rope`: the caller
/// rotates queries and keys.
PAGEDKV_API int64_t packed_bytes(const Layer& layer, int64_t block_size);

/// Stores `k` and `v`, [tokens, kv_heads, dim], in the packed blocks of `pool`. `slot_mapping` is
/// as for `reshape_and_cache`. A latent layer takes no `v`.
PAGEDKV_API void write_packed(const Layer& layer, const TensorView& k,
                              const std::optional<TensorView>& v, const MutableTensorView& pool,
                              const TensorView& slot_mapping, const Options& options = {});

/// Does what `paged_attention` does, over the blocks that `write_packed` has filled for `layer`. If
/// the layer has a `window` or a `chunk`, the plan must have the same.
PAGEDKV_API void packed_attention(const AttentionPlan& plan, const Layer& layer,
                                  const TensorView& q, const TensorView& pool,
                                  const MutableTensorView& out,
                                  const AttentionOptions& attention = {},
                                  const Options& options = {});

}  // namespace pagedkv::ops
