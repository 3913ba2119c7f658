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

#include "pagedkv/export.h"

// This is DLPack's own header. If you include yours first, that one is used as it is.
#ifndef DLPACK_DLPACK_H_
#include "pagedkv/dlpack.h"
#if !defined(DLPACK_MAJOR_VERSION) || (DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION < 1)
/// The type codes of FP8, which the installed copy of DLPack lacks if it is older than 1.1.
enum { kDLFloat8_e4m3fn = 10, kDLFloat8_e5m2 = 12 };
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors ----

/// The result of a call. Later releases may add kinds of failure.
typedef int32_t pagedkv_status;
/// The call succeeded.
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

/// Returns the message of the calling thread's last failed call, or "" if none has failed. The text
/// lasts until the thread's next failure. It may quote a path, so it need not be UTF-8.
PAGEDKV_API const char* pagedkv_last_error(void);

/// Returns the errno value behind the thread's last failure, such as ENOENT, or 0 if there is none.
PAGEDKV_API int32_t pagedkv_last_errno(void);

// ---- Handles ----

typedef struct pagedkv_cache pagedkv_cache;        ///< A paged KV cache for one model.
typedef struct pagedkv_sequence pagedkv_sequence;  ///< One history of tokens in a cache.
typedef struct pagedkv_step pagedkv_step;          ///< One forward pass, as a transaction.
typedef struct pagedkv_prefetch pagedkv_prefetch;  ///< A load of a prefix from the stores.
typedef struct pagedkv_store pagedkv_store;        ///< A key-value store for reusable prefixes.
typedef struct pagedkv_executor pagedkv_executor;  ///< A thread pool of your own.
typedef struct pagedkv_record pagedkv_record;      ///< The header of a saved file.

// ---- Layers ----

/// How keys or values are stored in pages.
typedef int32_t pagedkv_format;
/// IEEE single precision.
#define PAGEDKV_FORMAT_FLOAT32 1
/// IEEE half precision.
#define PAGEDKV_FORMAT_FLOAT16 2
/// The upper 16 bits of float32, rounded to nearest.
#define PAGEDKV_FORMAT_BFLOAT16 3
/// FP8 that rounds to nearest, and saturates at 448 times the layer's scale.
#define PAGEDKV_FORMAT_FLOAT8_E4M3 4
/// FP8 that rounds to nearest, and saturates at 57344 times the layer's scale.
#define PAGEDKV_FORMAT_FLOAT8_E5M2 5
/// 8-bit codes, with a scale and a zero point for each token and head.
#define PAGEDKV_FORMAT_INT8 6
/// 4-bit codes, with a scale and a zero point for each token and head.
#define PAGEDKV_FORMAT_INT4 7

/// Rotary position embedding (RoPE), which the cache applies to queries and keys. Channel pair i of
/// a token at position p is rotated by the angle p * scale * frequency[i].
typedef struct pagedkv_rope {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  /// The base of the frequencies, 10000 by default: frequency[i] = theta^(-2i / dim).
  double theta;
  double scale;               ///< Multiplies the position. The default is 1.
  const double* frequencies;  ///< NULL, or dim / 2 frequencies that replace those from `theta`.
  int64_t frequency_count;    ///< The number of `frequencies`.
  /// How many channels are rotated: the leading ones, or the trailing ones of a latent layer. The
  /// default is twice `frequency_count` if that is given. Otherwise it is the whole head,
  /// or in a latent layer the part of the key that is not the value.
  int64_t dim;
  int64_t interleaved;  ///< Pairs channels as (2i, 2i + 1), not as (i, i + dim / 2).
  /// Numbers the keys that a query sees 0, 1, 2, ..., so that hidden tokens leave no gap.
  int64_t by_rank;
} pagedkv_rope;

