"""A model's cache, and what else stays the same from call to call."""

from dataclasses import dataclass, field
from typing import Any

from pagedkv import Cache, Rope
from pagedkv.transformers._device import default_memory
from pagedkv.transformers._hidden import HiddenStates
from pagedkv.transformers._layout import Layout
from pagedkv.transformers._ranges import RangeGuard
from pagedkv.transformers._rotary import stable_length


@dataclass(frozen=True)
class Engine:
    cache: Cache
    layout: Layout
    stable_length: int | None
    ranges: RangeGuard | None
    hidden: HiddenStates | None
    window: int | None = None
    sinks: int = 0
    origin: int = 0  # Added to the columns that the model is told. The self-check goes far with it.
    last_prompt: list[int] = field(default_factory=list)  # The ids of the last one that was scored.


def make_engine(
    decoder: Any,
    layout: Layout,
    storage: dict[str, Any],
    *,
    ropes: list[Rope | None] | None = None,
    memory: int | str | None = None,
    keep_hidden: bool = False,
    **options: Any,
) -> Engine:
    attention_calls = zip(
        layout.attention_calls, ropes or [None] * len(layout.attention_calls), strict=True
    )
    layers = [call.layer(rope, **storage) for call, rope in attention_calls]
    ranges = RangeGuard(layers)
    hidden = HiddenStates(layout) if keep_hidden else None
    cache = Cache(
        layers if hidden is None else [*layers, hidden.layer()],
        states=layout.state_specs(),
        memory=default_memory(decoder.device) if memory is None else memory,
        device=decoder.device,
        **options,
    )
    limit = stable_length(decoder.config)
    return Engine(cache, layout, limit, ranges if ranges.is_needed else None, hidden)
