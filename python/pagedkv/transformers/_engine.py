"""A model's cache, and what else stays the same from call to call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pagedkv import Cache, Layer
from pagedkv.transformers._device import default_memory
from pagedkv.transformers._hidden import HiddenStates
from pagedkv.transformers._layout import Layout
from pagedkv.transformers._ranges import RangeGuard
from pagedkv.transformers._rotary import stable_length

# It is given a layer's index, its q, k and v as the cache gets them, and the scores' scale.
Observer = Callable[[int, Any, Any, Any, float], None]


class ModelCache(Cache):
    """Its user expects `drop_cached` to forget all that is kept for the model's reuse."""

    _on_drop: Callable[[], None] | None = None

    def drop_cached(self) -> None:
        super().drop_cached()
        if self._on_drop is not None:
            self._on_drop()


@dataclass(frozen=True)
class Engine:
    cache: ModelCache
    layout: Layout
    layers: list[Layer]  # Those that attend.
    stable_length: int | None
    ranges: RangeGuard | None
    hidden: HiddenStates | None
    window: int | None = None
    sinks: int = 0
    origin: int = 0  # Added to the columns that the model is told. The self-check goes far with it.
    observer: Observer | None = None
    last_prompt: list[int] = field(default_factory=list)  # The ids of the last one that was scored.


def make_engine(
    decoder: Any,
    layout: Layout,
    layers: list[Layer],
    *,
    memory: int | str | None = None,
    keep_hidden: bool = False,
    **options: Any,
) -> Engine:
    ranges = RangeGuard(layers)
    hidden = HiddenStates(layout) if keep_hidden else None
    cache = ModelCache(
        layers if hidden is None else [*layers, hidden.layer()],
        states=layout.state_specs(),
        memory=default_memory(decoder.device) if memory is None else memory,
        device=decoder.device,
        **options,
    )
    limit = stable_length(decoder.config)
    return Engine(cache, layout, layers, limit, ranges if ranges.is_needed else None, hidden)
