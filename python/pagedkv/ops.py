"""Stateless operators on paged tensors that the caller owns.

They have the names and the argument order of vLLM, Ascend and TensorRT-LLM. Tensors are any that
support DLPack, and are never copied; indexes and lengths are int32 or int64 tensors, or lists. FP8
is stored in uint8 or in the matching float8 type. Bad input raises InvalidArgument before anything
is written. Calls may overlap unless one writes what another reads or writes.

A call runs where its data lies. On a GPU it only enqueues, on torch's current stream or without
torch on the default one. Indexes, lengths and scales may then be on the host or on that GPU, where
they are checked as the work runs: see `synchronize`.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, SupportsFloat, TypeAlias, TypeVar, overload

import numpy as np

from pagedkv import _core
from pagedkv._attention import (
    AttentionPlan,
    packed_attention,
    packed_bytes,
    paged_attention,
    plan_attention,
    write_packed,
)
from pagedkv._cuda import gpu_of, hold_if_pinned
from pagedkv._errors import InvalidArgument
from pagedkv._layers import _dtype_name, _is_torch
from pagedkv._threads import operator_threads as _threads

if TYPE_CHECKING:
    from pagedkv._core import _Tensor
else:
    _Tensor = Any

__all__ = [
    "AttentionPlan",
    "append_paged_kv_cache_for_mla",
    "concat_and_cache_mla",
    "copy_blocks",
    "gather_pa_kv_cache",
    "gather_pa_kv_cache_functional",
    "load_paged_kv_cache_for_mla",
    "packed_attention",
    "packed_bytes",
    "paged_attention",
    "plan_attention",
    "reconstruct_from_cache",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "set_paged_kv_cache_for_mla",
    "set_paged_kv_cache_v2_for_mla",
    "swap_blocks",
    "synchronize",
    "write_packed",
]

_T = TypeVar("_T", bound=_Tensor)
_Indexes: TypeAlias = _Tensor | Sequence[Any]
_Scale: TypeAlias = _Tensor | SupportsFloat | None


def synchronize(device: Any) -> None:
    """Waits for the operators' stream on `device`, such as "cuda:0". On "cpu" it does nothing.

    Raises:
        InvalidArgument: If an operator has met a bad index, length or scale on that GPU since the
            last report. The message names the operator, the argument and the index. That operator
            skipped what the bad value would have moved. A later operator that finds such a fault
            waiting raises it too, and enqueues nothing.
    """
    if (gpu := gpu_of(device)) is not None:
        _core.ops.synchronize(gpu)
    elif str(device) != "cpu":
        raise InvalidArgument(f'synchronize: device is {device!r:.60}; pass "cpu" or "cuda:N"')


def reshape_and_cache(
    key: _Tensor,
    value: _Tensor,
    key_cache: _Tensor,
    value_cache: _Tensor,
    slot_mapping: _Indexes,
    kv_cache_dtype: str = "auto",
    k_scale: _Scale = None,
    v_scale: _Scale = None,
) -> None:
    """Scatters tokens to their slots in caches of vLLM's x-split layout.

    Args:
        key: The keys, [tokens, heads, dim]. Rows past the last slot are ignored.
        value: The values, [tokens, heads, dim].
        key_cache: The cache of keys, [blocks, heads, dim / x, block_size, x].
        value_cache: The cache of values, [blocks, heads, dim, block_size].
        slot_mapping: The slot of each token: block * block_size + offset. A negative one skips it.
        kv_cache_dtype: "auto" copies the bits. "fp8" or "fp8_e4m3", and "fp8_e5m2", store each
            number divided by its scale, as FP8.
        k_scale: The scale of FP8 keys: a number, or a float32 tensor of one value or of one for
            each head. None means 1.
        v_scale: The scale of FP8 values, in the same forms.
    """
    tensors = key, value, key_cache, value_cache, slot_mapping
    _core.ops.scatter(_threads(), False, *tensors, kv_cache_dtype, k_scale, v_scale)


def reshape_and_cache_flash(
    key: _Tensor,
    value: _Tensor,
    key_cache: _Tensor,
    value_cache: _Tensor,
    slot_mapping: _Indexes,
    kv_cache_dtype: str = "auto",
    k_scale: _Scale = None,
    v_scale: _Scale = None,
) -> None:
    """Does what `reshape_and_cache` does, for caches of shape [blocks, block_size, heads, dim].

    Strides are followed, so pass HND storage as `cache.swapaxes(1, 2)`.
    """
    tensors = key, value, key_cache, value_cache, slot_mapping
    _core.ops.scatter(_threads(), True, *tensors, kv_cache_dtype, k_scale, v_scale)


def concat_and_cache_mla(
    kv_c: _Tensor,
    k_pe: _Tensor,
    kv_cache: _Tensor,
    slot_mapping: _Indexes,
    kv_cache_dtype: str = "auto",
    scale: _Scale = None,
) -> None:
    """Stores each token's `kv_c` and then its `k_pe` in its slot of vLLM's latent cache.

    Args:
        kv_c: The compressed latents, [tokens, lora]. Rows past the last slot are ignored.
        k_pe: The rotated part of the keys, [tokens, rope].
        kv_cache: The cache, [blocks, block_size, lora + rope].
        slot_mapping: The slot of each token, as for `reshape_and_cache`.
        kv_cache_dtype: How the numbers are stored, as for `reshape_and_cache`.
        scale: The FP8 scale of both parts: a number, or a float32 tensor of one value. None
            means 1.
    """
    _core.ops.concat_mla(_threads(), kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale)


def reconstruct_from_cache(
    key_cache: _T,
    value_cache: _Tensor,
    slot_mapping: _Indexes,
    kv_cache_dtype: str = "auto",
    k_scale: _Scale = None,
    v_scale: _Scale = None,
    out_dtype: Any = None,
) -> tuple[_T, _T]:
    """Reads slots back into new (keys, values), each [slots, heads, dim].

    It is the inverse of `reshape_and_cache`, and has its arguments. A negative slot gives zeros.
    FP8 is multiplied by its scale, and comes back as `out_dtype`, float32 by default.
    """
    tensors = key_cache, value_cache, slot_mapping
    result: tuple[_T, _T] = _core.ops.reconstruct(
        _threads(), *tensors, kv_cache_dtype, k_scale, v_scale, _dtype_name(out_dtype)
    )
    return result


@overload
def copy_blocks(
    key_caches: Iterable[_Tensor], value_caches: Iterable[_Tensor], block_mapping: _Indexes
) -> None: ...
@overload
def copy_blocks(caches: Iterable[_Tensor], block_mapping: _Indexes, /) -> None: ...
def copy_blocks(key_caches: Any, value_caches: Any, block_mapping: Any = None) -> None:
    """Copies block `src` to block `dst` within each cache, for each pair of `block_mapping`.

    Caches are [blocks, ...] with dense blocks of any size. The mapping is [pairs, 2] or flat, and
    no destination may be in another pair. For MLA, whose layers have one cache each, `value_caches`
    is empty. `copy_blocks(caches, block_mapping)` takes one list of any caches, such as TVM's keys
    and values in turn.
    """
    if block_mapping is None:
        _core.ops.copy_listed_blocks(_threads(), key_caches, value_caches)
    else:
        _core.ops.copy_blocks(_threads(), key_caches, value_caches, block_mapping)


@overload
def swap_blocks(src: _Tensor, dst: _Tensor, block_mapping: _Indexes) -> None: ...
@overload
def swap_blocks(
    src: _Tensor, dst: _Tensor, block_size_in_bytes: int, block_mapping: _Indexes
) -> None: ...
def swap_blocks(  # type: ignore[misc]  # The third argument has a name of its own in each form.
    src: _Tensor, dst: _Tensor, block_size_in_bytes: Any = None, block_mapping: Any = None
) -> None:
    """Copies dense blocks one way: `dst[d] = src[s]` for each pair (s, d) of `block_mapping`.

    `swap_blocks(src, dst, block_mapping)` takes tensors of [blocks, ...] and of one type. With
    `block_size_in_bytes`, block i starts i times that far into a tensor's memory, whatever its
    type, its shape and the order of its dimensions. Each tensor is then dense, or has dense blocks
    that start that far apart; the padding between those is not copied.

    One side may be on the host and the other on a GPU. Pinned host memory is then used in stream
    order, after the call has returned. Between torch tensors it is kept alive for that long.
    """
    if block_mapping is None:
        block_size_in_bytes, block_mapping = None, block_size_in_bytes
    _core.ops.swap_blocks(_threads(), src, dst, block_size_in_bytes, block_mapping)
    hold_if_pinned(src, dst)
    hold_if_pinned(dst, src)


def gather_pa_kv_cache(
    key_cache: _Tensor,
    value_cache: _Tensor,
    block_tables: _Indexes,
    seq_lens: _Indexes,
    key: _Tensor,
    value: _Tensor,
    seq_offset: _Indexes | None = None,
    is_seq_lens_cumsum: bool = False,
    cache_mode: str = "Norm",
) -> None:
    """Copies each sequence's tokens into `key` and `value`, one sequence after another.

    It stops where the outputs end, and leaves spare rows alone.

    Args:
        key_cache: The cache of keys, [blocks, block_size, heads, dim], of any type and strides.
        value_cache: The cache of values, laid out likewise.
        block_tables: The block ids of each sequence, [sequences, max_blocks]. A block that is not
            in the table or not in the cache gives zeros.
        seq_lens: The number of tokens to copy from each sequence, [sequences].
        key: Receives the keys, [tokens, heads, dim].
        value: Receives the values, [tokens, heads, dim].
        seq_offset: The tokens to skip in each sequence, rounded down to whole blocks.
        is_seq_lens_cumsum: Whether `seq_lens` holds running totals from 0, [sequences + 1].
        cache_mode: "Norm" is the layout above. With "PA_NZ", caches are [blocks, heads * dim / E,
            block_size, E], where E elements make 32 bytes, and outputs may also be
            [tokens, heads * dim].
    """
    tensors = key_cache, value_cache, block_tables, seq_lens, key, value, seq_offset
    _core.ops.gather(_threads(), *tensors, is_seq_lens_cumsum, cache_mode)


def _clone(tensor: Any, name: str) -> Any:
    clone = _core.ops.empty_like(tensor, name)
    if isinstance(clone, np.ndarray):
        clone[...] = np.from_dlpack(tensor)
        return clone
    return clone.copy_(tensor if _is_torch(tensor) else sys.modules["torch"].from_dlpack(tensor))


def gather_pa_kv_cache_functional(
    key_cache: _Tensor,
    value_cache: _Tensor,
    block_tables: _Indexes,
    seq_lens: _Indexes,
    key: _T,
    value: _T,
    seq_offset: _Indexes | None = None,
    is_seq_lens_cumsum: bool = False,
    cache_mode: str = "Norm",
) -> tuple[_T, _T]:
    """Does what `gather_pa_kv_cache` does, into new copies of `key` and `value` that it returns."""
    key, value = _clone(key, "key"), _clone(value, "value")
    tensors = key_cache, value_cache, block_tables, seq_lens, key, value, seq_offset
    gather_pa_kv_cache(*tensors, is_seq_lens_cumsum, cache_mode)
    return key, value


def append_paged_kv_cache_for_mla(
    compressed_kv: _Tensor,
    k_pe: _Tensor,
    num_contexts: int,
    cu_ctx_cached_kv_lens: _Indexes,
    cu_seq_lens: _Indexes,
    max_input_uncached_seq_len: int,
    kv_cache_block_offsets: _Tensor,
    primary_pools: Iterable[_Tensor],
    secondary_pools: Iterable[_Tensor | None] | None,
    host_kv_cache_pool_mapping: _Indexes,
    kv_scale_orig_quant: _Scale,
    kv_scale_quant_orig: _Scale,
    layer_idx: int,
    head_size: int,
    tokens_per_block: int,
    quant_mode: int = 0,
) -> None:
    """Stores each request's new latent tokens after its cached ones, in TensorRT-LLM's pools.

    Args:
        compressed_kv: The compressed latents, [new tokens, lora].
        k_pe: The rotated part of the keys, [new tokens, rope].
        num_contexts: The number of requests.
        cu_ctx_cached_kv_lens: The running totals of the requests' cached tokens, from 0.
        cu_seq_lens: The running totals of their cached and new tokens together, from 0.
        max_input_uncached_seq_len: The most new tokens that a request has.
        kv_cache_block_offsets: The block tables, [pools, sequences, 2, max_blocks] of int32. The
            low 31 bits of an entry, plus the layer's index in its pool, count blocks of
            [tokens_per_block, head_size]. A negative entry is in the secondary pool.
        primary_pools: One dense tensor of any shape for each pool.
        secondary_pools: One more tensor for each pool. The list may be empty, and so may a pool.
        host_kv_cache_pool_mapping: Each layer's pool and its index in that pool, [layers, 2].
        kv_scale_orig_quant: Multiplies what is appended as FP8.
        kv_scale_quant_orig: Multiplies what is loaded from FP8.
        layer_idx: The layer's row of `host_kv_cache_pool_mapping`.
        head_size: The channels of a stored token, lora + rope.
        tokens_per_block: The number of tokens in a block.
        quant_mode: TensorRT-LLM's flags. With 128 set, the pools are E4M3.
    """
    batch = num_contexts, cu_ctx_cached_kv_lens, cu_seq_lens, max_input_uncached_seq_len
    pools = kv_cache_block_offsets, primary_pools, secondary_pools, host_kv_cache_pool_mapping
    cache = *pools, kv_scale_orig_quant, kv_scale_quant_orig
    layer = layer_idx, head_size, tokens_per_block, quant_mode
    _core.ops.append_mla(_threads(), compressed_kv, k_pe, *batch, cache, *layer)


def load_paged_kv_cache_for_mla(
    out_dtype: Any,
    num_contexts: int,
    max_ctx_cached_kv_len: int,
    cu_ctx_cached_kv_lens: _Indexes,
    kv_cache_block_offsets: _T,
    primary_pools: Iterable[_Tensor],
    secondary_pools: Iterable[_Tensor | None] | None,
    host_kv_cache_pool_mapping: _Indexes,
    kv_scale_orig_quant: _Scale,
    kv_scale_quant_orig: _Scale,
    layer_idx: int,
    lora_size: int,
    rope_size: int,
    tokens_per_block: int,
    quant_mode: int = 0,
) -> tuple[_T, _T]:
    """Returns each request's cached tokens, as new [tokens, lora_size] and [tokens, rope_size].

    `out_dtype` is float32, float16 or bfloat16; without FP8, it must be that of the pools.
    `max_ctx_cached_kv_len` is the most cached tokens that a request has. The other arguments are
    those of `append_paged_kv_cache_for_mla`. Lengths on a GPU make the call wait for its stream,
    since they decide the size of the result.
    """
    batch = num_contexts, max_ctx_cached_kv_len, cu_ctx_cached_kv_lens
    pools = kv_cache_block_offsets, primary_pools, secondary_pools, host_kv_cache_pool_mapping
    cache = *pools, kv_scale_orig_quant, kv_scale_quant_orig
    layer = layer_idx, lora_size, rope_size, tokens_per_block, quant_mode
    result: tuple[_T, _T] = _core.ops.load_mla(
        _threads(), _dtype_name(out_dtype), *batch, cache, *layer
    )
    return result


def set_paged_kv_cache_for_mla(
    output: _T,
    k: _Tensor,
    v: _Tensor,
    k_pe: _Tensor,
    num_requests: int,
    cu_seq_lens: _Indexes,
    max_input_seq_len: int,
    num_heads: int,
    kv_dim: int,
    rope_dim: int,
    kv_cache_tokens_per_block: int,
) -> _T:
    """Lays out up-projected keys and values for a paged kernel, and returns their block table.

    Args:
        output: A dense tensor that is filled from its start as [requests, 2, M, num_heads,
            tokens_per_block, kv_dim + rope_dim], where M blocks hold `max_input_seq_len`. The last
            `rope_dim` channels of each value, and the slots past a request's end, are not written.
        k: The keys without their rotated part, [tokens, num_heads, kv_dim].
        v: The values, [tokens, num_heads, kv_dim].
        k_pe: The rotated part of the keys, [tokens, rope_dim], which all heads share.
        num_requests: The number of requests.
        cu_seq_lens: The running totals of the requests' tokens, from 0.
        max_input_seq_len: The most tokens that a request has.
        num_heads: The number of heads.
        kv_dim: The channels of one head of `k` or `v`.
        rope_dim: The channels of `k_pe`.
        kv_cache_tokens_per_block: The number of tokens in a block.

    Returns:
        The block table, [requests, 2, M] of int32.
    """
    sizes = max_input_seq_len, num_heads, kv_dim, rope_dim, kv_cache_tokens_per_block
    table: _T = _core.ops.set_mla(_threads(), output, k, v, k_pe, num_requests, cu_seq_lens, sizes)
    return table


def set_paged_kv_cache_v2_for_mla(
    output: _T,
    cached_k: _Tensor,
    cached_v: _Tensor,
    cached_k_pe: _Tensor,
    new_k: _Tensor,
    new_v: _Tensor,
    new_k_pe: _Tensor,
    num_requests: int,
    cu_ctx_cached_kv_lens: _Indexes,
    cu_seq_lens: _Indexes,
    max_input_seq_len: int,
    num_heads: int,
    kv_dim: int,
    rope_dim: int,
    kv_cache_tokens_per_block: int,
) -> _T:
    """Does what `set_paged_kv_cache_for_mla` does, with cached and new tokens in separate tensors.

    `cu_ctx_cached_kv_lens` has the running totals of the cached tokens, and `cu_seq_lens` those of
    the cached and new tokens together.
    """
    tokens = cached_k, cached_v, cached_k_pe, new_k, new_v, new_k_pe
    batch = num_requests, cu_ctx_cached_kv_lens, cu_seq_lens
    sizes = max_input_seq_len, num_heads, kv_dim, rope_dim, kv_cache_tokens_per_block
    table: _T = _core.ops.set_mla_v2(_threads(), output, *tokens, *batch, sizes)
    return table