/// Describes one attention layer.
typedef struct pagedkv_layer {
  int64_t struct_size;          ///< Required. The `sizeof` of this struct.
  int64_t query_heads;          ///< Required. The number of query heads, a multiple of `kv_heads`.
  int64_t kv_heads;             ///< Required. The number of key and value heads.
  int64_t head_dim;             ///< Required. The channels of one head of a query or a key.
  pagedkv_format format;        ///< Required. The format in which keys are stored.
  pagedkv_format value_format;  ///< The format in which values are stored, `format` by default.
  int64_t value_dim;            ///< The channels of one head of a value, `head_dim` by default.
  float key_scale;              ///< For FP8 keys only: key / key_scale is stored. The default is 1.
  float value_scale;  ///< For FP8 values only: value / value_scale is stored. The default is 1.
  /// The most keys that a query sees, counting its own. By default it sees all earlier keys.
  int64_t window;
  /// Has the cache rotate queries and keys. With NULL, the cache takes them as they are.
  const pagedkv_rope* rope;
  /// Makes the value the first `value_dim` channels of the key, so that it is stored once (MLA).
  int64_t latent;
  int64_t has_shares;  ///< Whether `shares` is given, since 0 is a valid layer.
  /// The index of an earlier layer whose keys and values this one reads. It then takes none of its
  /// own. Every other field but `query_heads` must be the same as in that layer.
  int64_t shares;
  /// For int8, int4 and FP8 keys: (key - key_center) / key_spread is what is rounded, after `rope`.
  /// Attention and reading undo it. It is [kv_heads, head_dim], or NULL for all 0.
  const float* key_center;
  int64_t key_center_count;  ///< The number of floats in `key_center`.
  /// The positive divisors that go with `key_center`: [kv_heads, head_dim], or NULL for all 1.
  const float* key_spread;
  int64_t key_spread_count;  ///< The number of floats in `key_spread`.
  /// Splits the positions into runs of this many. A query then sees only keys of its own run, and
  /// `window` applies too. By default there are no chunks.
  int64_t chunk;
} pagedkv_layer;

/// Describes a recurrent tensor of which each sequence has one, such as a Mamba layer's state.
typedef struct pagedkv_state {
  int64_t struct_size;   ///< Required. The `sizeof` of this struct.
  const int64_t* shape;  ///< The shape for one sequence: `ndim` sizes, each at least 1.
  int32_t ndim;          ///< The number of dimensions, up to 7.
  DLDataType dtype;      ///< The element type, float32 by default.
  /// The state of an empty sequence, dense and row-major, in host memory. NULL means zeros.
  const void* initial;
  int64_t initial_size;  ///< The size of `initial` in bytes.
} pagedkv_state;

// ---- Caches ----

/// Lets live sequences grow past a cache's `memory`, into a mapped file with no name. It is only
/// for device "cpu".
typedef struct pagedkv_spill {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  /// Required. The directory for the file. It is made if need be, and caches may share it.
  const char* directory;
  /// The largest size of the file in bytes, 64 GiB by default. Disk space is taken as it is needed.
  int64_t size;
} pagedkv_spill;

/// The options from which a cache is made.
typedef struct pagedkv_cache_options {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  /// The attention layers, in the model's order. Required, unless there are `states`.
  const pagedkv_layer* layers;
  int64_t layer_count;  ///< The number of `layers`.
  /// Required. The budget for pages and states, in bytes. The CPU touches this memory only as it is
  /// used; keep it below the `memory_limit` of `pagedkv_build_info`.
  int64_t memory;
  const pagedkv_state* states;  ///< The recurrent tensors that each sequence has.
  int64_t state_count;          ///< The number of `states`.
  int64_t page_size;  ///< The tokens in a page, 32 by default. Multiples of 32 are the fastest.
  /// How many tokens a sequence can go back from its greatest length so far. It matters for layers
  /// with a window or a chunk, which release older keys, and for states. A state can go back only
  /// to a position that has a snapshot; after a prefix hit, that may be only the end of the hit.
  int64_t rewind;
  /// Where the pages are: "cpu", the default; "cuda:N", which reserves all of `memory` at once; or
  /// "external", where the caller owns the tensors and pagedkv only assigns page ids.
  const char* device;
  /// The size of a thread pool for this cache alone. By default it uses the pool that all caches
  /// share, which has a thread for each usable CPU.
  int64_t threads;
  /// Runs the kernels on your own threads, in place of `threads`. The cache keeps it alive.
  pagedkv_executor* executor;
  /// Lets live sequences grow past `memory`, into a file. With NULL, `memory` is a hard limit.
  const pagedkv_spill* spill;
  /// Names the weights and the shard, and must change whenever they do. Saved sequences and stored
  /// prefixes carry it, and only a cache with the same `model_id` uses them.
  const char* model_id;
  /// Committed prefixes are written to these in the background. `pagedkv_cache_sequence` looks in
  /// them, in this order, for a longer prefix than memory has. They need a `model_id`. The cache
  /// keeps them alive.
  pagedkv_store* const* stores;
  int64_t store_count;  ///< The number of `stores`.
} pagedkv_cache_options;

