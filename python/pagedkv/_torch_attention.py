"""`plan_attention` and `paged_attention` as torch operators, which pass only tensors and numbers.

So a plan is a tensor on the host that holds the arguments that it was made from. Unlike a handle,
it stays right however a compiler copies or reuses it. The plans themselves are remembered by those
bytes.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagedkv import ops
from pagedkv._errors import InvalidArgument

# The tensor holds how many of its words are used, the block size and the three options, the shape
# of each array, and the arrays. Its own size must follow from shapes alone, so zeros fill the rest.
_OPTIONS = 5
_RANKS = {
    "query_starts": 1,
    "kv_lengths": 1,
    "block_tables": 2,
    "visible_starts": 1,
    "visible_ranges": 2,
}
_HEADER = _OPTIONS + sum(_RANKS.values())
_PLANS_KEPT = 8  # A model has a plan for each kind of layer.


@functools.lru_cache(maxsize=_PLANS_KEPT)
def _plan_of(encoded: bytes) -> ops.AttentionPlan:
    words = np.frombuffer(encoded, np.int64)
    _, block_size, causal, window, chunk, *sizes = words[:_HEADER].tolist()
    arrays, start = [], _HEADER
    for rank in _RANKS.values():
        shape, sizes = sizes[:rank], sizes[rank:]
        arrays.append(words[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    starts, lengths, tables, visible_starts, visible_ranges = arrays
    return ops.plan_attention(
        starts,
        lengths,
        tables,
        block_size,
        causal=bool(causal),
        window=window or None,
        chunk=chunk or None,
        visible=(visible_starts, visible_ranges) if len(visible_starts) else None,
    )


def plan_attention(
    query_starts: Tensor,
    kv_lengths: Tensor,
    block_tables: Tensor,
    block_size: int,
    causal: bool = True,
    window: int | None = None,
    chunk: int | None = None,
    visible_starts: Tensor | None = None,
    visible_ranges: Tensor | None = None,
) -> Tensor:
    query_starts, kv_lengths, block_tables = (
        query_starts.cpu(),
        kv_lengths.cpu(),
        block_tables.cpu(),
    )
    visible_starts, visible_ranges = (
        each if each is None else each.cpu() for each in (visible_starts, visible_ranges)
    )
    arrays = query_starts, kv_lengths, block_tables, visible_starts, visible_ranges
    visible: Any = None if visible_starts is None and visible_ranges is None else arrays[3:]
    # This checks the arguments as they were given, which the encoding could hide a fault of.
    ops.plan_attention(
        *arrays[:3], block_size, causal=causal, window=window, chunk=chunk, visible=visible
    )
    plan = _empty_plan(*arrays).zero_()
    # Engines pad their tables to the longest context that they allow, and every layer reads this.
    width = -(-max(kv_lengths.tolist(), default=0) // block_size)
    arrays = query_starts, kv_lengths, block_tables[..., :width], visible_starts, visible_ranges
    header = [0, block_size, causal, window or 0, chunk or 0]
    for array, rank in zip(arrays, _RANKS.values(), strict=True):
        header += (*(() if array is None else array.shape), 0, 0)[:rank]
    words = np.concatenate(
        [header, *(each.numpy().ravel() for each in arrays if each is not None)],
        dtype=np.int64,
        casting="unsafe",
    )
    words[0] = len(words)
    plan.numpy()[: len(words)] = words
    return plan


def _empty_plan(*args: Any) -> Tensor:
    size = _HEADER + sum(each.numel() for each in args if isinstance(each, Tensor))
    result: Tensor = args[0].new_empty(size, dtype=torch.int64, device="cpu")
    return result


def paged_attention(
    plan: Tensor,
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    try:
        words = plan.numpy()
        native = _plan_of(words[: words[0]].tobytes())
    except (IndexError, TypeError, ValueError) as error:
        raise InvalidArgument(
            "paged_attention: pass plan as torch.ops.pagedkv.plan_attention returned it"
        ) from error
    return ops.paged_attention(
        native,
        q,
        key_cache,
        value_cache,
        scale=scale,
        softcap=softcap,
        sink_logits=sink_logits,
        alibi_slopes=alibi_slopes,
        kv_cache_dtype=kv_cache_dtype,
        k_scale=k_scale,
        v_scale=v_scale,
        return_lse=True,
    )


def _fake_attention(
    plan: Tensor,
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    kv_cache_dtype: str = "auto",
    *args: Any,
) -> tuple[Tensor, Tensor]:
    x_split = key_cache.dim() == 5
    rows = q.shape[:2]
    value_dim = value_cache.shape[2 if x_split else -1]
    if kv_cache_dtype == "q8_0" and value_cache.dtype == torch.uint8:
        value_dim = value_dim // 34 * 32
    return q.new_empty((*rows, value_dim)), q.new_empty(rows, dtype=torch.float32)


#: The schema and the fake implementation of each.
PLAN = (
    "(Tensor query_starts, Tensor kv_lengths, Tensor block_tables, SymInt block_size,"
    " bool causal=True, SymInt? window=None, SymInt? chunk=None, Tensor? visible_starts=None,"
    " Tensor? visible_ranges=None) -> Tensor",
    _empty_plan,
)
ATTEND = (
    "(Tensor plan, Tensor q, Tensor key_cache, Tensor value_cache, float? scale=None,"
    " float? softcap=None, Tensor? sink_logits=None, Tensor? alibi_slopes=None,"
    " str kv_cache_dtype='auto', Tensor? k_scale=None, Tensor? v_scale=None) -> (Tensor, Tensor)",
    _fake_attention,
)
