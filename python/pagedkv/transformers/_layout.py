"""Learns a model's layers and states by watching one short forward pass.

Configs name the same thing in many ways; the tensors that reach attention do not.
"""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, get_layer_types_and_kwargs

from pagedkv import InvalidArgument, Layer, Rope, State
from pagedkv.transformers._dispatch import Call, CausalMask, OtherMask, misuse_in, routed, serving

FORMATS = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_LAYER_TYPES = {
    "full_attention",
    "sliding_attention",
    "conv",
    "linear_attention",
    "hybrid",
    "hybrid_sliding",
    "dummy",
}
# Keywords of an attention call that are either applied or have no effect on eager attention.
_KNOWN_OPTIONS = {
    "scaling",
    "softcap",
    "s_aux",
    "sliding_window",
    "is_causal",
    "position_ids",
    "return_dict",
    "use_cache",
}

# ("conv" or "recurrent", the model's layer index, the index of the state within that layer)
StateKey = tuple[str, int, int]


@dataclass(frozen=True)
class AttentionCall:
    """One attention call of a forward pass, and so one layer of the cache."""

    module: Any
    query_heads: int
    keys: torch.Tensor  # As they would be stored: [kv_heads, tokens, dim].
    value_dim: int
    window: int | None
    latent: bool
    shares: int | None

    def layer(self, rope: Rope | None, **storage: Any) -> Layer:
        return Layer(
            query_heads=self.query_heads,
            kv_heads=self.keys.shape[0],
            head_dim=self.keys.shape[2],
            value_dim=self.value_dim,
            window=self.window,
            latent=self.latent,
            shares=self.shares,
            rope=rope,
            **storage,
        )


@dataclass(frozen=True)
class Layout:
    attention_calls: list[AttentionCall]
    states: dict[StateKey, torch.Tensor]  # An example of each, without the batch dimension.
    hidden: torch.Tensor  # An example of one token's last hidden state.
    output_type: type
    output_names: frozenset[str]  # The fields that a pass may fill.
    by_column: bool = False  # Whether results depend on the length that its cache reports.
    cut_window: int | None = None  # A window that stock's cache applies and the model's mask lacks.

    @property
    def forgets(self) -> bool:
        """Whether going back needs more than dropping tokens."""
        return bool(self.states) or any(call.window for call in self.attention_calls)

    def state_specs(self) -> list[State]:
        return [State(state.shape, state.dtype) for state in self.states.values()]


def has_plain_expansion(module: Any) -> bool:
    """Whether a latent layer's keys and values are just its latent times one matrix."""
    expansion = getattr(module, "kv_b_proj", None)
    return type(expansion) is torch.nn.Linear and expansion.bias is None


class ShiftedCache(DynamicCache):
    """A stock cache that claims to hold `shift` more columns, except to the makers of masks."""

    def __init__(self, config: Any, shift: int) -> None:
        super().__init__(config=config)
        self._shift = shift
        self.askers: set[int | None] = set()  # The layers that have asked; None is the decoder.

    def get_seq_length(self, layer_idx: int | None = None) -> int:
        self.askers.add(layer_idx)
        return self.get_query_offset(layer_idx or 0) + self._shift

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(layer_idx)


def far_column(config: Any) -> int:
    """One that is late, but within the tables that the model may have for its positions."""
    return max(min(getattr(config, "max_position_embeddings", None) or 128, 2**15) - 32, 1)


class _Watcher:
    def __init__(self, cache: ShiftedCache) -> None:
        self.attention_calls: list[AttentionCall] = []
        self.cache: Any = cache
        self.seen: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def attend(
        self,
        module: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: Any,
        options: dict[str, Any],
    ) -> torch.Tensor:
        if isinstance(mask, OtherMask):
            raise InvalidArgument("its attention is not causal")
        if not isinstance(mask, CausalMask):
            raise InvalidArgument("its attention takes a mask of its own making")
        for name, value in options.items():
            if name not in _KNOWN_OPTIONS and (torch.is_tensor(value) or value):
                raise InvalidArgument(f"its attention takes `{name}`")
        keys, value_dim, latent = k[0], v.shape[-1], False
        if has_plain_expansion(module):
            stored = self.cache.layers[module.layer_idx]
            if stored.keys.shape[1::2] == (1, module.kv_b_proj.in_features):
                keys = torch.cat([stored.keys[0], stored.values[0]], dim=-1)
                value_dim, latent = stored.keys.shape[-1], True
        shares = next((i for i, (_, a, b) in enumerate(self.seen) if a is k and b is v), None)
        self.seen.append((q, k, v))
        self.attention_calls.append(
            AttentionCall(module, q.shape[1], keys, value_dim, mask.window, latent, shares)
        )
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[-1])