/// The options of `pagedkv_cache_sequence`, `pagedkv_cache_match` and `pagedkv_cache_prefetch`.
typedef struct pagedkv_lookup_options {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  /// Prefixes are shared only within one scope, such as a tenant or an adapter.
  const char* scope;
  int64_t has_limit;  ///< Whether `limit` is given, since 0 is a valid limit.
  int64_t limit;      ///< The most tokens to reuse.
  int64_t no_stores;  ///< Makes the call look in memory only, so that it never waits for a store.
} pagedkv_lookup_options;

/// The positions from `start` up to, but not including, `stop`.
typedef struct pagedkv_range {
  int64_t start;  ///< The first position in the range.
  int64_t stop;   ///< The first position after the range.
} pagedkv_range;

/// The new tokens of one sequence in a step.
typedef struct pagedkv_append {
  int64_t struct_size;         ///< Required. The `sizeof` of this struct.
  pagedkv_sequence* sequence;  ///< Required. The sequence that grows.
  int64_t count;               ///< Required, even with `tokens`. The number of new tokens.
  /// NULL, or the ids of the new tokens. Only tokens with ids can be reused by other sequences.
  const int64_t* tokens;
  /// NULL, or makes the new tokens a tree. It has the index of each token's parent, which is an
  /// earlier token or -1 for a root.
  const int64_t* parents;
  /// NULL, or ranges of indexes into the new tokens, in any order and without overlap. A token in a
  /// range also sees the range's later tokens, within the layer's chunk. A prefix hit, a rewind
  /// point or an accepted path never ends inside a range. Give such tokens ids that no causal token
  /// has, such as ids derived from an image's digest. Ranges are refused in a tree that branches,
  /// and on device "external".
  const pagedkv_range* bidirectional;
  int64_t bidirectional_count;  ///< The number of `bidirectional` ranges.
} pagedkv_append;

/// The options of `pagedkv_cache_step` and `pagedkv_cache_fits`.
typedef struct pagedkv_step_options {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  /// On CUDA, the `cudaStream_t` where the step's calls enqueue their work. It must last until the
  /// step ends. The caller's tensors are the caller's to order between streams.
  void* stream;
  /// Reserves a snapshot of the states for each new token, so that a commit can end at any of them.
  int64_t per_token;
} pagedkv_step_options;

/// A cache's use of memory, and its counters. `used_bytes`, `cached_bytes` and `free_bytes` add up
/// to a constant.
typedef struct pagedkv_stats {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  int64_t page_size;    ///< The number of tokens in a page.
  /// The bytes that live sequences and open steps hold. A shared page counts once.
  int64_t used_bytes;
  int64_t cached_bytes;  ///< The bytes that are kept only for reuse, and can be evicted.
  int64_t free_bytes;    ///< The rest of the budget.
  /// The bytes that live sequences and open steps hold in the spill file, outside the budget.
  int64_t spilled_bytes;
  int64_t lookup_tokens;  ///< The number of prompt tokens given to `pagedkv_cache_sequence` so far.
  int64_t hit_tokens;     ///< How many of `lookup_tokens` were reused.
  int64_t evicted_pages;  ///< The number of cached pages that were evicted to make room.
  /// The number of failed calls to stores, damaged records and dropped writes.
  int64_t store_errors;
} pagedkv_stats;

/// Makes an empty cache.
/// Errors: PAGEDKV_INVALID_ARGUMENT also for a budget too small for one token; PAGEDKV_IO_ERROR if
/// the spill directory cannot be used.
PAGEDKV_API pagedkv_status pagedkv_cache_create(const pagedkv_cache_options* options,
                                                pagedkv_cache** cache);

/// Frees the handle. It first finishes the pending writes to the stores, but gives up on a store at
/// its first failure. The cache's sequences and steps stay usable, and its memory is freed with the
/// last of them.
PAGEDKV_API void pagedkv_cache_destroy(pagedkv_cache* cache);

/// Makes a sequence that starts with the longest reusable prefix of the prompt `tokens`, if there
/// is one. Its length is the number of tokens reused, which never include the prompt's last one.
/// Ids are opaque, and only compared. A store that fails is a miss, and counts in `store_errors`.
PAGEDKV_API pagedkv_status pagedkv_cache_sequence(pagedkv_cache* cache, const int64_t* tokens,
                                                  int64_t count,
                                                  const pagedkv_lookup_options* options,
                                                  pagedkv_sequence** sequence);

