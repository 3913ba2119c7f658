"""Learns a model's layout by watching short forward passes.

Configs name the same thing in many ways; the tensors that reach attention do not.
"""

from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache, get_layer_types_and_kwargs

from pagedkv import InvalidArgument
from pagedkv.transformers._dispatch import Call, misuse_in, routed, serving
from pagedkv.transformers._layout import (
    AttentionCall,
    Layout,
    Resuming,
    StateKey,
    fixed_integers,
    has_plain_expansion,
    vocabulary_size,
)
from pagedkv.transformers._masks import CausalMask, OtherMask
from pagedkv.transformers._numbering import Numbering
from pagedkv.transformers._patch import parameters_of

_LAYER_TYPES = {
    "full_attention",
    "sliding_attention",
    "chunked_attention",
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

_REASONS = {
    "indexed_attention": "a learned sparse index picks the keys that its attention sees",
    "position_bias": "its attention adds a learned bias, `position_bias`, to the scores",
}
_ENCODER_POSITIONS = 5  # Of sample states. No pass has as many tokens, so their keys stand out.


class ShiftedCache(DynamicCache):
    """A stock cache that claims to hold `shift` more columns, except to the makers of masks."""

    def __init__(self, config: Any, shift: int) -> None:
        super().__init__(config=config)
        self._shift = shift
        self.askers: set[int | None] = set()  # The layers that have asked; None is the decoder.
        self.stepwise = 0  # How many of the last tokens a recurrent layer is to take one by one.

    def get_seq_length(self, layer_idx: int | None = None) -> int:
        self.askers.add(layer_idx)
        return self.get_query_offset(layer_idx or 0) + self._shift

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(layer_idx)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return self.stepwise


class ShiftedPair(EncoderDecoderCache):
    """The same for a decoder that has cross-attention."""

    def __init__(self, cache: ShiftedCache) -> None:
        super().__init__(cache, DynamicCache())

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.self_attention_cache.get_query_offset(layer_idx)


def far_column(config: Any) -> int:
    """One that is late, but within the tables that the model may have for its positions."""
    return max(min(getattr(config, "max_position_embeddings", None) or 128, 2**15) - 32, 1)


class _Watcher:
    def __init__(self, cache: ShiftedCache) -> None:
        self.attention_calls: list[AttentionCall] = []
        self.cross_calls: list[tuple[Any, torch.Tensor, Any]] = []  # The module, keys and mask.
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
        for name, value in options.items():
            if name not in _KNOWN_OPTIONS and (torch.is_tensor(value) or value):
                raise InvalidArgument(_REASONS.get(name, f"its attention takes `{name}`"))
        zeros = q.new_zeros(1, q.shape[2], q.shape[1], v.shape[-1])
        is_open = mask is None or (isinstance(mask, OtherMask) and mask.hides_only_padding)
        if is_open and k.shape[2] == _ENCODER_POSITIONS:
            self.cross_calls.append((module, k, mask))
            return zeros
        if isinstance(mask, OtherMask):
            raise InvalidArgument("its attention is not causal")
        if not isinstance(mask, CausalMask):
            raise InvalidArgument("its attention takes a mask of its own making")
        keys, value_dim, latent = k[0], v.shape[-1], False
        if has_plain_expansion(module):
            stored = self.cache.layers[module.layer_idx]
            if stored.keys.shape[1::2] == (1, module.kv_b_proj.in_features):
                keys = torch.cat([stored.keys[0], stored.values[0]], dim=-1)
                value_dim, latent = stored.keys.shape[-1], True
        shares = next((i for i, (_, a, b) in enumerate(self.seen) if a is k and b is v), None)
        self.seen.append((q, k, v))
        self.attention_calls.append(
            AttentionCall(module, q.shape[1], keys, value_dim, mask, latent, shares)
        )
        return zeros


def sample_tokens(decoder: Any, *shape: int) -> torch.Tensor:
    return fixed_integers(decoder.config.vocab_size, *shape).to(decoder.device)


def sample_encoder_output(decoder: Any, rows: int, width: int) -> dict[str, torch.Tensor]:
    """As the decoder's arguments. The rows after the first have padding, if it takes a mask."""
    states = fixed_integers(1024, rows, _ENCODER_POSITIONS, width) / 256 - 2
    arguments = {"encoder_hidden_states": states.to(decoder.device, decoder.dtype)}
    if "encoder_attention_mask" in parameters_of(decoder, "forward"):
        mask = torch.ones(rows, _ENCODER_POSITIONS, dtype=torch.long, device=decoder.device)
        mask[1:, -2:] = 0
        arguments["encoder_attention_mask"] = mask
    return arguments


def _watch(
    decoder: Any, position: int, cache: ShiftedCache, encoder_width: int | None, **inputs: Any
) -> tuple[_Watcher, Any]:
    """Runs the inputs, or else two tokens at `position`, with attention that returns zeros."""
    watcher = _Watcher(cache)
    inputs = inputs or {
        "input_ids": sample_tokens(decoder, 1, 2),
        "position_ids": torch.full((1, 2), position, device=decoder.device),
    }
    arguments: dict[str, Any] = {"cache": cache}
    if encoder_width is not None:
        arguments = {
            "cache": ShiftedPair(cache),
            **sample_encoder_output(decoder, 1, encoder_width),
        }
    try:
        with routed(decoder.config), serving(Call(owner=None), watcher):
            output = decoder(**inputs, **arguments, use_cache=True, return_dict=True)
    except (TypeError, AttributeError, ValueError) as error:
        if isinstance(error, InvalidArgument) or watcher.attention_calls or misuse_in(error):
            raise
        raise InvalidArgument("its decoder does not run on token ids and a DynamicCache") from error
    return watcher, output


def _depends_on_column(
    decoder: Any, watcher: _Watcher, output: Any, position: int, encoder_width: int | None
) -> bool:
    """Many decoders ask their cache for its length, but use it only if they get no positions."""
    if not watcher.cache.askers:
        return False
    if watcher.cache.askers != {None}:
        return True
    late = ShiftedCache(decoder.config, far_column(decoder.config))
    far, far_output = _watch(decoder, position, late, encoder_width)
    pairs = zip(chain(*watcher.seen), chain(*far.seen), strict=True)
    same = output.last_hidden_state.equal(far_output.last_hidden_state)
    return not (same and all(near.equal(other) for near, other in pairs))


def _cut_window(watcher: _Watcher) -> int | None:
    layers = dict(enumerate(watcher.cache.layers))
    for call in watcher.attention_calls:
        layer = layers.get(getattr(call.module, "layer_idx", -1))
        window: int | None = getattr(layer, "sliding_window", None)
        seen = call.mask.reach
        if window is not None and (seen is None or window < seen):
            return window
    return None


def _states(cache: ShiftedCache) -> dict[StateKey, torch.Tensor]:
    return {
        (kind, layer_index, index): state
        for layer_index, layer in enumerate(cache.layers)
        for kind in ("conv", "recurrent")
        for index, state in getattr(layer, f"{kind}_states", {}).items()
        if state is not None
    }


def _resuming(decoder: Any, cache: ShiftedCache) -> Resuming:
    """Spoils the recurrent states of a used cache, and sees whether the next tokens show it."""
    states = [state for (kind, _, _), state in _states(cache).items() if kind == "recurrent"]
    if not states:
        return Resuming.ALWAYS
    for resuming, cache.stepwise in (Resuming.ALWAYS, 0), (Resuming.IF_ASKED, 2):
        for state in states:
            state.fill_(torch.nan)
        if _watch(decoder, 0, cache, None)[1].last_hidden_state.isnan().any():
            return resuming
    return Resuming.ONLY_DECODING


def _cross_layers(watcher: _Watcher, cache: Any) -> dict[int, int]:
    """Later passes skip the projections, as they do only if each layer has a place in `cache`."""
    held = dict(enumerate(cache.cross_attention_cache.layers)) if watcher.cross_calls else {}
    layers = {}
    for module, keys, mask in watcher.cross_calls:
        layers[id(module)] = index = getattr(module, "layer_idx", -1)
        kept = getattr(held.pop(index, None), "keys", None)
        if kept is None or not kept.equal(keys) or mask is not watcher.cross_calls[0][2]:
            raise InvalidArgument("its cross-attention does not cache its keys in the usual way")
    return layers


def probe(decoder: Any, position: int = 0, encoder_width: int | None = None) -> Layout:
    """With `encoder_width`, the decoder is also given an encoder's states."""
    config = decoder.config
    kinds = set(get_layer_types_and_kwargs(config)[0])
    if other := sorted(kinds - _LAYER_TYPES):
        listed = f"it has layers of type {', '.join(other)}"
        raise InvalidArgument(_REASONS.get(other[0], listed))
    watcher, output = _watch(decoder, position, ShiftedCache(config, 0), encoder_width)
    states = {key: state[0].clone() for key, state in _states(watcher.cache).items()}
    is_state_only = states and not any(hasattr(layer, "keys") for layer in watcher.cache.layers)
    if not (watcher.attention_calls or is_state_only):
        raise InvalidArgument("it has no layer that uses Transformers' attention interface")
    if "last_hidden_state" not in output:
        raise InvalidArgument("it has no separate decoder that returns hidden states")
    if "cache" not in output:
        raise InvalidArgument("its decoder returns no cache, and may keep a state of its own")
    is_mixed = {"sliding_attention", "chunked_attention"} <= kinds
    if is_mixed and config.sliding_window == config.attention_chunk_size:
        raise InvalidArgument("its windows and its chunks have one size, and so look alike")
    if states and watcher.cross_calls:
        raise InvalidArgument("it has both recurrent layers and cross-attention")
    return Layout(
        attention_calls=watcher.attention_calls,
        states=states,
        hidden=output.last_hidden_state[0, 0],
        output_type=type(output),
        output_names=frozenset([*output, "hidden_states"]),
        layer_count=len(watcher.cache.layers),
        by_column=_depends_on_column(decoder, watcher, output, position, encoder_width),
        cut_window=_cut_window(watcher),
        resuming=_resuming(decoder, watcher.cache),
        encoder_width=encoder_width,
        cross_layers=_cross_layers(watcher, output.cache),
    )


def probe_with_encoder(decoder: Any) -> Layout:
    """No config names the width of the encoder's states in one way, but some layer takes it."""
    if "encoder_hidden_states" not in parameters_of(decoder, "forward"):
        raise InvalidArgument("its decoder takes no `encoder_hidden_states`")
    linear = (each for each in decoder.modules() if isinstance(each, torch.nn.Linear))
    widths = dict.fromkeys([decoder.config.hidden_size, *(each.in_features for each in linear)])
    failures = []
    for width in widths:
        try:
            layout = probe(decoder, encoder_width=width)
        except RuntimeError as failure:  # The shapes do not fit.
            failures.append(failure)
            continue
        if not layout.cross_layers:
            raise InvalidArgument("its cross-attention has code of its own")
        return layout
    raise failures[0]


def with_numbering(decoder: Any, layout: Layout) -> Layout:
    """Finds how the decoder numbers three tokens, of which the second is padding."""
    pad = getattr(decoder.config, "pad_token_id", None)
    pad = pad if pad in range(vocabulary_size(decoder)) else None
    other = (pad or 0) + 2
    ids = torch.tensor([[other, pad or 0, other]], device=decoder.device)
    mask = torch.tensor([[1, 0, 1]], device=decoder.device)

    def seen(ids: torch.Tensor, positions: torch.Tensor | None) -> torch.Tensor:
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        cache = ShiftedCache(decoder.config, 0)
        watcher, output = _watch(decoder, 0, cache, layout.encoder_width, **inputs)
        tensors = [output.last_hidden_state[:, None], *chain(*watcher.seen)]
        return torch.cat([tensor[:, :, ::2].flatten() for tensor in tensors]).float()

    own, errors = seen(ids, None), {}
    for numbering in Numbering:
        if (positions := numbering.positions(ids, mask, 0, pad)) is not None:
            errors[numbering] = float((seen(ids, positions) - own).norm() / own.norm())
            if not errors[numbering]:
                break
    best = min(errors, key=errors.__getitem__)
    # Some kernels of a GPU round otherwise each time.
    if not errors[best] <= torch.finfo(decoder.dtype).eps:
        return replace(layout, numbering=None)
    skips = layout.by_column and not layout.states and pad is not None
    if skips:
        without_pad = seen(torch.full_like(ids, other), best.positions(ids, mask, 0, pad))
        skips = not without_pad.equal(own)
    return replace(layout, numbering=best, pad=pad, skips_pad_itself=skips)
