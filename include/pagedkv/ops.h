// Stateless operators on paged tensors that the caller owns, under the names and in the argument
// order of vLLM, Ascend and TensorRT-LLM.
//
// Indexes and lengths are int32 or int64. FP8 is stored in uint8 or in the matching float8 type;
// storing rounds to nearest even, saturates and keeps NaN.
//
// Devices: a call runs where its data lies, which is one device. On a GPU it only enqueues work on
// `Options::stream`, and tensors must stay as they are until that is done. Each tensor of indexes,
// lengths or scales may then lie on that GPU too, or on the host, where it is read before the call
// returns. A call with no tensor on the host can be captured into a CUDA graph, once any call or
// `synchronize` has used that GPU outside a capture.
// Errors: InvalidArgument, before anything is written, for a bad device, shape, type, index or
// scale, and for an output that overlaps itself or another tensor of the call. Error if CUDA fails.
// What takes a GPU's memory to check is checked as the work runs: see `synchronize`.
// Threads: calls may overlap unless one writes what another reads or writes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>

#include "pagedkv/device.h"
#include "pagedkv/executor.h"
#include "pagedkv/export.h"
#include "pagedkv/tensor.h"

namespace pagedkv::ops {

/// Says where an operator runs. The CPU ignores `stream`, and a GPU ignores `executor`.
struct Options {
  /// The threads to run on. Null means the pool that all caches share.
  Executor* executor = nullptr;
  Stream stream = nullptr;  ///< The stream to enqueue on, which must belong to the tensors' GPU.
};

/// Waits for the work on `stream`, then reports bad input that operators have met on `device`.
/// On the CPU it does nothing.
///
/// An operator never reaches outside its tensors. Given bad lengths it writes nothing. Given a bad
/// slot, block or scale it skips what that would have moved, and moves the rest. A slot or block
/// that is written twice, or written and read, is left with a mix of both contents. Attention with
/// a bad scale gives wrong results, and writes nothing once a plan has outgrown its CUDA graph.
/// Errors: InvalidArgument, naming the operator, the argument and the index, if any of that has
/// happened since the last report. A GPU keeps one such fault at a time, whatever the stream or
/// thread. An operator that finds one waiting throws it too, and then enqueues nothing.
PAGEDKV_API void synchronize(Device device, Stream stream = nullptr);

/// A positive, finite FP8 scale: a number, or a float32 tensor of one value (or, for `k_scale` and
/// `v_scale`, of one for each head).
using Scale = std::variant<float, TensorView>;

/// Scatters `key` and `value`, [tokens, heads, dim], to the slots of x-split caches:
/// [blocks, heads, dim / x, block_size, x] for keys and [blocks, heads, dim, block_size] for
/// values. A slot is block * block_size + offset; a negative one skips its token. `kv_cache_dtype`
/// is "auto" for a bit copy, or "fp8", "fp8_e4m3" or "fp8_e5m2" to store x / scale.
PAGEDKV_API void reshape_and_cache(const TensorView& key, const TensorView& value,
                                   const MutableTensorView& key_cache,
                                   const MutableTensorView& value_cache,
                                   const TensorView& slot_mapping,
                                   std::string_view kv_cache_dtype = "auto",
                                   const Scale& k_scale = 1.0F, const Scale& v_scale = 1.0F,
                                   const Options& options = {});

/// Does what `reshape_and_cache` does, for caches of shape [blocks, block_size, heads, dim]. Their
/// strides are followed, so HND storage is passed as a permuted view.
PAGEDKV_API void reshape_and_cache_flash(const TensorView& key, const TensorView& value,
                                         const MutableTensorView& key_cache,
                                         const MutableTensorView& value_cache,
                                         const TensorView& slot_mapping,
                                         std::string_view kv_cache_dtype = "auto",
                                         const Scale& k_scale = 1.0F, const Scale& v_scale = 1.0F,
                                         const Options& options = {});

/// Stores each token's `kv_c`, [tokens, lora], and then its `k_pe`, [tokens, rope], in its slot of
/// vLLM's latent cache, [blocks, block_size, lora + rope]. Slots and `kv_cache_dtype` are as for
/// `reshape_and_cache`. One scale serves both parts.
PAGEDKV_API void concat_and_cache_mla(const TensorView& kv_c, const TensorView& k_pe,
                                      const MutableTensorView& kv_cache,
                                      const TensorView& slot_mapping,
                                      std::string_view kv_cache_dtype = "auto",
                                      const Scale& scale = 1.0F, const Options& options = {});

/// Reads the slots of x-split caches back into `key` and `value`, as the inverse of
/// `reshape_and_cache`. Slots may repeat, and a negative one gives zeros.
PAGEDKV_API void reconstruct_from_cache(const TensorView& key_cache, const TensorView& value_cache,
                                        const TensorView& slot_mapping,
                                        const MutableTensorView& key,
                                        const MutableTensorView& value,
                                        std::string_view kv_cache_dtype = "auto",
                                        const Scale& k_scale = 1.0F, const Scale& v_scale = 1.0F,
                                        const Options& options = {});

/// Copies block `src` to block `dst` within each cache, [blocks, ...] with dense blocks of any
/// size, for each pair of `block_mapping`, [pairs, 2] or flat. No destination may be in another
/// pair. `value_caches` is empty for MLA, whose layers have one cache each.
PAGEDKV_API void copy_blocks(std::span<const MutableTensorView> key_caches,
                             std::span<const MutableTensorView> value_caches,
                             const TensorView& block_mapping, const Options& options = {});

/// Copies blocks within each of one list of caches, such as TVM's keys and values in turn, or the
/// caches of MLA. The rules are those of the other overload.
PAGEDKV_API void copy_blocks(std::span<const MutableTensorView> caches,
                             const TensorView& block_mapping, const Options& options = {});

/// Copies blocks one way: dst[d] = src[s] for each pair (s, d) of `block_mapping`. The two tensors
/// may share memory if no block that is written is read by another pair. One may be on the host and
/// the other on a GPU; unless the host's is pinned, the call may then wait for the stream.
/// `block_mapping` must be on the host if either tensor is, or if they overlap without being the
/// same view.
PAGEDKV_API void swap_blocks(const TensorView& src, const MutableTensorView& dst,
                             const TensorView& block_mapping, const Options& options = {});

/// Copies blocks of a given size one way. Block i starts i * `block_size_in_bytes` into a tensor's
/// memory, whatever its type, its shape and the order of its dimensions. Each tensor is dense, or
/// has dense blocks that start that far apart; the padding between those is not copied.
PAGEDKV_API void swap_blocks(const TensorView& src, const MutableTensorView& dst,
                             int64_t block_size_in_bytes, const TensorView& block_mapping,
                             const Options& options = {});

/// Copies each sequence's tokens into `key` and `value`, one sequence after another, until either
/// the tokens or the rows run out. A block that is missing from the table or the cache gives zeros.
/// `seq_offset` skips whole blocks only. With `cache_mode` "Norm", caches are [blocks, block_size,
/// heads, dim] and outputs [tokens, heads, dim]; with "PA_NZ" they are [blocks, heads * dim / E,
/// block_size, E], where E elements make 32 bytes, and outputs may also be [tokens, heads * dim].
PAGEDKV_API void gather_pa_kv_cache(const TensorView& key_cache, const TensorView& value_cache,
                                    const TensorView& block_tables, const TensorView& seq_lens,
                                    const MutableTensorView& key, const MutableTensorView& value,
                                    const std::optional<TensorView>& seq_offset = {},
                                    bool is_seq_lens_cumsum = false,
                                    std::string_view cache_mode = "Norm",
                                    const Options& options = {});

/// Describes the pools in which TensorRT-LLM keeps latent tokens. `View` is `MutableTensorView` for
/// appending, and `TensorView` for loading.
template <class View>
struct MlaCache {
  /// The block tables, [pools, sequences, 2, max_blocks]. The low 31 bits of an entry, plus the
  /// layer's index in its pool, count blocks of [tokens_per_block, head_size]. A negative entry is
  /// in the secondary pool.
  TensorView kv_cache_block_offsets{};
  std::span<const View> primary_pools{};  ///< The primary pools. Each is dense, and of any shape.
  /// Either no pools, or one for each primary pool, which may be empty. A GPU can also use one in
  /// pinned host memory.
  std::span<const View> secondary_pools{};
  /// Each layer's pool and its index in that pool, [layers, 2]. It is always on the host, and does
  /// not keep a call out of a CUDA graph.
  TensorView host_kv_cache_pool_mapping{};
  std::optional<Scale> kv_scale_orig_quant{};  ///< Multiplies what is appended as FP8.
  std::optional<Scale> kv_scale_quant_orig{};  ///< Multiplies what is loaded from FP8.
};

/// Stores each request's new tokens, `compressed_kv` [tokens, lora] joined with `k_pe`
/// [tokens, rope], after its cached ones. `cu_seq_lens` counts both. `quant_mode` holds
/// TensorRT-LLM's flags: with 128 set, the pools are E4M3.
PAGEDKV_API void append_paged_kv_cache_for_mla(
    const TensorView& compressed_kv, const TensorView& k_pe, int64_t num_contexts,
    const TensorView& cu_ctx_cached_kv_lens, const TensorView& cu_seq_lens,
    int64_t max_input_uncached_seq_len, const MlaCache<MutableTensorView>& cache, int64_t layer_idx,
    int64_t head_size, int64_t tokens_per_block, int64_t quant_mode, const Options& options = {});

/// Reads each request's cached tokens into `compressed_kv` [tokens, lora] and `k_pe` [tokens,
/// rope].
PAGEDKV_API void load_paged_kv_cache_for_mla(const MutableTensorView& compressed_kv,
                                             const MutableTensorView& k_pe, int64_t num_contexts,
                                             int64_t max_ctx_cached_kv_len,
                                             const TensorView& cu_ctx_cached_kv_lens,
                                             const MlaCache<TensorView>& cache, int64_t layer_idx,
                                             int64_t tokens_per_block, int64_t quant_mode,
                                             const Options& options = {});

/// Lays out up-projected `k` and `v`, [tokens, heads, kv_dim], and `k_pe`, [tokens, rope_dim], at
/// the start of the dense `output` as [requests, 2, M, heads, tokens_per_block, kv_dim + rope_dim],
/// where M blocks hold `max_input_seq_len`. The last `rope_dim` of each value and the slots past a
/// request's end are not written. Blocks are in order: the block table is 0, 1, 2, ...
PAGEDKV_API void set_paged_kv_cache_for_mla(const MutableTensorView& output, const TensorView& k,
                                            const TensorView& v, const TensorView& k_pe,
                                            int64_t num_requests, const TensorView& cu_seq_lens,
                                            int64_t max_input_seq_len, int64_t num_heads,
                                            int64_t kv_dim, int64_t rope_dim,
                                            int64_t kv_cache_tokens_per_block,
                                            const Options& options = {});

/// Does what `set_paged_kv_cache_for_mla` does, with each request's cached tokens and its new ones
/// in separate tensors.
PAGEDKV_API void set_paged_kv_cache_v2_for_mla(
    const MutableTensorView& output, const TensorView& cached_k, const TensorView& cached_v,
    const TensorView& cached_k_pe, const TensorView& new_k, const TensorView& new_v,
    const TensorView& new_k_pe, int64_t num_requests, const TensorView& cu_ctx_cached_kv_lens,
    const TensorView& cu_seq_lens, int64_t max_input_seq_len, int64_t num_heads, int64_t kv_dim,
    int64_t rope_dim, int64_t kv_cache_tokens_per_block, const Options& options = {});

}  // namespace pagedkv::ops