/// Sets `length` to how many of `tokens` a new sequence would reuse from memory now. It holds no
/// pages, changes no counter and asks no store.
PAGEDKV_API pagedkv_status pagedkv_cache_match(const pagedkv_cache* cache, const int64_t* tokens,
                                               int64_t count, const pagedkv_lookup_options* options,
                                               int64_t* length);

/// Starts to load the longest stored prefix of `tokens` into cached pages, and returns at once. It
/// takes only memory that no sequence holds, and gives it up to any step that needs it.
PAGEDKV_API pagedkv_status pagedkv_cache_prefetch(pagedkv_cache* cache, const int64_t* tokens,
                                                  int64_t count,
                                                  const pagedkv_lookup_options* options,
                                                  pagedkv_prefetch** prefetch);

/// Sets `done` to 1 if the load has ended, whatever it found, and to 0 if not.
PAGEDKV_API pagedkv_status pagedkv_prefetch_done(const pagedkv_prefetch* prefetch, int32_t* done);

/// Blocks until the load has ended.
PAGEDKV_API pagedkv_status pagedkv_prefetch_wait(const pagedkv_prefetch* prefetch);

/// Frees the handle. The load goes on.
PAGEDKV_API void pagedkv_prefetch_destroy(pagedkv_prefetch* prefetch);

/// Loads the sequence that `pagedkv_sequence_save` wrote. It shares the pages in memory that hold
/// the same bytes.
/// Errors: PAGEDKV_IO_ERROR; PAGEDKV_BAD_RECORD; PAGEDKV_OUT_OF_PAGES.
PAGEDKV_API pagedkv_status pagedkv_cache_load(pagedkv_cache* cache, const char* path,
                                              pagedkv_sequence** sequence);

/// Waits until all that has been committed so far is in the stores, or counted in `store_errors`.
PAGEDKV_API pagedkv_status pagedkv_cache_flush(pagedkv_cache* cache);

/// Sets `message` to that of the latest failure that `store_errors` counted, or to NULL if there
/// was none. The text lasts until the calling thread's next call of this function.
PAGEDKV_API pagedkv_status pagedkv_cache_last_store_error(const pagedkv_cache* cache,
                                                          const char** message);

/// Opens a step that appends the batch's tokens. It reserves pages for the whole batch, or for none
/// of it.
/// Errors: PAGEDKV_OUT_OF_PAGES; PAGEDKV_INVALID_ARGUMENT for an empty batch, or a sequence that is
/// closed, from another cache, named twice or in another open step; PAGEDKV_IO_ERROR if the disk
/// has no room for pages that spill.
PAGEDKV_API pagedkv_status pagedkv_cache_step(pagedkv_cache* cache, const pagedkv_append* batch,
                                              int64_t count, const pagedkv_step_options* options,
                                              pagedkv_step** step);

/// Sets `fits` to 1 if `pagedkv_cache_step` would find its pages now, and to 0 if not.
PAGEDKV_API pagedkv_status pagedkv_cache_fits(const pagedkv_cache* cache,
                                              const pagedkv_append* batch, int64_t count,
                                              const pagedkv_step_options* options, int32_t* fits);

/// Forgets the pages that are kept only for reuse, and gives unused memory and spill space back to
/// the system.
PAGEDKV_API pagedkv_status pagedkv_cache_drop_cached(pagedkv_cache* cache);

/// Fills `stats` with the use of memory and the counters, all from one moment.
PAGEDKV_API pagedkv_status pagedkv_cache_stats(const pagedkv_cache* cache, pagedkv_stats* stats);

/// Only for device "external": sets `count` to how many pages the caller's tensors must have room
/// for. Every page id is less than this.
PAGEDKV_API pagedkv_status pagedkv_cache_page_count(const pagedkv_cache* cache, int64_t* count);

// ---- Sequences ----
//
// Inside an open step a sequence shows its committed state, can be forked, read and saved, and
// refuses changes. Once it is closed, it refuses all but `close`, `is_open` and `destroy`.

/// Makes `pagedkv_sequence_fork` share all of a sequence's tokens.
#define PAGEDKV_END 0x7fffffffffffffff

