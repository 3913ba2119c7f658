"""What the adapter must know of a model's rotary position embedding."""

from typing import Any

import torch

from pagedkv import InvalidArgument, Rope
from pagedkv.transformers._layout import AttentionCall, Layout
from pagedkv.transformers._probe import probe

_PROBE_POSITION = 97  # Far enough for two sets of frequencies to turn keys clearly apart.
_TOLERANCE = 0.02  # Relative; several times the rounding of bfloat16.


def stable_length(config: Any) -> int | None:
    """The length from which the frequencies depend on the length, if there is one."""
    parameters = getattr(config, "rope_parameters", None) or {}
    lengths = []
    for group in [parameters, *parameters.values()]:
        kind = group.get("rope_type", "") if isinstance(group, dict) else ""
        if kind == "longrope":
            lengths.append(group["original_max_position_embeddings"])
        elif "dynamic" in kind:
            lengths.append(config.max_position_embeddings)
    return min(lengths, default=None)


def _frequencies(decoder: Any) -> list[torch.Tensor]:
    return [buffer for name, buffer in decoder.named_buffers() if name.endswith("inv_freq")]


def has_rotary_embedding(decoder: Any) -> bool:
    return bool(_frequencies(decoder) or getattr(decoder.config, "rope_parameters", None))


def ranked_ropes(decoder: Any, layout: Layout) -> list[Rope | None]:
    """For each layer, the `by_rank` rotation that does what the model's own does.

    At position 0 a model leaves queries and keys unturned, which lets the cache turn them instead.
    Each layer's rotation is the candidate that takes its keys at 0 to its keys further on.
    """
    position = min(_PROBE_POSITION, (stable_length(decoder.config) or _PROBE_POSITION + 2) - 2)
    moved = probe(decoder, position).attention_calls
    candidates = [
        (buffer.double(), interleaved)
        for buffer in _frequencies(decoder)
        for interleaved in (False, True)
    ]
    if not candidates:
        raise InvalidArgument("`window` needs rotary position embeddings, and it has none")
    candidates.insert(0, (torch.zeros(0), False))  # Some layers use no positions at all.
    ropes: list[Rope | None] = []
    for call, target in zip(layout.attention_calls, moved, strict=True):
        errors = [_misfit(call, target, f * position, pairs) for f, pairs in candidates]
        if not min(errors) < _TOLERANCE:
            raise InvalidArgument("`window` needs plain rotary position embeddings, unlike its own")
        frequencies, interleaved = candidates[errors.index(min(errors))]
        ropes.append(
            Rope(frequencies=frequencies.tolist(), interleaved=interleaved, by_rank=True)
            if len(frequencies)
            else None
        )
    return ropes


def _misfit(
    call: AttentionCall, target: AttentionCall, angles: torch.Tensor, interleaved: bool
) -> float:
    keys, pairs = call.keys.to(torch.float64, copy=True), len(angles)
    start = keys.shape[-1] - 2 * pairs if call.latent else 0
    if 2 * pairs > keys.shape[-1]:
        return float("inf")
    angles = angles.to(keys.device)
    first = start + torch.arange(pairs, device=keys.device) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    x, y = keys[..., first], keys[..., second]
    keys[..., first] = x * angles.cos() - y * angles.sin()
    keys[..., second] = y * angles.cos() + x * angles.sin()
    return float((keys - target.keys).norm() / keys.norm())
