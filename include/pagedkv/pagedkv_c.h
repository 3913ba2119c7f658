// The C interface: C99, with the nouns and verbs of the C++ one.
//
// Errors. A call returns PAGEDKV_OK, or a status with a message in `pagedkv_last_error`. One that
// fails has changed nothing, unless it says otherwise, and sets any handle that it was to make to
// NULL. Any call gives PAGEDKV_INVALID_ARGUMENT for a bad argument. A pointer may be NULL only
// where that is stated, or where it points to no elements. No exception leaves the library.
//
// Structs. Zero a struct, set `struct_size` to its `sizeof`, then set the fields that you need:
// zero means the default unless a field is required, and a NULL `options` means all the defaults.
// Structs only ever grow at the end, so programs built against an older header go on working. A
// struct from a newer header is refused if it sets a field that this library does not know. A
// struct that a call fills needs `struct_size` too; fields unknown to the library become zero.
//
// Memory. What is passed in is used only during the call, unless it says otherwise. Strings end in
// a null byte. A flag is true unless it is 0. Handles may be destroyed in any order, and destroying
// NULL does nothing. An array of no elements that the library gives may be NULL.
//
// Tensors are DLPack's, on kDLCPU, kDLCUDAHost (which counts as the CPU) or kDLCUDA, with one lane
// and up to 8 dimensions. `strides` count elements, may have any sign, and are NULL for a dense
// row-major tensor. `data + byte_offset` must be aligned to one element.
//
// Threads. Any calls may overlap, on the same handle too, but for destroying that handle. After
// fork(), the child must make its own caches.
#pragma once

#include <stdint.h>

#include "pagedkv/dlpack.h"  // DLPack's own header. If you include yours first, that one is used.
#include "pagedkv/export.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors ----

/// What became of a call. Later releases may add failures.
typedef int32_t pagedkv_status;
#define PAGEDKV_OK 0
/// A bad argument, or a call that is not allowed in the present state.
#define PAGEDKV_INVALID_ARGUMENT 1
/// The memory budget cannot hold the request, even with every cached page evicted.
#define PAGEDKV_OUT_OF_PAGES 2
/// The keys or the recurrent state needed to go on from a position are no longer held.
#define PAGEDKV_CANNOT_REWIND 3
/// A record is damaged, cut short, made for another model or written by a newer release.
#define PAGEDKV_BAD_RECORD 4
/// A file or a server could not be read or written.
#define PAGEDKV_IO_ERROR 5
/// The process could not allocate memory outside the budget.
#define PAGEDKV_OUT_OF_MEMORY 6
/// Any other failure, such as a device's.
#define PAGEDKV_ERROR 7

/// Why the calling thread's last failed call failed; "" if none has. The text lasts until the
/// thread's next failure. It may quote a path, so it need not be UTF-8.
PAGEDKV_API const char* pagedkv_last_error(void);

/// The errno value behind that failure, such as ENOENT, or 0.
PAGEDKV_API int32_t pagedkv_last_errno(void);

// ---- Handles ----

typedef struct pagedkv_cache pagedkv_cache;        ///< A paged KV cache for one model.
typedef struct pagedkv_sequence pagedkv_sequence;  ///< One history of tokens in a cache.
typedef struct pagedkv_step pagedkv_step;          ///< One forward pass, as a transaction.
typedef struct pagedkv_prefetch pagedkv_prefetch;  ///< A prefix on its way from the stores.
typedef struct pagedkv_store pagedkv_store;        ///< Bytes under keys, for reusable prefixes.
typedef struct pagedkv_executor pagedkv_executor;  ///< The host's threads.
typedef struct pagedkv_record pagedkv_record;      ///< The header of a saved file.

// ---- Layers ----

/// How keys or values are stored in pages.
typedef int32_t pagedkv_format;
#define PAGEDKV_FORMAT_FLOAT32 1
#define PAGEDKV_FORMAT_FLOAT16 2
#define PAGEDKV_FORMAT_BFLOAT16 3
#define PAGEDKV_FORMAT_FLOAT8_E4M3 4
#define PAGEDKV_FORMAT_FLOAT8_E5M2 5
#define PAGEDKV_FORMAT_INT8 6
#define PAGEDKV_FORMAT_INT4 7