/// Closes the sequence and frees the handle. Inside an open step, it closes when the step ends.
PAGEDKV_API void pagedkv_sequence_destroy(pagedkv_sequence* sequence);

/// Sets `length` to the position of the next token. Tokens that are hidden still count.
PAGEDKV_API pagedkv_status pagedkv_sequence_length(const pagedkv_sequence* sequence,
                                                   int64_t* length);

/// Copies the ids of the leading tokens that other sequences can reuse, and sets `count` to their
/// number. With `tokens` NULL, it only counts them. If they are more than `capacity`, it sets
/// `count` and fails.
PAGEDKV_API pagedkv_status pagedkv_sequence_tokens(const pagedkv_sequence* sequence,
                                                   int64_t* tokens, int64_t capacity,
                                                   int64_t* count);

/// Makes a sequence that shares the first `at` tokens, or all for PAGEDKV_END, and has the same
/// sliding window. It copies no keys or values and needs no free page.
/// Errors: PAGEDKV_CANNOT_REWIND unless `at` is a rewind point.
PAGEDKV_API pagedkv_status pagedkv_sequence_fork(const pagedkv_sequence* sequence, int64_t at,
                                                 pagedkv_sequence** branch);

/// Drops the tokens from position `length` on.
/// Errors: PAGEDKV_CANNOT_REWIND unless `length` is a rewind point.
PAGEDKV_API pagedkv_status pagedkv_sequence_truncate(pagedkv_sequence* sequence, int64_t length);

/// Sets `point` to the greatest position up to `at` at which the sequence can be forked or
/// truncated. Position 0 is always such a rewind point.
PAGEDKV_API pagedkv_status pagedkv_sequence_rewind_point(const pagedkv_sequence* sequence,
                                                         int64_t at, int64_t* point);

/// Starts a sliding window. From now on a query sees only the first `sinks` tokens and the latest
/// `window - sinks`, counting its own. A second call may only narrow both parts. It is refused on
/// device "external".
PAGEDKV_API pagedkv_status pagedkv_sequence_slide(pagedkv_sequence* sequence, int64_t window,
                                                  int64_t sinks);

/// Hides every token outside `ranges`, which may be in any order. Queries from now on see those
/// ranges and the tokens that come later. What was hidden stays hidden, and positions do not
/// change. It is refused in a cache with recurrent state, and on device "external".
PAGEDKV_API pagedkv_status pagedkv_sequence_keep(pagedkv_sequence* sequence,
                                                 const pagedkv_range* ranges, int64_t count);

/// Copies a layer's committed keys and values into tensors of shape [stop - start, kv_heads, dim],
/// in float32, float16 or bfloat16. Keys come as they are stored, so after the layer's `rope`. On
/// CUDA, tensors on the cache's device are filled in order on `stream`, and tensors on the host
/// before this returns. On the CPU, `stream` is NULL.
/// Errors: PAGEDKV_INVALID_ARGUMENT for positions that are no longer held.
PAGEDKV_API pagedkv_status pagedkv_sequence_read(const pagedkv_sequence* sequence, int64_t layer,
                                                 int64_t start, int64_t stop, const DLTensor* keys,
                                                 const DLTensor* values, void* stream);

/// Writes the committed state to a file, from which `pagedkv_cache_load` can continue. Only its
/// owner can read the file. It replaces `path` atomically, and is on the disk when this returns.
/// Errors: PAGEDKV_IO_ERROR.
PAGEDKV_API pagedkv_status pagedkv_sequence_save(const pagedkv_sequence* sequence,
                                                 const char* path);

/// Releases the sequence's pages, but keeps the handle. Pages with token ids stay cached for reuse.
/// Closing twice is fine.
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

/// The options of `pagedkv_step_attend`.
typedef struct pagedkv_attend_options {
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
  /// Subtracts from each score its head's slope times the distance between the positions of the
  /// query and the key. It is [query_heads]. On CUDA such a call does not use the tensor cores.
  const DLTensor* alibi_slopes;
  /// Makes this call causal, even within the step's `bidirectional` ranges.
  int64_t ignore_bidirectional;
} pagedkv_attend_options;

/// Tells `pagedkv_step_commit` which new tokens of one sequence to keep.
typedef struct pagedkv_accept {
  int64_t struct_size;               ///< Required. The `sizeof` of this struct.
  const pagedkv_sequence* sequence;  ///< Required. One of the step's sequences.
  const int64_t* indexes;  ///< The indexes of its new tokens that stay, as a path from a root.
  int64_t count;           ///< The number of `indexes`. With 0, no token stays.
} pagedkv_accept;

