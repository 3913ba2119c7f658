"""Importing this registers `torch.ops.pagedkv.*`, and lets `torch.compile` trace a `Step`.

The operators are those of `pagedkv.ops`, on the CPU and CUDA, with tensors for indexes and scales.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pagedkv import _torch_attention, _traced_step, ops

__all__: list[str] = []

_SCATTER = (
    "(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping,"
    " str kv_cache_dtype='auto', Tensor? k_scale=None, Tensor? v_scale=None) -> ()"
)
_GATHER = (
    "(Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens, Tensor{} key,"
    " Tensor{} value, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False,"
    " str cache_mode='Norm')"
)
_MLA_CACHE = (
    "Tensor kv_cache_block_offsets, Tensor{}[] primary_pools, Tensor{}[] secondary_pools,"
    " Tensor host_kv_cache_pool_mapping, Tensor? kv_scale_orig_quant, Tensor? kv_scale_quant_orig,"
    " SymInt layer_idx"
)
_MLA_SIZES = (
    "Tensor cu_seq_lens, SymInt max_input_seq_len, SymInt num_heads, SymInt kv_dim,"
    " SymInt rope_dim, SymInt kv_cache_tokens_per_block) -> Tensor"
)

_library = torch.library.Library("pagedkv", "DEF")  # type: ignore[no-untyped-call]


def _no_result(*args: Any, **kwargs: Any) -> None:
    return None


def _register(
    run: Callable[..., Any],
    schema: str,
    fake: Callable[..., Any] = _no_result,
    *,
    replayable: bool = True,
    overload: str | None = None,
) -> None:
    # This costs a sixth as much for each call as torch.library.custom_op.
    name = run.__name__ if overload is None else f"{run.__name__}.{overload}"
    tags = () if replayable else (torch.Tag.cudagraph_unsafe,)
    _library.define(name + schema, tags=tags)  # type: ignore[no-untyped-call]
    for device in "CPU", "CUDA":
        _library.impl(name, run, device)  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"pagedkv::{name}", fake, lib=_library)


def _fake_reconstruct(
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    def result(cache: Tensor, dim: int) -> Tensor:
        dtype = out_dtype or (cache.dtype if kv_cache_dtype == "auto" else torch.float32)
        return cache.new_empty((slot_mapping.shape[0], cache.shape[1], dim), dtype=dtype)

    key_dim = key_cache.shape[2] * key_cache.shape[4]
    return result(key_cache, key_dim), result(value_cache, value_cache.shape[2])


def _fake_gather(*args: Any) -> tuple[Tensor, Tensor]:
    key, value = args[4:6]
    return key.new_empty(key.shape), value.new_empty(value.shape)


def _fake_load(out_dtype: torch.dtype, *args: Any) -> tuple[Tensor, Tensor]:
    pool, lora_size, rope_size = args[4][0], args[10], args[11]
    rows = torch.library.get_ctx().new_dynamic_size()
    return (
        pool.new_empty((rows, lora_size), dtype=out_dtype),
        pool.new_empty((rows, rope_size), dtype=out_dtype),
    )


def _fake_set(output: Tensor, *args: Any) -> Tensor:
    requests = next(argument for argument in args if not isinstance(argument, Tensor))
    longest, block_size = args[-5], args[-1]
    blocks = (longest + block_size - 1) // block_size
    return output.new_empty((requests, 2, blocks), dtype=torch.int32)


_register(ops.reshape_and_cache, _SCATTER)
_register(ops.reshape_and_cache_flash, _SCATTER)
_register(
    ops.concat_and_cache_mla,
    "(Tensor kv_c, Tensor k_pe, Tensor(a!) kv_cache, Tensor slot_mapping,"
    " str kv_cache_dtype='auto', Tensor? scale=None) -> ()",
)
_register(
    ops.reconstruct_from_cache,
    "(Tensor key_cache, Tensor value_cache, Tensor slot_mapping, str kv_cache_dtype='auto',"
    " Tensor? k_scale=None, Tensor? v_scale=None, ScalarType? out_dtype=None) -> (Tensor, Tensor)",
    _fake_reconstruct,
)
_register(
    ops.copy_blocks,
    "(Tensor(a!)[] key_caches, Tensor(b!)[] value_caches, Tensor block_mapping) -> ()",
)
_register(ops.swap_blocks, "(Tensor src, Tensor(a!) dst, Tensor block_mapping) -> ()")
_register(
    ops.swap_blocks,
    "(Tensor src, Tensor(a!) dst, SymInt block_size_in_bytes, Tensor block_mapping) -> ()",
    overload="sized",
)
_register(ops.gather_pa_kv_cache, _GATHER.format("(a!)", "(b!)") + " -> ()")
_register(
    ops.gather_pa_kv_cache_functional, _GATHER.format("", "") + " -> (Tensor, Tensor)", _fake_gather
)
_register(
    ops.append_paged_kv_cache_for_mla,
    "(Tensor compressed_kv, Tensor k_pe, SymInt num_contexts, Tensor cu_ctx_cached_kv_lens,"
    f" Tensor cu_seq_lens, SymInt max_input_uncached_seq_len, {_MLA_CACHE.format('(a!)', '(b!)')},"
    " SymInt head_size, SymInt tokens_per_block, int quant_mode=0) -> ()",
)
_register(
    ops.load_paged_kv_cache_for_mla,
    "(ScalarType out_dtype, SymInt num_contexts, SymInt max_ctx_cached_kv_len,"
    f" Tensor cu_ctx_cached_kv_lens, {_MLA_CACHE.format('', '')}, SymInt lora_size,"
    " SymInt rope_size, SymInt tokens_per_block, int quant_mode=0) -> (Tensor, Tensor)",
    _fake_load,
    replayable=False,
)
_register(
    ops.set_paged_kv_cache_for_mla,
    f"(Tensor(a!) output, Tensor k, Tensor v, Tensor k_pe, SymInt num_requests, {_MLA_SIZES}",
    _fake_set,
)
_register(
    ops.set_paged_kv_cache_v2_for_mla,
    "(Tensor(a!) output, Tensor cached_k, Tensor cached_v, Tensor cached_k_pe, Tensor new_k,"
    " Tensor new_v, Tensor new_k_pe, SymInt num_requests, Tensor cu_ctx_cached_kv_lens,"
    f" {_MLA_SIZES}",
    _fake_set,
)

_register(_torch_attention.plan_attention, *_torch_attention.PLAN, replayable=False)
_register(_torch_attention.paged_attention, *_torch_attention.ATTEND, replayable=False)

for _run, _schema in _traced_step.OPERATORS.items():
    _register(_run, _schema, replayable=False)
_traced_step.install()
