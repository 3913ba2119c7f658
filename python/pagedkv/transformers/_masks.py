"""What stands for Transformers' dense masks in a served call, and what they say."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from pagedkv.transformers._errors import Unservable

Span = tuple[int, int]  # A start and a stop.


@dataclass(frozen=True)
class CausalMask:
    """Stands where a dense mask would, and tells each layer its window or its chunk."""

    window: int | None = None
    chunk: int | None = None

    def __getitem__(self, index: object) -> "CausalMask":
        """Some models trim their mask to the queries at hand."""
        return self

    @property
    def reach(self) -> int | None:
        """The most keys that a query sees, if there is a limit."""
        return self.window or self.chunk

    @property
    def layer_type(self) -> str:
        """Transformers' name for the layers that take it."""
        if self.chunk:
            return "chunked_attention"
        return "sliding_attention" if self.window else "full_attention"


class OtherMask:
    """Stands for any other mask. Some decoders make one and never use it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    @property
    def hides_only_padding(self) -> bool:
        return self._options["mask_function"] is bidirectional_mask_function

    @property
    def real_keys(self) -> torch.Tensor | None:
        """[rows, keys], false for padding. None if there is none."""
        return self._options.get("attention_mask")

    def pattern(self) -> torch.Tensor:
        """[rows, queries, keys] on the host, as if there were no padding."""
        unpadded: dict[str, Any] = {"attention_mask": None, "allow_is_bidirectional_skip": False}
        dense = sdpa_mask(**self._options | unpadded)
        assert dense is not None
        return dense[:, 0].cpu()


def stand_in(options: dict[str, Any]) -> CausalMask | OtherMask:
    """`options` are those of a mask function."""
    # Transformers clears this flag whenever it lays something over the causal pattern. Multimodal
    # wrappers do so even when there is no image for it to act on.
    if not (
        options.get("allow_is_causal_skip") or options["mask_function"] is causal_mask_function
    ):
        return OtherMask(options)
    size = options.get("local_size")
    if size is not None and size == getattr(options["config"], "attention_chunk_size", None):
        return CausalMask(chunk=size)
    return CausalMask(window=size)


@dataclass(frozen=True)
class TwoWay:
    """The tokens of a call that see one another, as those of an image do."""

    spans: list[list[Span]]  # For each row, as indexes of its new tokens without the padding.
    causal: frozenset[str]  # The types of the layers in which they do not.


def find_two_way(
    made: Any, layers: Iterable[CausalMask], real: torch.Tensor, width: int
) -> TwoWay | None:
    """Reads the masks that a multimodal wrapper has made. None means that they are causal.

    Args:
        made: One mask, or one for each type of layer.
        layers: What the decoder's own masks would be.
        real: [rows, columns], false for padding. The last `width` columns are the new ones.
    """
    found = {}
    for own in layers:
        mask = made.get(own.layer_type) if isinstance(made, dict) else made
        if isinstance(mask, OtherMask):
            found[own.layer_type] = _spans(mask, own, real, width)
        else:
            found[own.layer_type] = []
    two_way = [spans for spans in found.values() if any(spans)]
    if not two_way:
        return None
    if any(spans != two_way[0] for spans in two_way):
        raise Unservable("its layers disagree on which tokens see each other")
    return TwoWay(two_way[0], frozenset(name for name, spans in found.items() if not any(spans)))


def _spans(mask: OtherMask, own: CausalMask, real: torch.Tensor, width: int) -> list[list[Span]]:
    pattern = mask.pattern()
    if own.chunk or pattern.shape != (len(real), width, real.shape[1]):
        raise _other_pattern()
    return [_row_spans(*row, own.window) for row in zip(pattern, real, strict=True)]


def _row_spans(pattern: torch.Tensor, real: torch.Tensor, window: int | None) -> list[Span]:
    first_new = len(real) - len(pattern)
    keys = real.nonzero()[:, 0]
    queries = keys[keys >= first_new]
    if not len(queries):
        return []
    seen = pattern[queries - first_new][:, keys]
    last = keys[len(keys) - 1 - seen.flip(1).byte().argmax(dim=1)]
    expected = keys <= last[:, None]
    # For one new token, stock's cache has applied the window, whether the mask does or not.
    if window is not None and not (len(pattern) == 1 and seen.equal(expected)):
        expected &= keys > queries[:, None] - window
    ends, lengths = torch.unique_consecutive(last, return_counts=True)
    stops = lengths.cumsum(0)
    if not (seen.equal(expected) and ends.equal(queries[stops - 1])):
        raise _other_pattern()
    return [
        (stop - n, stop) for stop, n in zip(stops.tolist(), lengths.tolist(), strict=True) if n > 1
    ]


def _other_pattern() -> Unservable:
    return Unservable("its mask is neither causal nor made of runs of tokens that see each other")