/// Tells an engine that owns its tensors where a step's tokens are. A page id is valid in every
/// layer.
typedef struct pagedkv_page_table {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  /// The pairs (from, to) of whole pages to copy before anything is written: [copy_count, 2].
  const int64_t* copies;
  int64_t copy_count;  ///< The number of pairs in `copies`.
  /// Where to write each new token: page id * page_size + its offset in the page.
  const int64_t* slots;
  int64_t slot_count;  ///< The number of `slots`.
  /// Sequence i attends to the pages `indices[indptr[i]]` up to `indices[indptr[i + 1]]`.
  const int32_t* indptr;
  /// The page ids of each sequence in turn. A first page may start before a window or chunk does.
  const int32_t* indices;
  const int32_t* last_page_len;  ///< The number of tokens in each sequence's last page.
  int64_t sequence_count;        ///< The length of `last_page_len`. `indptr` has one more.
} pagedkv_page_table;

/// Aborts the step if it is open, and frees the handle.
PAGEDKV_API void pagedkv_step_destroy(pagedkv_step* step);

/// Copies the position of each new token, and sets `count` to their number. In a tree, a position
/// is the committed length plus the token's depth. With `positions` NULL, it only counts them. If
/// they are more than `capacity`, it sets `count` and fails.
PAGEDKV_API pagedkv_status pagedkv_step_positions(const pagedkv_step* step, int64_t* positions,
                                                  int64_t capacity, int64_t* count);

/// Stores the new keys and values of `layer` without attending. For a latent layer, `v` is NULL.
PAGEDKV_API pagedkv_status pagedkv_step_write(pagedkv_step* step, int64_t layer, const DLTensor* k,
                                              const DLTensor* v);

/// Writes `k` and `v`, then computes attention into `out`, [tokens, query_heads, value_dim]. It is
/// causal, except within the step's `bidirectional` ranges. With `k` and `v` NULL, the layer (or
/// the one that it shares) must have been written in this step. `out` may be `q` itself, but must
/// not overlap it otherwise.
PAGEDKV_API pagedkv_status pagedkv_step_attend(pagedkv_step* step, int64_t layer, const DLTensor* q,
                                               const DLTensor* k, const DLTensor* v,
                                               const DLTensor* out,
                                               const pagedkv_attend_options* options);

/// Copies state `index` as it was before the step into `out`, [sequences, ...] of its dtype.
PAGEDKV_API pagedkv_status pagedkv_step_state(const pagedkv_step* step, int64_t index,
                                              const DLTensor* out);

/// Sets what state `index` will be after the step, from `values` of shape [sequences, ...]. In a
/// `per_token` step, `values` is [tokens, ...]: the state after each token.
PAGEDKV_API pagedkv_status pagedkv_step_set_state(pagedkv_step* step, int64_t index,
                                                  const DLTensor* values);

/// Only for device "external": fills `table` with the pages to copy, write and read. It takes the
/// place of writing and attending there. The arrays last until the step is destroyed.
PAGEDKV_API pagedkv_status pagedkv_step_page_table(const pagedkv_step* step,
                                                   pagedkv_page_table* table);

/// Ends the step, and makes the new tokens part of their sequences. A sequence that `accept` does
/// not name keeps all of its new tokens, so a tree that branches must be named. It never runs out
/// of pages, and never commits only a part of the batch. The handle must still be destroyed.
/// Errors: PAGEDKV_CANNOT_REWIND for a path that ends where no state was set, or inside a
/// bidirectional range. A layer or state that was not written (PAGEDKV_INVALID_ARGUMENT), or a
/// failing device or executor, also aborts the step.
PAGEDKV_API pagedkv_status pagedkv_step_commit(pagedkv_step* step, const pagedkv_accept* accept,
                                               int64_t count);

/// Ends the step, and leaves every sequence as it was. It does nothing if the step has ended.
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

/// The outcome of a store's call for one key.
typedef int32_t pagedkv_key_status;
/// The call failed for this key.
#define PAGEDKV_KEY_FAILED 0
/// The key is present, or its value was read or stored.
#define PAGEDKV_KEY_OK 1
/// The store does not have this key.
#define PAGEDKV_KEY_MISSING 2

