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
    """What the queries of one batch attend to. `plan_attention` makes it.

    It keeps no tensor, and layers and threads may share it. A CUDA graph that uses it must not
    run at the same time as any other work that does. Such a graph keeps the plan's memory alive.
    """

    def __init__(self, native: Any, /) -> None:
        self._native = native

    @property
    def tokens(self) -> int:
        """The queries of all requests."""
        return int(self._native.tokens())

    def refill(
        self,
        query_starts: _Indexes,
        kv_lengths: _Indexes,
        block_tables: _Indexes,
        *,
        visible: tuple[_Indexes, _Indexes] | None = None,
    ) -> None:
        """Makes this the plan of another batch. It must have been made with `max_tokens`.

        The block size and the rule of visibility stay. On a GPU the change is enqueued on torch's
        current stream, after which captured calls replay with the new batch. If that has more
        tokens or higher blocks than their tensors, they write nothing, and `synchronize` says so.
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

    A request's queries stand at the positions of its last tokens. Requests whose tables begin
    alike read those blocks once. The plan is made on the host, and serves any device. A tensor on
    a GPU is copied first, which waits for torch's current stream.

    Args:
        query_starts: [requests + 1]: where each request's rows of q begin, and their total.
        kv_lengths: [requests]: the keys of each, the new ones among them.
        block_tables: [requests, blocks]. Key i lies in slot i % block_size of the block at
            i // block_size. Entries of blocks in which no query sees a key are not read. A dense
            cache is one block for each request.
        causal: A query sees no later key.
        window: It sees only keys that are fewer positions away than this.
        chunk: It sees only its own run of this many positions.
        visible: (starts, ranges), in place of the three above. Query token t sees the keys of its
            request in ranges[starts[t] : starts[t + 1]], which are rising [start, stop) pairs.
        max_tokens, max_blocks: With both, the plan can be refilled, and so be used in a CUDA graph.
            They are the most queries of a batch, and the most blocks that its `kv_lengths` cover,
            over all requests.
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
    """Attends over the caches in place, and returns [tokens, query_heads, value_dim].

    A query that sees no key gets zeros, and a log-sum-exp of minus infinity. Slots that no query
    sees may hold anything.

    Args:
        q: [tokens, query_heads, head_dim]. Rows past the plan's tokens are padding: they are left
            alone in `out`, and in a new result are like queries that see no key.
        key_cache, value_cache: [blocks, block_size, kv_heads, dim] with any strides, so HND
            storage is `cache.swapaxes(1, 2)` and an MLA value is `key_cache[..., :value_dim]`.
            With one KV head they may lack that dimension. Or they are in the x-split layout of
            `reshape_and_cache`. They hold float32, float16, bfloat16 or FP8.
        scale: Multiplies q.k; 1 / sqrt(head_dim) by default.
        softcap: Scores become softcap * tanh(score / softcap).
        sink_logits: [query_heads]: one more logit for each head, unscaled and with no value.
        alibi_slopes: [query_heads]: a score then loses slope * the distance to its key.
        kv_cache_dtype, k_scale, v_scale: As they were given to `reshape_and_cache`. The name is
            needed only for FP8 that is held in uint8. With "q8_0", each cache of uint8 holds rows
            of ggml's q8_0, at 34 bytes for 32 channels.
        out: Receives the result, and may be `q`. By default a new tensor of q's type.
        return_lse: Also returns the natural log-sum-exp, [tokens, query_heads] of float32.
    """
    stored = key_cache, value_cache, kv_cache_dtype, k_scale, v_scale
    options = scale, softcap, sink_logits, alibi_slopes, out, return_lse
    native = _native("paged_attention", plan)
    return _core.ops.paged_attention(operator_threads(), native, q, *stored, options)


def packed_bytes(layer: Layer, block_size: int) -> int:
    """The size of a packed block of one layer. It is proportional to `block_size`.

    The packed form is for engines that let pagedkv choose what a block holds. It has the fastest
    layout and every format. Whole blocks may be copied, but their bytes mean nothing to another
    kind of device, instruction set or release. The layer has no `rope`, since the caller rotates q
    and k.
    """
    return int(_core.ops.packed_bytes(_checked("packed_bytes", layer), block_size))


def write_packed(
    layer: Layer, k: _Tensor, v: _Tensor | None, pool: _Tensor, slot_mapping: _Indexes
) -> None:
    """Stores tokens in packed blocks.

    Args:
        k, v: [tokens, kv_heads, dim]. Rows past the last slot are ignored. A latent layer has no v.
        pool: [blocks, packed_bytes] of uint8. Each block is dense, and aligned to 4 bytes.
        slot_mapping: block * block_size + offset for each token; a negative slot skips it.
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
    """`paged_attention` over what `write_packed` has stored for that layer.

    If the layer has a `window` or a `chunk`, the plan must have the same.
    """
    described = _native("packed_attention", plan), _checked("packed_attention", layer)
    options = scale, softcap, sink_logits, alibi_slopes, out, return_lse
    return _core.ops.packed_attention(operator_threads(), *described, q, pool, options)
