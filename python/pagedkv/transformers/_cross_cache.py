"""The `EncoderDecoderCache` that Transformers passes around, and the one that a pass is given."""

import copy
from functools import partial
from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache

from pagedkv.transformers._cache import PagedCache
from pagedkv.transformers._dispatch import PagedLayer, ReadableLayer


class _CrossCache(PagedLayer):
    """Stands for the cache of the cross-attention. `PagedCache` knows each row's input."""

    def __init__(self, owner: PagedCache) -> None:
        self._owner = owner

    @property
    def layers(self) -> list[Any]:
        layers = self._owner.layers
        if not isinstance(layers[0], ReadableLayer):
            return layers
        return [ReadableLayer(partial(self._read, index)) for index in range(len(layers))]

    def _read(self, layer: int, row: int) -> tuple[torch.Tensor, ...]:
        encoder, source = self._owner.encoder, self._owner.rows[row].source
        assert encoder is not None
        return tuple(held[source].transpose(0, 1).clone() for held in encoder.layers[layer])

    def _ignore(self, *args: Any) -> None:
        """What is done to the rows of the other cache covers this one."""

    reset = reorder_cache = batch_repeat_interleave = batch_select_indices = _ignore


class PagedEncoderDecoderCache(EncoderDecoderCache):
    """All that it holds is in its `self_attention_cache`."""

    def __init__(self, cache: Any) -> None:
        cross: Any = _CrossCache(cache)
        self.self_attention_cache, self.cross_attention_cache, self.is_updated = cache, cross, {}

    def __repr__(self) -> str:
        return repr(self.self_attention_cache)

    def __copy__(self) -> "PagedEncoderDecoderCache":
        return PagedEncoderDecoderCache(copy.copy(self.self_attention_cache))

    def __deepcopy__(self, memo: object) -> "PagedEncoderDecoderCache":
        return copy.copy(self)

    def check_dynamic_cache(self, method: str) -> None:
        """Both caches have every method that stock asks this for."""


class _PassCrossCache:
    def __init__(self, layers: dict[int, Any]) -> None:
        self.layers = layers

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Stores nothing: the attention call that follows does."""
        return key_states, value_states


class PassCache(EncoderDecoderCache):
    """It tells the `cached_layers` that they need not project the encoder's states."""

    def __init__(self, cache: Any, cached_layers: dict[int, Any]) -> None:
        cross: Any = _PassCrossCache(cached_layers)
        self.self_attention_cache, self.cross_attention_cache = cache, cross
        self.is_updated = dict.fromkeys(cached_layers, True)