/// Returns where the `size` bytes of the value of key `index` are to go, or NULL to decline it,
/// which fails the key. It is called on the thread of the `get`, at most once for each key.
typedef void* (*pagedkv_buffer_fn)(void* context, int64_t index, int64_t size);

/// The options of `pagedkv_directory_store_create`.
typedef struct pagedkv_directory_options {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  /// The most bytes to keep, 10 GiB by default. Each file counts in whole blocks of 4 KiB.
  int64_t size;
} pagedkv_directory_options;

/// A store of your own. The three calls are required, and mean what `pagedkv_store_contains`,
/// `pagedkv_store_get` and `pagedkv_store_put` mean. `statuses` come filled with
/// PAGEDKV_KEY_FAILED, which a cache takes for a miss and counts in `store_errors`. The calls must
/// return in bounded time, and neither unwind nor use the cache that calls them.
/// Threads: a cache calls from its callers' threads and from its own, several at once.
typedef struct pagedkv_store_callbacks {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  void* context;        ///< The first argument of each call.
  /// Sets the status of each key to PAGEDKV_KEY_OK or PAGEDKV_KEY_MISSING.
  void (*contains)(void* context, const char* const* keys, int64_t count,
                   pagedkv_key_status* statuses);
  /// Copies each value to where `buffer(buffer_context, index, size)` says, and sets its status.
  void (*get)(void* context, const char* const* keys, int64_t count, pagedkv_buffer_fn buffer,
              void* buffer_context, pagedkv_key_status* statuses);
  /// Stores the `sizes[i]` bytes at `values[i]` under `keys[i]`, and sets each status.
  void (*put)(void* context, const char* const* keys, const void* const* values,
              const int64_t* sizes, int64_t count, pagedkv_key_status* statuses);
  /// May be NULL. It is called once, on any thread, when the handle and every cache that uses it
  /// are gone, with their sequences and steps. It is not called if `pagedkv_store_create` fails.
  void (*destroy)(void* context);
} pagedkv_store_callbacks;

/// Makes a store with one file for each key, in a directory that any number of processes may share.
/// The directory is made if need be, and only their owner can read the files. The least recently
/// used entries are evicted to make room.
/// Errors: PAGEDKV_IO_ERROR if the directory cannot be used.
PAGEDKV_API pagedkv_status pagedkv_directory_store_create(const char* path,
                                                          const pagedkv_directory_options* options,
                                                          pagedkv_store** store);

/// Makes a store in Valkey or Redis, which connects when first used. `url` is as for `ValkeyStore`
/// in store.h: `valkey://`, `valkeys://` for TLS, or `unix://`, with its options in the query.
/// Errors: PAGEDKV_INVALID_ARGUMENT also in a build without hiredis or, for TLS, without OpenSSL.
PAGEDKV_API pagedkv_status pagedkv_valkey_store_create(const char* url, pagedkv_store** store);

/// Makes a store from your own callbacks.
PAGEDKV_API pagedkv_status pagedkv_store_create(const pagedkv_store_callbacks* callbacks,
                                                pagedkv_store** store);

/// Frees the handle. Caches that were given the store go on using it.
PAGEDKV_API void pagedkv_store_destroy(pagedkv_store* store);

/// Tells which keys are present. It changes nothing, not even the order of eviction.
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

// ---- Executors ----

/// Runs one piece of a kernel's work.
typedef void (*pagedkv_task_fn)(void* context, int64_t index);

/// Runs kernels on a thread pool of your own.
typedef struct pagedkv_executor_callbacks {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  void* context;        ///< The first argument of each call.
  /// Required. Calls `task(task_context, i)` once for each i below `count`, on any threads, and
  /// returns when all are done. Rising order balances best; results never depend on it. If a task
  /// is left out or repeated, the call that needed it fails. It must not unwind.
  /// Threads: steps, reads, saves, loads and look-ups that run at once call this at once.
  void (*parallel_for)(void* context, int64_t count, pagedkv_task_fn task, void* task_context);
  /// May be NULL. It is called once, on any thread, when the handle and every cache that uses it
  /// are gone, with their sequences and steps. It is not called if `pagedkv_executor_create` fails.
  void (*destroy)(void* context);
} pagedkv_executor_callbacks;

/// Makes an executor from your own callbacks, for `pagedkv_cache_options` and
/// `pagedkv_ops_options`.
PAGEDKV_API pagedkv_status pagedkv_executor_create(const pagedkv_executor_callbacks* callbacks,
                                                   pagedkv_executor** executor);