/// Rotary position embedding, applied by the cache to queries and keys.
/// Pair i of a token at position p turns by p * scale * frequency[i].
typedef struct pagedkv_rope {
  int64_t struct_size;
  double theta;               ///< frequency[i] = theta^(-2i / dim). 10000 by default.
  double scale;               ///< Multiplies the position. 1 by default.
  const double* frequencies;  ///< NULL, or dim / 2 values that replace those from `theta`.
  int64_t frequency_count;
  /// Channels that turn: the leading ones, or the trailing ones of a latent layer. By default
  /// twice `frequency_count`, else the whole head, or all of a latent key that is not its value.
  int64_t dim;
  int64_t interleaved;  ///< Pairs are (2i, 2i + 1), not (i, i + dim / 2).
  int64_t by_rank;      ///< Act as if the visible keys were numbered 0, 1, 2, ...
} pagedkv_rope;

/// One attention layer.
typedef struct pagedkv_layer {
  int64_t struct_size;
  int64_t query_heads;          ///< Required. A multiple of `kv_heads`.
  int64_t kv_heads;             ///< Required.
  int64_t head_dim;             ///< Required. The size of a query and of a key.
  pagedkv_format format;        ///< Required.
  pagedkv_format value_format;  ///< `format` by default.
  int64_t value_dim;            ///< `head_dim` by default.
  float key_scale;              ///< For FP8 only: x / scale is stored. 1 by default.
  float value_scale;            ///< The same, for values.
  int64_t window;               ///< The keys that a query sees, its own among them. All by default.
  const pagedkv_rope* rope;     ///< NULL if the caller rotates q and k.
  int64_t latent;      ///< The value is the first `value_dim` of the key, stored once (MLA).
  int64_t has_shares;  ///< Whether `shares` is given, since 0 is a layer.
  /// Reads that earlier layer's pages, and takes no keys or values. What describes the stored
  /// tokens, which is every field but `query_heads`, must be the same.
  int64_t shares;
  /// For int8, int4 and FP8 keys: (key - center) / spread is what is rounded, after `rope`.
  /// Attention and reading undo it. Each is [kv_heads][head_dim], or NULL for all 0 and all 1.
  const float* key_center;
  int64_t key_center_count;
  const float* key_spread;
  int64_t key_spread_count;
  /// A query sees only the keys of its own run of this many positions. None by default.
  int64_t chunk;
} pagedkv_layer;

/// One recurrent tensor for each sequence.
typedef struct pagedkv_state {
  int64_t struct_size;
  const int64_t* shape;  ///< `ndim` sizes, each at least 1.
  int32_t ndim;          ///< Up to 7.
  DLDataType dtype;      ///< float32 by default.
  const void* initial;   ///< Dense and row-major, in host memory. NULL means zeros.
  int64_t initial_size;  ///< In bytes.
} pagedkv_state;

// ---- Caches ----

/// Lets live sequences grow past `memory`, into a mapped file with no name. Only for device "cpu".
typedef struct pagedkv_spill {
  int64_t struct_size;
  const char* directory;  ///< Required. Made if need be; caches may share one.
  int64_t size;           ///< The most bytes, 64 GiB by default, taken as they are needed.
} pagedkv_spill;

/// What a cache is made from.
typedef struct pagedkv_cache_options {
  int64_t struct_size;
  const pagedkv_layer* layers;  ///< In the model's order. Required, unless there are `states`.
  int64_t layer_count;
  /// Required. Bytes for pages and states, touched only as they are used. On the CPU, keep it below
  /// `memory_limit` of the build info.
  int64_t memory;
  const pagedkv_state* states;
  int64_t state_count;
  int64_t page_size;  ///< Tokens in a page, 32 by default. Multiples of 32 are the fastest.
  /// Keeps the keys and snapshots of this many tokens before a sequence's greatest length. Windows
  /// and chunks can go back that far. States can go only to a position that has a snapshot, which
  /// after a hit may be its end alone.
  int64_t rewind;
  /// "cpu", the default; "cuda:N", which reserves all of `memory` at once; or "external": the
  /// caller keeps the tensors, and pagedkv only the books.
  const char* device;
  int64_t threads;  ///< By default the pool that all caches share, a thread for each usable CPU.
  /// The host's threads, in place of `threads`. The cache holds on to it.
  pagedkv_executor* executor;
  const pagedkv_spill* spill;  ///< Without it, `memory` is a hard limit.
  /// Names the weights and the shard, and must change whenever they do. Records carry it, and are
  /// used only by a cache with the same one.
  const char* model_id;
  /// Where committed prefixes go in the background, and where `pagedkv_cache_sequence` looks, in
  /// this order, for a longer hit than memory has. They need a `model_id`. The cache holds on to
  /// them.
  pagedkv_store* const* stores;
  int64_t store_count;
} pagedkv_cache_options;

