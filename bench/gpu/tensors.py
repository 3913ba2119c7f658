"""A case's inputs as torch's tensors on a device, and outputs back as arrays."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bench.case import Array, Data, Rotation

_ROTATED_BYTES = 1 << 30  # Twenty times an H100's cache.


def to_array(tensor: Tensor) -> Array:
    return np.asarray(tensor.float().cpu().numpy())


def make_layers(
    first: list[Tensor], rotation: Rotation, copy: Callable[[Tensor], Tensor] = torch.clone
) -> list[list[Tensor]]:
    """The tensors of each layer of each step.

    Copies recur once the GPU's cache has long lost them, so that a whole race fits in memory.
    """
    count = min(rotation.depth, math.ceil(_ROTATED_BYTES / sum(t.nbytes for t in first)))
    copies = [[copy(tensor) for tensor in first] for _ in range(count)]
    return [copies[layer % count] for layer in range(rotation.depth)] * rotation.steps


class Inputs:
    """Keys and values are [tokens, kv_heads, head_dim]. A latent layer has no values."""

    def __init__(self, data: Data, dtype: torch.dtype, device: str) -> None:
        self._data = data
        self._pool = torch.from_numpy(data.pool).to(device, dtype)
        self.q = torch.from_numpy(data.q).to(device, dtype)

    def _rows(self, keys: Array, values: Array) -> tuple[Tensor, Tensor | None]:
        k, v = (self._pool[torch.from_numpy(rows)] for rows in (keys, values))
        return k, None if self._data.case.latent_dim else v

    def context(self, sequence: int) -> tuple[Tensor, Tensor | None]:
        return self._rows(self._data.keys[sequence], self._data.values[sequence])

    def new_tokens(self) -> tuple[Tensor, Tensor | None]:
        new, halves = self._data.case.new, (self._data.keys, self._data.values)
        return self._rows(*(np.concatenate([rows[-new:] for rows in half]) for half in halves))

    def dense(self) -> list[Tensor]:
        """The keys and the values of a uniform case, [sequences, tokens, kv_heads, head_dim]."""
        halves = self._data.keys, self._data.values
        return [self._pool[torch.from_numpy(np.stack(half))] for half in halves]