/// Frees the handle. Caches that were given the executor go on using it.
PAGEDKV_API void pagedkv_executor_destroy(pagedkv_executor* executor);

// ---- Records ----
//
// Strings and arrays that come from a record last until it is destroyed.

/// Describes a record: a saved sequence, or a file of a store. `pagedkv inspect` prints it.
typedef struct pagedkv_record_info {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  int64_t version;      ///< The version of the record format.
  const char* kind;  ///< "sequence" for a saved sequence. A store has "block", "states" and others.
  const char* model_id;  ///< The `model_id` of the cache that wrote the record.
  /// The bytes in `model_id`, which may hold a null byte if C++ or Python wrote it.
  int64_t model_id_size;
  int64_t length;          ///< The position at which the record's tokens end.
  int64_t bytes;           ///< The size of the file.
  int64_t metadata_count;  ///< The number of fields for `pagedkv_record_get_metadata`.
  int64_t tensor_count;    ///< The number of tensors for `pagedkv_record_get_tensor`.
} pagedkv_record_info;

/// One tensor of a record, without its data.
typedef struct pagedkv_record_tensor {
  int64_t struct_size;   ///< Required. The `sizeof` of this struct.
  const char* name;      ///< The tensor's name in the file.
  const char* dtype;     ///< The element type as safetensors spells it, such as "F16".
  const int64_t* shape;  ///< The size of each dimension.
  int64_t ndim;          ///< The number of dimensions.
} pagedkv_record_tensor;

/// Reads and checks the header of a saved sequence or a store's file, but none of its data.
/// Errors: PAGEDKV_IO_ERROR; PAGEDKV_BAD_RECORD.
PAGEDKV_API pagedkv_status pagedkv_inspect_record(const char* path, pagedkv_record** record);

/// Does what `pagedkv_inspect_record` does, and also checks every byte against the checksums.
/// `record` may be NULL.
PAGEDKV_API pagedkv_status pagedkv_verify_record(const char* path, pagedkv_record** record);

/// Frees the handle. The file is not touched.
PAGEDKV_API void pagedkv_record_destroy(pagedkv_record* record);

/// Fills `info` with what the record is, and how much it holds.
PAGEDKV_API pagedkv_status pagedkv_record_get_info(const pagedkv_record* record,
                                                   pagedkv_record_info* info);

/// Gives field `index` of the header, in the order of the names. The name and the value are
/// printable ASCII.
PAGEDKV_API pagedkv_status pagedkv_record_get_metadata(const pagedkv_record* record, int64_t index,
                                                       const char** name, const char** value);

/// Describes tensor `index`, counted in the file's order.
PAGEDKV_API pagedkv_status pagedkv_record_get_tensor(const pagedkv_record* record, int64_t index,
                                                     pagedkv_record_tensor* tensor);

// ---- This build ----

/// Describes this build and the machine that it runs on. `pagedkv info` prints it. The strings and
/// arrays last as long as the process.
typedef struct pagedkv_build_info {
  int64_t struct_size;  ///< Required. The `sizeof` of this struct.
  const char* version;  ///< The version of the library in use, as "major.minor.patch".
  /// The instruction set of the kernels in use. The environment variable PAGEDKV_CPU_TARGET picks
  /// another of `cpu_targets`.
  const char* cpu_target;
  const char* const* cpu_targets;  ///< The instruction sets that this CPU can run, the best first.
  int64_t cpu_target_count;        ///< The number of `cpu_targets`.
  const char* const* back_ends;    ///< The kinds of `device` that this build has.
  int64_t back_end_count;          ///< The number of `back_ends`.
  /// The number of CPUs that this process may run on, or its cgroup's CPU quota if that is less.
  int64_t available_cpus;
  /// The bytes of physical memory, or the cgroup's memory limit if that is less. A CPU cache with a
  /// larger `memory` is accepted, but the system may kill the process as it fills.
  int64_t memory_limit;
} pagedkv_build_info;

/// Fills `info` with the description of this build.
/// Errors: PAGEDKV_INVALID_ARGUMENT if PAGEDKV_CPU_TARGET names a target that this CPU cannot run.
PAGEDKV_API pagedkv_status pagedkv_get_build_info(pagedkv_build_info* info);

#ifdef __cplusplus
}  // extern "C"
#endif
