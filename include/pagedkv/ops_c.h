// The operators in C99: stateless calls on paged tensors that the caller owns, under vLLM's names.
// The rules of pagedkv_c.h for errors, structs and tensors hold here too.
//
// Indexes are int32 or int64. A bad shape, type, index or scale is refused before anything is
// written, as is an output that overlaps itself or another tensor of the call. A call whose device
// or executor fails may have written a part of its output.
//
// Devices. A call runs where its data lies, which is one device. On a GPU it only enqueues work on
// the stream, and tensors must stay as they are until that is done. Indexes and scales may then lie
// on the host, where they are read before the call returns, or on that GPU, where they are checked
// as the work runs: see `pagedkv_ops_synchronize`.
//
// Threads. Calls may overlap unless one writes what another reads or writes.
#pragma once

#include <stdint.h>

#include "pagedkv/export.h"
#include "pagedkv/pagedkv_c.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- Running ----

/// Says where an operator runs. The CPU ignores `stream`, and a GPU ignores `executor`.
typedef struct pagedkv_ops_options {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  /// The threads to run on. NULL means the pool that all caches share.
  pagedkv_executor* executor;
  void* stream;  ///< A `cudaStream_t` of the tensors' GPU. NULL means the default stream.
} pagedkv_ops_options;

/// Waits for the work on `stream`, then reports bad input that operators have met on `device`. On
/// the CPU it does nothing. A kernel skips what a bad slot, block or scale would have moved, and
/// leaves a mix of both contents in a slot or block that is written twice, or written and read.
/// Errors: PAGEDKV_INVALID_ARGUMENT if any of that has happened since the last report, on any
/// stream. An operator that finds such a fault waiting reports it too, and enqueues nothing.
PAGEDKV_API pagedkv_status pagedkv_ops_synchronize(DLDevice device, void* stream);

// ---- Writing tokens ----
//
// `slot_mapping`, [tokens], gives each token block * block_size + offset. A negative slot skips its
// token, and rows past the last slot are ignored. No slot may be named twice.
//
// `kv_cache_dtype` is NULL or "auto" for a bit copy. With "fp8", "fp8_e4m3" or "fp8_e5m2", x /
// scale is rounded to nearest even, saturated, and stored in uint8 or the matching float8 type. A
// scale is NULL for 1, or a float32 tensor of one positive, finite value; `k_scale` and `v_scale`
// may also have one for each head.

/// Scatters `key` and `value`, [tokens, heads, dim], to x-split caches: [blocks, heads, dim / x,
/// block_size, x] for keys and [blocks, heads, dim, block_size] for values.
PAGEDKV_API pagedkv_status pagedkv_ops_reshape_and_cache(
    const DLTensor* key, const DLTensor* value, const DLTensor* key_cache,
    const DLTensor* value_cache, const DLTensor* slot_mapping, const char* kv_cache_dtype,
    const DLTensor* k_scale, const DLTensor* v_scale, const pagedkv_ops_options* options);

/// Does what `pagedkv_ops_reshape_and_cache` does, for caches of shape
/// [blocks, block_size, heads, dim]. Their strides are followed, so HND storage is passed as a
/// permuted view.
PAGEDKV_API pagedkv_status pagedkv_ops_reshape_and_cache_flash(
    const DLTensor* key, const DLTensor* value, const DLTensor* key_cache,
    const DLTensor* value_cache, const DLTensor* slot_mapping, const char* kv_cache_dtype,
    const DLTensor* k_scale, const DLTensor* v_scale, const pagedkv_ops_options* options);

/// Stores each token's `kv_c`, [tokens, lora], and then its `k_pe`, [tokens, rope], in its slot of
/// a latent cache, [blocks, block_size, lora + rope].
PAGEDKV_API pagedkv_status pagedkv_ops_concat_and_cache_mla(
    const DLTensor* kv_c, const DLTensor* k_pe, const DLTensor* kv_cache,
    const DLTensor* slot_mapping, const char* kv_cache_dtype, const DLTensor* scale,
    const pagedkv_ops_options* options);

// ---- Copying blocks ----
//
// `block_mapping`, [pairs, 2] or flat, gives a source and a destination for each pair. No block
// that is written may be written or read by another pair.

