"""Attention over keys and values that the caller owns. `pagedkv.ops` exports it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, TypeAlias, TypeVar, final, overload

from pagedkv import _core
from pagedkv._errors import InvalidArgument
from pagedkv._layers import Layer
from pagedkv._threads import operator_threads

if TYPE_CHECKING:
    from pagedkv._core import _Tensor
else:
    _Tensor = Any

_T = TypeVar("_T", bound=_Tensor)
_Indexes: TypeAlias = _Tensor | Sequence[Any]
_Scale: TypeAlias = _Tensor | SupportsFloat | None


@final
class AttentionPlan:
    """Says which keys the queries of one batch attend to. `plan_attention` makes it.

    It refers to no tensor, and layers and threads may share it. A CUDA graph that uses it must not
    run at the same time as any other work that does. Such a graph keeps the plan's memory alive.
    """

    def __init__(self, native: Any, /) -> None:
        self._native = native

    @property
    def tokens(self) -> int:
        """The number of query tokens in all of the plan's requests."""
        return int(self._native.tokens())

    def refill(
        self,
        query_starts: _Indexes,
        kv_lengths: _Indexes,
        block_tables: _Indexes,
        *,
        visible: tuple[_Indexes, _Indexes] | None = None,
    ) -> None:
        """Replaces the plan's batch with another. The arguments are those of `plan_attention`.

        The block size, `causal`, `window` and `chunk` stay. Give `visible` if, and only if, the
        plan was made with it. On a GPU the change is enqueued on torch's current stream, after
        which captured calls replay with the new batch. If that batch has more tokens or higher
        block ids than the captured tensors, those calls write nothing, and `synchronize` raises.

        Raises:
            InvalidArgument: If the plan has no `max_tokens`, or the batch exceeds that or
                `max_blocks`.
        """
        self._native.refill((query_starts, kv_lengths, block_tables, visible))


def _native(call: str, plan: AttentionPlan) -> Any:
    if not isinstance(plan, AttentionPlan):
        raise InvalidArgument(
            f"{call}: plan is {plan!r:.60}; pass what pagedkv.ops.plan_attention returns"
        )
    return plan._native


def _checked(call: str, layer: Layer) -> Layer:
    if not isinstance(layer, Layer):
        raise InvalidArgument(f"{call}: layer is {layer!r:.60}; pass a pagedkv.Layer")
    return layer


def plan_attention(
    query_starts: _Indexes,
    kv_lengths: _Indexes,
    block_tables: _Indexes,
    block_size: int,
    *,
    causal: bool = True,
    window: int | None = None,
    chunk: int | None = None,
    visible: tuple[_Indexes, _Indexes] | None = None,
    max_tokens: int | None = None,
    max_blocks: int | None = None,
) -> AttentionPlan:
    """Plans one step, for every layer that has these blocks and this mask.

    A request's queries are at the positions of its last tokens. Requests whose tables begin with
    the same blocks read those blocks once. The plan is made on the host, and serves any device. A
    table on a GPU is copied first, which waits for torch's current stream.

    Args:
        query_starts: Each request's first row of the queries, and then their total: [requests + 1].
        kv_lengths: The number of keys of each request, counting the new ones: [requests].
        block_tables: The block ids of each request, [requests, blocks]. Key i is in slot
            i % block_size of the block at index i // block_size. Entries of blocks in which no
            query sees a key are not read. A dense cache is one block for each request.
        block_size: The number of tokens in a block.
        causal: Whether a query sees no key after its own position.
        window: A query sees only keys that are fewer than this many positions away.
        chunk: Splits the positions into runs of this many. A query sees only keys of its own run.
        visible: A pair (starts, ranges) that takes the place of `causal`, `window` and `chunk`.
            Query token t sees the keys of its request in `ranges[starts[t] : starts[t + 1]]`,
            which are (start, stop) pairs in rising order.
        max_tokens: The most query tokens that a batch will have. With this and `max_blocks`, the
            plan can be refilled, which lets a CUDA graph use it.
        max_blocks: The most blocks that a batch's `kv_lengths` will cover, summed over its
            requests.
    """
    tables = query_starts, kv_lengths, block_tables, visible
    options = causal, window, chunk, max_tokens, max_blocks
    return AttentionPlan(_core.ops.plan_attention(tables, block_size, *options))


