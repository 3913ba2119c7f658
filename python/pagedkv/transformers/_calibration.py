"""Finds a layer's `key_center` and `key_spread` from its queries and keys on sample tokens.

Stores are keyed by the constants. A change to them, or to the sample, makes a calibrated model miss
every prefix that it has stored.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from pagedkv import Cache, Layer, Rope
from pagedkv.transformers._layout import fixed_integers, vocabulary_size
from pagedkv.transformers._rotary import stable_length

_TOKENS = 256
# The first token is an attention sink. Its key is unlike the others, and every query weighs it.
_SINK_SHARE = 0.1
_FLOOR = 0.01  # Of the median channel. One that hardly varies in the sample may do so in a text.
_PEAK = 32  # The sample's largest stored key. FP8's E4M3 has room for 14 times that.


def sample_ids(decoder: Any) -> torch.Tensor:
    """From the first tenth of a large vocabulary, where tokenizers put their common tokens."""
    size = vocabulary_size(decoder)
    return fixed_integers(max(size // 10, min(size, 1000)), min(_TOKENS, _context(decoder.config)))


def scattered_positions(config: Any, count: int) -> torch.Tensor:
    """All over the context, since an offset in the keys changes with the position."""
    positions = torch.arange(count, device="cpu")
    # At equal gaps, a rotary channel that turns once in each gap would seem to stand still.
    positions[1:] += fixed_integers(_context(config) - count + 1, count - 1).sort().values
    return positions


def _context(config: Any) -> int:
    limit = stable_length(config)
    return limit - 1 if limit else getattr(config, "max_position_embeddings", None) or _TOKENS


@dataclass(frozen=True)
class Sample:
    """What one layer was given, as [tokens, heads, dim] in float32 on the host."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor | None
    scale: float

    def calibrated(self, layer: Layer) -> Layer:
        """Rounding adds equal noise to each stored channel. This spread lets the least of it into
        the scores: the square root of a key channel's deviation over its queries' size.
        """
        keys, queries = self.k.double(), self.q[1:].double()
        turned = _turned_pairs(layer)
        center = _mean_of_tokens(keys)
        # With `window`, positions have no bound, so a rotary channel is 0 on average.
        center[:, turned] = 0
        variance = _mean_of_tokens((keys - center).square())
        power = queries.square().mean(0).reshape(layer.kv_heads, -1, layer.head_dim).mean(1)
        for squares in variance, power:
            squares[:, turned] = squares[:, turned].mean(-1, keepdim=True)
            squares.clamp_(min=_FLOOR**2 * squares.median(-1, keepdim=True).values + 1e-20)
        spread = (variance / power).sqrt().sqrt()
        peak = ((keys - center) / spread).abs().amax((0, 2))
        spread *= peak.where(peak > 0, 1)[:, None] / (_PEAK * (layer.key_scale or 1))
        return replace(layer, key_center=center, key_spread=spread.clamp(1e-9, 1e9))

    def attention(self, layer: Layer) -> torch.Tensor:
        size = 4 * (self.k.numel() + (0 if self.v is None else self.v.numel()))
        cache = Cache([layer], memory=4 * size + (64 << 20))
        with cache.step({cache.sequence(): len(self.q)}) as step:
            out: torch.Tensor = step.attend(0, self.q, self.k, self.v, scale=self.scale)
        return out


def _mean_of_tokens(x: torch.Tensor) -> torch.Tensor:
    return x[1:].mean(0).lerp(x[0], _SINK_SHARE)


def _turned_pairs(layer: Layer) -> torch.Tensor:
    """[pairs, 2]: the channels that the cache's own rotary embedding mixes."""
    rope = layer.rope or Rope()
    pairs = len(tuple(rope.frequencies or ()))
    channels = torch.arange(2 * pairs, device="cpu")
    channels += layer.head_dim - 2 * pairs if layer.latent else 0
    return channels.view(pairs, 2) if rope.interleaved else channels.view(2, pairs).T