/// Copies each source to its destination within each of `count` caches: keys, values or latents,
/// in any order. Each is [blocks, ...], with dense blocks of any size and type.
PAGEDKV_API pagedkv_status pagedkv_ops_copy_blocks(const DLTensor* caches, int64_t count,
                                                   const DLTensor* block_mapping,
                                                   const pagedkv_ops_options* options);

/// A one-way copy of blocks from `src` to `dst`. If `block_size_in_bytes` is 0, both are
/// [blocks, ...] with dense blocks of one size and type. Otherwise block i starts i times that far
/// into a tensor's memory, whatever its type, its shape and the order of its dimensions. Each is
/// then dense, or has dense blocks that start that far apart; their padding is not copied.
///
/// One may be on the host and the other on a GPU; unless the host's is pinned, the call may then
/// wait for the stream. `block_mapping` must be on the host if either of the two is, or if they
/// overlap without being the same view.
PAGEDKV_API pagedkv_status pagedkv_ops_swap_blocks(const DLTensor* src, const DLTensor* dst,
                                                   int64_t block_size_in_bytes,
                                                   const DLTensor* block_mapping,
                                                   const pagedkv_ops_options* options);

// ---- Attention ----
//
// An engine makes one plan for each step, and attends with it in every layer. Plans are made on
// the host, so keep their tables there too. A table on a GPU is copied first, which waits.

/// Says which keys the queries of one batch attend to. It refers to no tensor. Calls may use one
/// plan at once. A CUDA graph that uses it must not run at the same time as any other work that
/// does. Such a graph keeps the plan's memory alive.
typedef struct pagedkv_ops_attention_plan pagedkv_ops_attention_plan;

/// The options of `pagedkv_ops_plan_attention`. A request's queries are at the positions of its
/// last tokens.
typedef struct pagedkv_ops_plan_options {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  int64_t non_causal;   ///< Lets a query see the keys after its own position too.
  /// A query sees only keys that are fewer than this many positions away. By default there is no
  /// window.
  int64_t window;
  /// Splits the positions into runs of this many, and a query sees only keys of its own run. By
  /// default there are no chunks.
  int64_t chunk;
  /// Lists the keys that each query sees, in place of the three fields above. It is [tokens + 1].
  /// Query token t sees the keys of its request in the rows of `visible_ranges` from
  /// `visible_starts[t]` up to `visible_starts[t + 1]`.
  const DLTensor* visible_starts;
  /// The start and stop of each range: [count, 2]. A token's ranges rise, and do not overlap.
  const DLTensor* visible_ranges;
  /// The most query tokens that a batch will have. With this and `max_blocks`, the plan can be
  /// refilled, which lets a CUDA graph use it.
  int64_t max_tokens;
  /// The most blocks that a batch's `kv_lengths` will cover, summed over its requests. It is given
  /// together with `max_tokens`.
  int64_t max_blocks;
  void* stream;  ///< The `cudaStream_t` on which tables that are on a GPU are read.
} pagedkv_ops_plan_options;

/// The options of `pagedkv_ops_attention_plan_refill`.
typedef struct pagedkv_ops_refill_options {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  /// The new batch's `visible_starts`. Give them if, and only if, the plan was made with some.
  const DLTensor* visible_starts;
  const DLTensor* visible_ranges;  ///< The new batch's `visible_ranges`, which go with them.
  /// If the plan is used on a GPU, the `cudaStream_t` on which its CUDA graphs are launched.
  void* stream;
} pagedkv_ops_refill_options;

/// Plans one step, for every layer that has these blocks and this mask.
///
/// Request r has the query tokens from `query_starts[r]` up to `query_starts[r + 1]`, and
/// `kv_lengths[r]` keys, counting the new ones. Its key i is in slot i % block_size of block
/// `block_tables[r][i / block_size]`. Table entries of blocks in which no query sees a key are not
/// read.
PAGEDKV_API pagedkv_status pagedkv_ops_plan_attention(
    const DLTensor* query_starts, const DLTensor* kv_lengths, const DLTensor* block_tables,
    int64_t block_size, const pagedkv_ops_plan_options* options, pagedkv_ops_attention_plan** plan);
/// Frees the handle.
PAGEDKV_API void pagedkv_ops_attention_plan_destroy(pagedkv_ops_attention_plan* plan);