def vocabulary_size(decoder: Any) -> int:
    """The rows of the embedding, of which a config may give another count."""
    return len(decoder.get_input_embeddings().weight)


def fixed_integers(bound: int, *shape: int) -> torch.Tensor:
    """They look random, are the same on every call, and leave the global random state alone."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(bound, shape, generator=generator, device="cpu")


def sample_tokens(decoder: Any, *shape: int) -> torch.Tensor:
    return fixed_integers(decoder.config.vocab_size, *shape).to(decoder.device)


def _watch(decoder: Any, position: int, shift: int) -> tuple[_Watcher, Any]:
    """Runs two tokens, both at `position`, with attention that returns zeros."""
    watcher = _Watcher(ShiftedCache(decoder.config, shift))
    try:
        with routed(decoder.config), serving(Call(owner=None), watcher):
            output = decoder(
                input_ids=sample_tokens(decoder, 1, 2),
                position_ids=torch.full((1, 2), position, device=decoder.device),
                cache=watcher.cache,
                use_cache=True,
                return_dict=True,
            )
    except (TypeError, AttributeError, ValueError) as error:
        if isinstance(error, InvalidArgument) or watcher.attention_calls or misuse_in(error):
            raise
        raise InvalidArgument("its decoder does not run on token ids and a DynamicCache") from error
    return watcher, output


def _depends_on_column(decoder: Any, watcher: _Watcher, output: Any, position: int) -> bool:
    """Many decoders ask their cache for its length, but use it only if they get no positions."""
    if not watcher.cache.askers:
        return False
    if watcher.cache.askers != {None}:
        return True
    far, far_output = _watch(decoder, position, far_column(decoder.config))
    pairs = zip(chain(*watcher.seen), chain(*far.seen), strict=True)
    same = output.last_hidden_state.equal(far_output.last_hidden_state)
    return not (same and all(near.equal(other) for near, other in pairs))


def _cut_window(watcher: _Watcher) -> int | None:
    layers = dict(enumerate(watcher.cache.layers))
    for call in watcher.attention_calls:
        layer = layers.get(getattr(call.module, "layer_idx", -1))
        window: int | None = getattr(layer, "sliding_window", None)
        if window is not None and (call.window is None or window < call.window):
            return window
    return None


def probe(decoder: Any, position: int = 0) -> Layout:
    kinds = set(get_layer_types_and_kwargs(decoder.config)[0]) - _LAYER_TYPES
    if kinds:
        raise InvalidArgument(f"it has layers of type {', '.join(sorted(kinds))}")
    watcher, output = _watch(decoder, position, 0)
    if not watcher.attention_calls:
        raise InvalidArgument("it has no layer that uses Transformers' attention interface")
    if "last_hidden_state" not in output:
        raise InvalidArgument("it has no separate decoder that returns hidden states")
    if "cache" not in output:
        raise InvalidArgument("its decoder returns no cache, and may keep a state of its own")
    states = {
        (kind, layer_index, index): state[0]
        for layer_index, layer in enumerate(watcher.cache.layers)
        for kind in ("conv", "recurrent")
        for index, state in getattr(layer, f"{kind}_states", {}).items()
        if state is not None
    }
    return Layout(
        attention_calls=watcher.attention_calls,
        states=states,
        hidden=output.last_hidden_state[0, 0],
        output_type=type(output),
        output_names=frozenset([*output, "hidden_states"]),
        by_column=_depends_on_column(decoder, watcher, output, position),
        cut_window=_cut_window(watcher),
    )