/// For `pagedkv_cache_sequence`, `pagedkv_cache_match` and `pagedkv_cache_prefetch`.
typedef struct pagedkv_lookup_options {
  int64_t struct_size;
  const char* scope;  ///< Prefixes are shared only within a scope: a tenant, an adapter.
  int64_t has_limit;  ///< Whether `limit` is given, since 0 is one.
  int64_t limit;      ///< The longest hit wanted.
  int64_t no_stores;  ///< Whether to look in memory only, and so never wait.
} pagedkv_lookup_options;

/// The positions from `start` up to, but not including, `stop`.
typedef struct pagedkv_range {
  int64_t start;
  int64_t stop;
} pagedkv_range;

/// The new tokens of one sequence in a step.
typedef struct pagedkv_append {
  int64_t struct_size;
  pagedkv_sequence* sequence;  ///< Required.
  int64_t count;               ///< Required, with `tokens` too.
  /// `count` ids, or NULL. With ids, the tokens can be reused once committed.
  const int64_t* tokens;
  /// NULL, or makes the tokens a tree: each one's parent, an earlier index or -1 for a root.
  const int64_t* parents;
  /// NULL, or ranges of indexes into the new tokens, in any order, that do not overlap. A token in
  /// one sees up to the range's last token, within its chunk. No hit, rewind point or accepted path
  /// ends inside a range. Give such tokens ids that no causal token has, as an image's are. Not for
  /// a tree that branches, nor for device "external".
  const pagedkv_range* bidirectional;
  int64_t bidirectional_count;
} pagedkv_append;

/// For `pagedkv_cache_step` and `pagedkv_cache_fits`.
typedef struct pagedkv_step_options {
  int64_t struct_size;
  /// On CUDA, the `cudaStream_t` where the step's calls enqueue their work. It must last until the
  /// step ends. The caller's tensors are the caller's to order between streams.
  void* stream;
  int64_t per_token;  ///< Whether to reserve a state snapshot for each new token.
} pagedkv_step_options;

/// `used_bytes`, `cached_bytes` and `free_bytes` add up to a constant.
typedef struct pagedkv_stats {
  int64_t struct_size;
  int64_t page_size;      ///< Tokens in a page.
  int64_t used_bytes;     ///< Held by live sequences and open steps; shared pages count once.
  int64_t cached_bytes;   ///< Kept only for reuse.
  int64_t free_bytes;     ///< The rest of the budget.
  int64_t spilled_bytes;  ///< Held like `used_bytes`, but past `memory`. Not part of the sum.
  int64_t lookup_tokens;  ///< Prompt tokens given to `pagedkv_cache_sequence` so far.
  int64_t hit_tokens;     ///< Those of them that were reused.
  int64_t evicted_pages;  ///< Cached pages given up for lack of room.
  int64_t store_errors;   ///< Failed calls to stores, damaged records and dropped writes.
} pagedkv_stats;

/// Makes a cache. Errors: PAGEDKV_INVALID_ARGUMENT also for a budget too small for one token;
/// PAGEDKV_IO_ERROR if the spill directory cannot be used.
PAGEDKV_API pagedkv_status pagedkv_cache_create(const pagedkv_cache_options* options,
                                                pagedkv_cache** cache);

/// Flushes, but gives up on a store at its first failure. The cache's sequences and steps stay
/// usable, and its memory goes with the last of them.
PAGEDKV_API void pagedkv_cache_destroy(pagedkv_cache* cache);

/// A new sequence, which starts with the longest reusable prefix of the prompt `tokens`, if any.
/// The hit never includes the last token; the sequence's length tells how far it goes. Ids are
/// opaque, and only compared. A store that fails is a counted miss.
PAGEDKV_API pagedkv_status pagedkv_cache_sequence(pagedkv_cache* cache, const int64_t* tokens,
                                                  int64_t count,
                                                  const pagedkv_lookup_options* options,
                                                  pagedkv_sequence** sequence);

/// Sets `length` to the hit that memory holds now. It pins nothing, counts nothing and asks no
/// store.
PAGEDKV_API pagedkv_status pagedkv_cache_match(const pagedkv_cache* cache, const int64_t* tokens,
                                               int64_t count, const pagedkv_lookup_options* options,
                                               int64_t* length);