/// Sets `tokens` to the number of query tokens in all of the plan's requests.
PAGEDKV_API pagedkv_status pagedkv_ops_attention_plan_tokens(const pagedkv_ops_attention_plan* plan,
                                                             int64_t* tokens);

/// Replaces the batch of a plan that was made with `max_tokens`. The block size and the options of
/// its mask stay. On a GPU it enqueues the change, after which captured calls replay with the new
/// batch. If that batch has more tokens or higher block ids than the captured tensors, those calls
/// write nothing, and `pagedkv_ops_synchronize` reports it.
PAGEDKV_API pagedkv_status pagedkv_ops_attention_plan_refill(
    pagedkv_ops_attention_plan* plan, const DLTensor* query_starts, const DLTensor* kv_lengths,
    const DLTensor* block_tables, const pagedkv_ops_refill_options* options);

/// The options of `pagedkv_ops_paged_attention` and `pagedkv_ops_packed_attention`.
typedef struct pagedkv_ops_attention_options {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  /// Multiplies each dot product of a query and a key. The default is 1 / sqrt(head_dim).
  float scale;
  /// Turns each score into softcap * tanh(score / softcap). By default there is no cap.
  float softcap;
  /// Gives each head one more logit in its softmax, unscaled and with no value. It is
  /// [query_heads].
  const DLTensor* sink_logits;
  /// Receives the natural log-sum-exp of the scores and the sink logit. It is [tokens, query_heads]
  /// of float32.
  const DLTensor* lse;
  /// Subtracts from each score its head's slope times the distance between the query and the key.
  /// It is [query_heads].
  const DLTensor* alibi_slopes;
} pagedkv_ops_attention_options;

/// Attends from `q`, [tokens, query_heads, head_dim], into `out`, [tokens, query_heads, value_dim].
/// Rows past the plan's tokens are left alone. A query that sees no key gets zeros, and a
/// log-sum-exp of minus infinity.
///
/// The caches are as a call under "Writing tokens" fills them, with any strides, so an MLA value is
/// a slice of its key. `kv_cache_dtype` and the scales are those that wrote them. With "q8_0", each
/// cache of uint8 holds rows of ggml's q8_0. Slots that no query sees may hold anything.
PAGEDKV_API pagedkv_status pagedkv_ops_paged_attention(
    const pagedkv_ops_attention_plan* plan, const DLTensor* q, const DLTensor* key_cache,
    const DLTensor* value_cache, const DLTensor* out,
    const pagedkv_ops_attention_options* attention, const char* kv_cache_dtype,
    const DLTensor* k_scale, const DLTensor* v_scale, const pagedkv_ops_options* options);

// ---- The packed form ----
//
// It is for engines that let pagedkv choose what a block holds, and has the fastest layout and
// every format. A `pool` is [blocks, packed bytes] of uint8, with each block dense and
// aligned to 4 bytes. Whole blocks may be copied, but their bytes mean nothing to another kind of
// device, instruction set or release. `layer` has no `rope`, since the caller rotates q and k.

/// Sets `bytes` to the size of one packed block of `layer`. It is proportional to `block_size`.
PAGEDKV_API pagedkv_status pagedkv_ops_packed_bytes(const pagedkv_layer* layer, int64_t block_size,
                                                    int64_t* bytes);

/// Stores `k` and `v`, [tokens, kv_heads, dim], at `slot_mapping`. A latent layer has a NULL `v`.
PAGEDKV_API pagedkv_status pagedkv_ops_write_packed(const pagedkv_layer* layer, const DLTensor* k,
                                                    const DLTensor* v, const DLTensor* pool,
                                                    const DLTensor* slot_mapping,
                                                    const pagedkv_ops_options* options);

/// Does what `pagedkv_ops_paged_attention` does, over the blocks that `pagedkv_ops_write_packed`
/// has filled for `layer`. If the layer has a `window` or a `chunk`, the plan must have the same.
PAGEDKV_API pagedkv_status pagedkv_ops_packed_attention(
    const pagedkv_ops_attention_plan* plan, const pagedkv_layer* layer, const DLTensor* q,
    const DLTensor* pool, const DLTensor* out, const pagedkv_ops_attention_options* attention,
    const pagedkv_ops_options* options);

#ifdef __cplusplus
}  // extern "C"
#endif