@overload
def paged_attention(
    plan: AttentionPlan,
    q: _T,
    key_cache: _Tensor,
    value_cache: _Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    kv_cache_dtype: str = "auto",
    k_scale: _Scale = None,
    v_scale: _Scale = None,
    out: _T | None = None,
    return_lse: Literal[False] = False,
) -> _T: ...
@overload
def paged_attention(
    plan: AttentionPlan,
    q: _T,
    key_cache: _Tensor,
    value_cache: _Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    kv_cache_dtype: str = "auto",
    k_scale: _Scale = None,
    v_scale: _Scale = None,
    out: _T | None = None,
    return_lse: Literal[True],
) -> tuple[_T, _T]: ...
def paged_attention(
    plan: AttentionPlan,
    q: _Tensor,
    key_cache: _Tensor,
    value_cache: _Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    kv_cache_dtype: str = "auto",
    k_scale: _Scale = None,
    v_scale: _Scale = None,
    out: Any = None,
    return_lse: bool = False,
) -> Any:
    """Computes attention over keys and values that the caller owns, without copying them.

    A query that sees no key gets zeros, and a log-sum-exp of minus infinity. Slots that no query
    sees may hold anything.

    Args:
        plan: The step's plan, from `plan_attention`.
        q: The queries, [tokens, query_heads, head_dim]. Rows past the plan's tokens are padding:
            they are left alone in `out`, and in a new result are like queries that see no key.
        key_cache: The keys, [blocks, block_size, kv_heads, head_dim] with any strides, so HND
            storage is `cache.swapaxes(1, 2)`. With one KV head that dimension may be left out. The
            x-split layout of `reshape_and_cache` works too. The dtype is float32, float16,
            bfloat16 or FP8.
        value_cache: The values, laid out likewise. For MLA, pass `key_cache[..., :value_dim]`.
        scale: Multiplies each dot product. The default is 1 / sqrt(head_dim).
        softcap: Turns each score into softcap * tanh(score / softcap).
        sink_logits: Gives each head one more logit in its softmax, unscaled and with no value. It
            is [query_heads].
        alibi_slopes: Subtracts from each score its head's slope times the distance between the
            query and the key. It is [query_heads].
        kv_cache_dtype: The name that `reshape_and_cache` was given. It is needed only for FP8 that
            is held in uint8. With "q8_0", each cache of uint8 holds rows of ggml's q8_0, at 34
            bytes for 32 channels.
        k_scale: The scale with which FP8 keys were stored. None means 1.
        v_scale: The scale with which FP8 values were stored. None means 1.
        out: Receives the result, and may be `q`. The default is a new tensor of q's dtype.
        return_lse: Also returns the natural log-sum-exp of the scores.

    Returns:
        The output, [tokens, query_heads, value_dim]. With `return_lse`, a pair of that and the
        log-sum-exp, [tokens, query_heads] of float32.
    """
    stored = key_cache, value_cache, kv_cache_dtype, k_scale, v_scale
    options = scale, softcap, sink_logits, alibi_slopes, out, return_lse
    native = _native("paged_attention", plan)
    return _core.ops.paged_attention(operator_threads(), native, q, *stored, options)


def packed_bytes(layer: Layer, block_size: int) -> int:
    """Returns the bytes in one packed block of `layer`. They are proportional to `block_size`.

    The packed form is for engines that let pagedkv choose the layout inside a block. It is the
    fastest layout, and has every format. Whole blocks may be copied, but their bytes mean nothing
    to another kind of device, instruction set or release. The layer must have no `rope`: the
    caller rotates queries and keys.
    """
    return int(_core.ops.packed_bytes(_checked("packed_bytes", layer), block_size))


def write_packed(
    layer: Layer, k: _Tensor, v: _Tensor | None, pool: _Tensor, slot_mapping: _Indexes
) -> None:
    """Stores tokens in packed blocks.

    Args:
        layer: The layer that the pool belongs to.
        k: The keys, [tokens, kv_heads, head_dim]. Rows past the last slot are ignored.
        v: The values, [tokens, kv_heads, value_dim], or None for a latent layer.
        pool: The blocks, [blocks, packed_bytes] of uint8. Each is dense, and aligned to 4 bytes.
        slot_mapping: The slot of each token: block * block_size + offset. A negative one skips it.
    """
    layer = _checked("write_packed", layer)
    _core.ops.write_packed(operator_threads(), layer, k, v, pool, slot_mapping)


@overload
def packed_attention(
    plan: AttentionPlan,
    layer: Layer,
    q: _T,
    pool: _Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    out: _T | None = None,
    return_lse: Literal[False] = False,
) -> _T: ...
@overload
def packed_attention(
    plan: AttentionPlan,
    layer: Layer,
    q: _T,
    pool: _Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    out: _T | None = None,
    return_lse: Literal[True],
) -> tuple[_T, _T]: ...
def packed_attention(
    plan: AttentionPlan,
    layer: Layer,
    q: _Tensor,
    pool: _Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    out: Any = None,
    return_lse: bool = False,
) -> Any:
    """Does what `paged_attention` does, over the blocks that `write_packed` has filled.

    `layer` and `pool` are those that `write_packed` was given, and the other arguments are those
    of `paged_attention`. If the layer has a `window` or a `chunk`, the plan must have the same.
    """
    described = _native("packed_attention", plan), _checked("packed_attention", layer)
    options = scale, softcap, sink_logits, alibi_slopes, out, return_lse
    return _core.ops.packed_attention(operator_threads(), *described, q, pool, options)
