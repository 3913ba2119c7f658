"""Keeps each token's last hidden state in the pages, as one more layer that nothing attends to.

So it is forked, cut, evicted and stored with the token's keys, and needs no code for any of that.
"""

import math

import torch

from pagedkv import Layer, Sequence, Step
from pagedkv.transformers._layout import FORMATS, Layout

_MAX_HEAD_DIM = 512  # A GPU takes no head of more than 1,024 channels.


class HiddenStates:
    def __init__(self, layout: Layout) -> None:
        self._index, self._example = len(layout.attention_calls), layout.hidden
        dim = math.gcd(layout.hidden.numel(), _MAX_HEAD_DIM)
        self._heads = layout.hidden.numel() // dim, dim

    def layer(self) -> Layer:
        heads, dim = self._heads
        # A latent layer stores only keys.
        return Layer(
            query_heads=heads,
            kv_heads=heads,
            head_dim=dim,
            value_dim=1,
            latent=True,
            format=FORMATS[self._example.dtype],
        )

    def are_exact(self) -> bool:
        """Autocast can give hidden states another type, which only float32 is sure to hold."""
        example = self._example
        return example.dtype == torch.float32 or not torch.is_autocast_enabled(example.device.type)

    def write(self, step: Step, hidden: torch.Tensor) -> None:
        step.write(self._index, hidden.reshape(-1, *self._heads))

    def read(self, sequence: Sequence, start: int, stop: int) -> torch.Tensor:
        """As [1, tokens, ...], like the output of a pass."""
        keys = self._example.new_empty(stop - start, *self._heads)
        values = self._example.new_empty(stop - start, self._heads[0], 1)
        sequence.read(self._index, start, stop, out=(keys, values))
        return keys.view(1, stop - start, *self._example.shape)