/// Starts to bring the hit that the stores have into cached pages, and returns at once. It takes
/// only memory that no sequence holds, and gives it up to any step that needs it.
PAGEDKV_API pagedkv_status pagedkv_cache_prefetch(pagedkv_cache* cache, const int64_t* tokens,
                                                  int64_t count,
                                                  const pagedkv_lookup_options* options,
                                                  pagedkv_prefetch** prefetch);

/// Sets `done` to 1 if it has ended, with or without a hit, and to 0 if not.
PAGEDKV_API pagedkv_status pagedkv_prefetch_done(const pagedkv_prefetch* prefetch, int32_t* done);

/// Returns once it has ended.
PAGEDKV_API pagedkv_status pagedkv_prefetch_wait(const pagedkv_prefetch* prefetch);

/// It cancels nothing.
PAGEDKV_API void pagedkv_prefetch_destroy(pagedkv_prefetch* prefetch);

/// The sequence that `pagedkv_sequence_save` wrote, sharing whatever prefix is resident.
/// Errors: PAGEDKV_IO_ERROR; PAGEDKV_BAD_RECORD; PAGEDKV_OUT_OF_PAGES.
PAGEDKV_API pagedkv_status pagedkv_cache_load(pagedkv_cache* cache, const char* path,
                                              pagedkv_sequence** sequence);

/// Waits until all that has been committed so far is in the stores, or counted in `store_errors`.
PAGEDKV_API pagedkv_status pagedkv_cache_flush(pagedkv_cache* cache);

/// Sets `message` to why `store_errors` last rose, or to NULL if it never has. The text lasts until
/// the calling thread's next call of this function.
PAGEDKV_API pagedkv_status pagedkv_cache_last_store_error(const pagedkv_cache* cache,
                                                          const char** message);

/// Opens a step, and reserves pages for the whole batch or for none of it.
/// Errors: PAGEDKV_OUT_OF_PAGES; PAGEDKV_INVALID_ARGUMENT for an empty batch, or a sequence that is
/// closed, foreign, named twice or in another open step; PAGEDKV_IO_ERROR if the disk has no room
/// for pages that spill.
PAGEDKV_API pagedkv_status pagedkv_cache_step(pagedkv_cache* cache, const pagedkv_append* batch,
                                              int64_t count, const pagedkv_step_options* options,
                                              pagedkv_step** step);

/// Sets `fits` to 1 if `pagedkv_cache_step` would find its pages now, and to 0 if not.
PAGEDKV_API pagedkv_status pagedkv_cache_fits(const pagedkv_cache* cache,
                                              const pagedkv_append* batch, int64_t count,
                                              const pagedkv_step_options* options, int32_t* fits);

/// Forgets what only the prefix index holds, and gives unused memory and spill space back.
PAGEDKV_API pagedkv_status pagedkv_cache_drop_cached(pagedkv_cache* cache);

/// Sizes and counters, all from one moment.
PAGEDKV_API pagedkv_status pagedkv_cache_stats(const pagedkv_cache* cache, pagedkv_stats* stats);

/// Only for device "external": page ids lie below `count`.
PAGEDKV_API pagedkv_status pagedkv_cache_page_count(const pagedkv_cache* cache, int64_t* count);

// ---- Sequences ----
//
// Inside an open step a sequence shows its committed state, can be forked, read and saved, and
// refuses changes. Once it is closed, it refuses all but `close`, `is_open` and `destroy`.

/// For `pagedkv_sequence_fork`: wherever the sequence ends.
#define PAGEDKV_END 0x7fffffffffffffff

/// Closes the sequence and frees the handle. Inside an open step, it closes when the step ends.
PAGEDKV_API void pagedkv_sequence_destroy(pagedkv_sequence* sequence);

/// The next position. Tokens that slid out of view still count.
PAGEDKV_API pagedkv_status pagedkv_sequence_length(const pagedkv_sequence* sequence,
                                                   int64_t* length);

/// The `count` ids of the leading part that other sequences can reuse. With `tokens` NULL, it only
/// counts them. If they are more than `capacity`, it sets `count` and fails.
PAGEDKV_API pagedkv_status pagedkv_sequence_tokens(const pagedkv_sequence* sequence,
                                                   int64_t* tokens, int64_t capacity,
                                                   int64_t* count);

/// A sequence that shares the first `at` tokens, or all for PAGEDKV_END, and inherits a slide. It
/// moves no keys or values and needs no page.
/// Errors: PAGEDKV_CANNOT_REWIND unless `at` is a rewind point.
PAGEDKV_API pagedkv_status pagedkv_sequence_fork(const pagedkv_sequence* sequence, int64_t at,
                                                 pagedkv_sequence** branch);

