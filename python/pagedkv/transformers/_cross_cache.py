"""The `EncoderDecoderCache` that Transformers passes around."""

import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache

from pagedkv.transformers._cache import PagedCache
from pagedkv.transformers._dispatch import PagedLayer, ReadableLayer, current
from pagedkv.transformers._encoder import CrossAttender


class _CrossCache(PagedLayer):
    """Stands for the cache of the cross-attention. `PagedCache` knows each row's input."""

    def __init__(self, owner: PagedCache) -> None:
        self._owner = owner

    @property
    def layers(self) -> Any:
        if (cross := getattr(current.attender, "cross", None)) is not None:
            return _HeldLayers(cross)
        layers = self._owner.layers
        if not isinstance(layers[0], ReadableLayer):
            return layers
        return [ReadableLayer(partial(self._read, index)) for index in range(len(layers))]

    def _read(self, layer: int, row: int) -> tuple[torch.Tensor, ...]:
        encoder, source = self._owner.encoder, self._owner.rows[row].source
        assert encoder is not None
        return tuple(held[source].clone() for held in encoder.layers[layer])

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Stores nothing: the attention call that follows does."""
        return key_states, value_states

    def _ignore(self, *args: Any) -> None:
        """What is done to the rows of the other cache covers this one."""

    reset = reorder_cache = batch_repeat_interleave = batch_select_indices = _ignore


class _HeldLayers:
    """A layer reads its cached keys and values only to hand them to attention, which ignores them.

    So they need no more than the right shape.
    """

    def __init__(self, cross: CrossAttender) -> None:
        self._cross = cross

    def __getitem__(self, layer: int) -> SimpleNamespace:
        (keys, values), rows = self._cross.keys.layers[layer], len(self._cross.sources)
        if rows != len(keys):
            keys, values = (held[:1].expand(rows, -1, -1, -1) for held in (keys, values))
        return SimpleNamespace(keys=keys, values=values)


class PagedEncoderDecoderCache(EncoderDecoderCache):
    """All that it holds is in its `self_attention_cache`."""

    self_attention_cache: PagedCache  # type: ignore[assignment]

    def __init__(self, cache: PagedCache) -> None:
        self.self_attention_cache = cache

    def __repr__(self) -> str:
        return repr(self.self_attention_cache)

    def __copy__(self) -> "PagedEncoderDecoderCache":
        return PagedEncoderDecoderCache(copy.copy(self.self_attention_cache))

    def __deepcopy__(self, memo: object) -> "PagedEncoderDecoderCache":
        return copy.copy(self)

    @property
    def cross_attention_cache(self) -> Any:  # type: ignore[override]
        return _CrossCache(self.self_attention_cache)

    @property
    def is_updated(self) -> dict[int, bool]:  # type: ignore[override]
        """The layers that need not project the encoder's states in the pass that is under way."""
        cross = getattr(current.attender, "cross", None)
        return dict.fromkeys(cross.keys.layers, True) if cross and cross.has_keys else {}

    def check_dynamic_cache(self, method: str) -> None:
        """Both caches have every method that stock asks this for."""