/// Drops the tokens from position `length` on.
/// Errors: PAGEDKV_CANNOT_REWIND unless `length` is a rewind point.
PAGEDKV_API pagedkv_status pagedkv_sequence_truncate(pagedkv_sequence* sequence, int64_t length);

/// The greatest position up to `at` that `fork` and `truncate` accept. 0 always works.
PAGEDKV_API pagedkv_status pagedkv_sequence_rewind_point(const pagedkv_sequence* sequence,
                                                         int64_t at, int64_t* point);

/// From now on a query sees only the first `sinks` tokens and the latest `window - sinks`, its own
/// among them. A second slide may only narrow both parts. Not for device "external".
PAGEDKV_API pagedkv_status pagedkv_sequence_slide(pagedkv_sequence* sequence, int64_t window,
                                                  int64_t sinks);

/// From now on queries see only `ranges`, in any order, and the tokens that come later. What was
/// hidden stays hidden, and positions stay as they are. Not for a cache with recurrent state, nor
/// for device "external".
PAGEDKV_API pagedkv_status pagedkv_sequence_keep(pagedkv_sequence* sequence,
                                                 const pagedkv_range* ranges, int64_t count);

/// Copies committed keys and values as stored (so rotated) into tensors of shape
/// [stop - start, kv_heads, dim], in float32, float16 or bfloat16. On CUDA, tensors on the cache's
/// device are filled in order on `stream`, and tensors on the host before this returns. On the CPU,
/// `stream` is NULL. Errors: PAGEDKV_INVALID_ARGUMENT for positions that are no longer held.
PAGEDKV_API pagedkv_status pagedkv_sequence_read(const pagedkv_sequence* sequence, int64_t layer,
                                                 int64_t start, int64_t stop, const DLTensor* keys,
                                                 const DLTensor* values, void* stream);

/// Writes all that is needed to go on from the committed state. The file, which is private to its
/// owner, replaces `path` all at once and is on the disk when this returns.
/// Errors: PAGEDKV_IO_ERROR.
PAGEDKV_API pagedkv_status pagedkv_sequence_save(const pagedkv_sequence* sequence,
                                                 const char* path);

/// Gives the pages back, but keeps the handle. Those with token ids stay cached for reuse. Closing
/// twice is fine.
PAGEDKV_API pagedkv_status pagedkv_sequence_close(pagedkv_sequence* sequence);

/// Sets `is_open` to 1 until the sequence is closed, and to 0 from then on.
PAGEDKV_API pagedkv_status pagedkv_sequence_is_open(const pagedkv_sequence* sequence,
                                                    int32_t* is_open);

// ---- Steps ----
//
// Tensors hold the new tokens of the batch's sequences in order, as [tokens, heads, dim], in
// float32, float16 or bfloat16, on the cache's device. On CUDA their memory is in use until the
// step's stream has done the call's work. A bad argument leaves the step open, unless the call says
// otherwise. Once it has ended, a step refuses all but `abort`, `is_open` and `destroy`. Calls on
// one step take turns; different steps run at once.

/// For `pagedkv_step_attend`.
typedef struct pagedkv_attend_options {
  int64_t struct_size;
  float scale;    ///< Multiplies q.k; 1 / sqrt(head_dim) by default.
  float softcap;  ///< Scores become softcap * tanh(score / softcap). None by default.
  /// [query_heads]: one more logit for each head, unscaled and with no value.
  const DLTensor* sink_logits;
  /// [tokens, query_heads] of float32: receives the natural log-sum-exp, sink logit included.
  const DLTensor* lse;
  /// [query_heads]: a score then loses slope * the distance between the positions of its query and
  /// its key. On CUDA such a call does not use the tensor cores.
  const DLTensor* alibi_slopes;
  /// Makes this call causal, even within the step's `bidirectional` ranges.
  int64_t ignore_bidirectional;
} pagedkv_attend_options;

/// The new tokens of `sequence` that stay: their indexes in the step, a path from a root.
typedef struct pagedkv_accept {
  int64_t struct_size;
  const pagedkv_sequence* sequence;  ///< Required.
  const int64_t* indexes;
  int64_t count;  ///< 0 keeps none.
} pagedkv_accept;

/// What an engine that owns its tensors must do for a step. A page id is valid in every layer.
typedef struct pagedkv_page_table {
  int64_t struct_size;
  const int64_t* copies;  ///< [copy_count, 2]: whole pages, from and to, to copy first.
  int64_t copy_count;
  const int64_t* slots;  ///< For each new token, page id * page_size + its place in the page.
  int64_t slot_count;
  /// Sequence i attends to the pages `indices[indptr[i]]` up to `indices[indptr[i + 1]]`, with
  /// `last_page_len[i]` tokens in the last. The first may start before a window or chunk.
  const int32_t* indptr;
  const int32_t* indices;
  const int32_t* last_page_len;
  int64_t sequence_count;  ///< The length of `last_page_len`. `indptr` has one more.
} pagedkv_page_table;

/// Aborts the step if it is open, and frees the handle.
PAGEDKV_API void pagedkv_step_destroy(pagedkv_step* step);

/// The position of each of the `count` new tokens: in a tree, the committed length plus its depth.
/// With `positions` NULL, it only counts them. If they are more than `capacity`, it sets `count`
/// and fails.
PAGEDKV_API pagedkv_status pagedkv_step_positions(const pagedkv_step* step, int64_t* positions,
                                                  int64_t capacity, int64_t* count);

/// Stores the new tokens of `layer`. For a latent layer, `v` is NULL.
PAGEDKV_API pagedkv_status pagedkv_step_write(pagedkv_step* step, int64_t layer, const DLTensor* k,
                                              const DLTensor* v);

/// Writes `k` and `v`, then attends into `out`, [tokens, query_heads, value_dim]: causally, but for
/// the step's `bidirectional` ranges. With both NULL, the layer (or the one that it shares) must
/// have been written in this step. `out` may be `q` itself, but not overlap it otherwise.
PAGEDKV_API pagedkv_status pagedkv_step_attend(pagedkv_step* step, int64_t layer, const DLTensor* q,
                                               const DLTensor* k, const DLTensor* v,
                                               const DLTensor* out,
                                               const pagedkv_attend_options* options);

/// Copies state `index` as it was before the step into `out`, [sequences, ...] of its dtype.
PAGEDKV_API pagedkv_status pagedkv_step_state(const pagedkv_step* step, int64_t index,
                                              const DLTensor* out);

/// Sets state `index` after the step, [sequences, ...]; or after each token, [tokens, ...], in a
/// `per_token` step.
PAGEDKV_API pagedkv_status pagedkv_step_set_state(pagedkv_step* step, int64_t index,
                                                  const DLTensor* values);

/// Only for device "external", where it takes the place of `write` and `attend`. The arrays last
/// until the step is destroyed.
PAGEDKV_API pagedkv_status pagedkv_step_page_table(const pagedkv_step* step,
                                                   pagedkv_page_table* table);

/// Makes the new tokens part of their sequences. One that `accept` leaves out keeps them all; a
/// branching tree must be named. Never runs out of pages, and never commits only a part of the
/// batch. The handle must still be destroyed.
/// Errors: PAGEDKV_CANNOT_REWIND for a path that ends where no state was set, or inside a
/// bidirectional range. A layer or state that was not written (PAGEDKV_INVALID_ARGUMENT), or a
/// failing device or executor, also aborts it.
PAGEDKV_API pagedkv_status pagedkv_step_commit(pagedkv_step* step, const pagedkv_accept* accept,
                                               int64_t count);

/// Leaves every sequence as it was. Does nothing if the step has ended.
PAGEDKV_API pagedkv_status pagedkv_step_abort(pagedkv_step* step);

/// Sets `is_open` to 1 until the step is committed or aborted, and to 0 from then on.
PAGEDKV_API pagedkv_status pagedkv_step_is_open(const pagedkv_step* step, int32_t* is_open);

/// Joins `count` attention results over disjoint sets of keys into the result over all of them.
/// `outs` and `out` are [tokens, heads, dim] in float32, float16 or bfloat16; `lses` and `lse` are
/// [tokens, heads] in float32, natural logarithms. A part whose log-sum-exp is minus infinity is
/// empty and changes nothing; if all are, the output is 0. The results may be one of the parts.
/// All lie on one device. On CUDA it only enqueues work on `stream`; elsewhere it is NULL.
PAGEDKV_API pagedkv_status pagedkv_merge_states(const DLTensor* outs, const DLTensor* lses,
                                                int64_t count, const DLTensor* out,
                                                const DLTensor* lse, void* stream);

// ---- Stores ----
//
// A store may forget any entry at any time. Each call gives one status for each of `count` keys. If
// every key fails, the call itself may fail, to give the reason.

/// What became of one key.
typedef int32_t pagedkv_key_status;
#define PAGEDKV_KEY_FAILED 0
#define PAGEDKV_KEY_OK 1
#define PAGEDKV_KEY_MISSING 2

/// Returns where the `size` bytes of the value of key `index` are to go, or NULL to decline it,
/// which fails the key. It is called on the thread of the `get`, at most once for each key.
typedef void* (*pagedkv_buffer_fn)(void* context, int64_t index, int64_t size);

/// For `pagedkv_directory_store_create`.
typedef struct pagedkv_directory_options {
  int64_t struct_size;
  int64_t size;  ///< In bytes, 10 GiB by default. Each file counts in whole blocks of 4 KiB.
} pagedkv_directory_options;

/// A store of your own. The three calls are required, and mean what `pagedkv_store_contains`,
/// `pagedkv_store_get` and `pagedkv_store_put` mean. `statuses` come filled with
/// PAGEDKV_KEY_FAILED, which a cache takes for a miss and counts in `store_errors`. The calls must
/// return in bounded time, and neither unwind nor use the cache that calls them.
/// Threads: a cache calls from its callers' threads and from its own, several at once.
typedef struct pagedkv_store_callbacks {
  int64_t struct_size;
  void* context;  ///< The first argument of each call.
  void (*contains)(void* context, const char* const* keys, int64_t count,
                   pagedkv_key_status* statuses);
  void (*get)(void* context, const char* const* keys, int64_t count, pagedkv_buffer_fn buffer,
              void* buffer_context, pagedkv_key_status* statuses);
  void (*put)(void* context, const char* const* keys, const void* const* values,
              const int64_t* sizes, int64_t count, pagedkv_key_status* statuses);
  /// May be NULL. Called once, on any thread, when the handle and every cache that uses it are
  /// gone, with their sequences and steps; but not if `pagedkv_store_create` fails.
  void (*destroy)(void* context);
} pagedkv_store_callbacks;

/// One file for each key, private to its owner, in a directory that any number of processes may
/// share. It is made if need be. The entries used longest ago make room for new ones.
/// Errors: PAGEDKV_IO_ERROR if the directory cannot be used.
PAGEDKV_API pagedkv_status pagedkv_directory_store_create(const char* path,
                                                          const pagedkv_directory_options* options,
                                                          pagedkv_store** store);

/// Entries in Valkey or Redis. It connects when first used. `url` is as for `ValkeyStore` in
/// store.h: `valkey://`, `valkeys://` for TLS, or `unix://`, with its options in the query.
/// Errors: PAGEDKV_INVALID_ARGUMENT also in a build without hiredis or, for TLS, without OpenSSL.
PAGEDKV_API pagedkv_status pagedkv_valkey_store_create(const char* url, pagedkv_store** store);

/// A store that calls yours.
PAGEDKV_API pagedkv_status pagedkv_store_create(const pagedkv_store_callbacks* callbacks,
                                                pagedkv_store** store);

/// Frees the handle. Caches that were given the store go on using it.
PAGEDKV_API void pagedkv_store_destroy(pagedkv_store* store);

/// Which keys are present. Changes nothing, not even what is forgotten next.
/// Errors: PAGEDKV_IO_ERROR.
PAGEDKV_API pagedkv_status pagedkv_store_contains(pagedkv_store* store, const char* const* keys,
                                                  int64_t count, pagedkv_key_status* statuses);

/// Reads values into the memory that `buffer` gives. It holds a whole value only where the status
/// is PAGEDKV_KEY_OK. Errors: PAGEDKV_IO_ERROR.
PAGEDKV_API pagedkv_status pagedkv_store_get(pagedkv_store* store, const char* const* keys,
                                             int64_t count, pagedkv_buffer_fn buffer,
                                             void* buffer_context, pagedkv_key_status* statuses);

/// Stores the `sizes[i]` bytes at `values[i]` under `keys[i]`, in place of any earlier value.
/// Readers see the old value, the new one or none. Errors: PAGEDKV_IO_ERROR.
PAGEDKV_API pagedkv_status pagedkv_store_put(pagedkv_store* store, const char* const* keys,
                                             const void* const* values, const int64_t* sizes,
                                             int64_t count, pagedkv_key_status* statuses);

// ---- The host's threads ----

/// One piece of a kernel's work.
typedef void (*pagedkv_task_fn)(void* context, int64_t index);

/// Runs kernels on a thread pool of your own.
typedef struct pagedkv_executor_callbacks {
  int64_t struct_size;
  void* context;  ///< The first argument of each call.
  /// Required. Calls `task(task_context, i)` once for each i below `count`, on any threads, and
  /// returns when all are done. Rising order balances best; results never depend on it. If a task
  /// is left out or repeated, the call that needed it fails. It must not unwind.
  /// Threads: steps, reads, saves, loads and look-ups that run at once call this at once.
  void (*parallel_for)(void* context, int64_t count, pagedkv_task_fn task, void* task_context);
  /// May be NULL. Called once, on any thread, when the handle and every cache that uses it are
  /// gone, with their sequences and steps; but not if `pagedkv_executor_create` fails.
  void (*destroy)(void* context);
} pagedkv_executor_callbacks;

/// An executor that calls yours, for `pagedkv_cache_options` and `pagedkv_ops_options`.
PAGEDKV_API pagedkv_status pagedkv_executor_create(const pagedkv_executor_callbacks* callbacks,
                                                   pagedkv_executor** executor);

/// Frees the handle. Caches that were given the executor go on using it.
PAGEDKV_API void pagedkv_executor_destroy(pagedkv_executor* executor);

// ---- Records ----
//
// Strings and arrays that come from a record last until it is destroyed.

/// What `pagedkv inspect` prints.
typedef struct pagedkv_record_info {
  int64_t struct_size;
  int64_t version;        ///< Of the record format.
  const char* kind;       ///< "sequence"; or from a store, "block", "states" and others.
  const char* model_id;   ///< That of the cache which wrote it.
  int64_t model_id_size;  ///< In bytes, since one from another language may hold a null byte.
  int64_t length;         ///< The position at which its tokens end.
  int64_t bytes;          ///< The size of the file.
  int64_t metadata_count;
  int64_t tensor_count;
} pagedkv_record_info;

/// One tensor of a record, without its data.
typedef struct pagedkv_record_tensor {
  int64_t struct_size;
  const char* name;
  const char* dtype;  ///< As safetensors spells it, such as "F16".
  const int64_t* shape;
  int64_t ndim;
} pagedkv_record_tensor;

/// Reads and checks the header of a saved sequence or a store's file, but none of its data.
/// Errors: PAGEDKV_IO_ERROR; PAGEDKV_BAD_RECORD.
PAGEDKV_API pagedkv_status pagedkv_inspect_record(const char* path, pagedkv_record** record);

/// The same, and checks every byte against the checksums. `record` may be NULL.
PAGEDKV_API pagedkv_status pagedkv_verify_record(const char* path, pagedkv_record** record);

/// Frees the handle. The file is not touched.
PAGEDKV_API void pagedkv_record_destroy(pagedkv_record* record);

/// What the record is, and how much it holds.
PAGEDKV_API pagedkv_status pagedkv_record_get_info(const pagedkv_record* record,
                                                   pagedkv_record_info* info);

/// Field `index` of the header, in the order of the names. Both are printable ASCII.
PAGEDKV_API pagedkv_status pagedkv_record_get_metadata(const pagedkv_record* record, int64_t index,
                                                       const char** name, const char** value);

/// Tensor `index`, in the file's order.
PAGEDKV_API pagedkv_status pagedkv_record_get_tensor(const pagedkv_record* record, int64_t index,
                                                     pagedkv_record_tensor* tensor);

// ---- This build ----

/// What `pagedkv info` prints. The strings and arrays last as long as the process.
typedef struct pagedkv_build_info {
  int64_t struct_size;
  const char* version;  ///< Of the library in use, as "major.minor.patch".
  /// The kernels in use. The environment variable PAGEDKV_CPU_TARGET picks another of
  /// `cpu_targets`.
  const char* cpu_target;
  const char* const* cpu_targets;  ///< Those that this CPU can run, the best first.
  int64_t cpu_target_count;
  const char* const* back_ends;  ///< The kinds of `device` that this build has.
  int64_t back_end_count;
  /// The CPUs that this process may run on, or its cgroup's CPU quota if that is less.
  int64_t available_cpus;
  /// The bytes of physical memory, or the cgroup's memory limit if that is less. A CPU cache with a
  /// larger `memory` is accepted, but the system may kill the process as it fills.
  int64_t memory_limit;
} pagedkv_build_info;

/// Errors: PAGEDKV_INVALID_ARGUMENT if PAGEDKV_CPU_TARGET names a target that this CPU cannot run.
PAGEDKV_API pagedkv_status pagedkv_get_build_info(pagedkv_build_info* info);

#ifdef __cplusplus
}  // extern "C"
#endif
