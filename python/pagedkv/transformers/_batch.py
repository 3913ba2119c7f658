"""The inputs of one decoder call: checked, rid of padding, and given ids for the prefix index."""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from pagedkv import InvalidArgument
from pagedkv.transformers._cache import PagedCache
from pagedkv.transformers._errors import Unservable
from pagedkv.transformers._layout import Layout
from pagedkv.transformers._masks import CausalMask, OtherMask, Span, TwoWay, find_two_way

PER_TOKEN_INPUTS = (
    "input_ids",
    "inputs_embeds",
    "per_layer_inputs",
    "token_type_ids",
    "position_ids",
)


def _digest_id(content: bytes) -> int:
    """Negative, and so never a vocabulary id."""
    return -1 - (int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 1)


def _with_span_ids(own: list[int], spans: list[Span], causal: frozenset[str]) -> list[int]:
    ids = list(own)
    for start, stop in spans:
        whole = _digest_id(repr((own[start:stop], sorted(causal))).encode())
        ids[start:stop] = (_digest_id(b"%d/%d" % (whole, i)) for i in range(stop - start))
    return ids


class Batch:
    """Inputs stay on their device. The mask, the positions and the ids come to the host once."""

    def __init__(
        self,
        inputs: dict[str, torch.Tensor],
        mask: torch.Tensor | None,
        cache: PagedCache,
        layout: Layout,
    ) -> None:
        if ("input_ids" in inputs) == ("inputs_embeds" in inputs):
            raise InvalidArgument("give exactly one of `input_ids` and `inputs_embeds`")
        name, rank = ("input_ids", 2) if "input_ids" in inputs else ("inputs_embeds", 3)
        shape = inputs[name].shape
        if len(shape) != rank or 0 in shape:
            kind = InvalidArgument if 0 in shape else Unservable
            raise kind(
                f"`{name}` has shape {tuple(shape)}; give {rank} dimensions, starting with at "
                "least one row and one token"
            )
        self.rows, self.width = shape[:2]
        self.first_column = cache.columns
        if cache.columns and len(cache.rows) != self.rows:
            raise InvalidArgument(
                f"`cache` holds {len(cache.rows)} rows and `{name}` has {self.rows}; "
                "call cache.batch_repeat_interleave, or leave `cache` out"
            )
        if cache.columns and not layout.attention_calls:
            mask = self._extended(mask, cache)
        self.mask = self._checked_mask(mask, cache)
        self.two_way: TwoWay | None = None
        # For each row, the new columns that are not padding.
        self.real: list[Sequence[int]] = [range(self.width)] * self.rows
        self.is_padded = self.mask is not None and not self.mask[:, cache.columns :].all()
        if self.mask is not None and self.is_padded:
            new = self.mask[:, cache.columns :].tolist()
            self.real = [[column for column, real in enumerate(row) if real] for row in new]

        positions = inputs.get("position_ids")
        self.has_positions = positions is not None
        if positions is None:
            if layout.numbering is not None:
                positions = layout.numbering.positions(
                    inputs[name], self.mask, cache.columns, layout.pad
                )
            if positions is None:
                raise Unservable("the model has its own way to number tokens; give `position_ids`")
        elif positions.ndim == 3:  # One position for each axis of an image or a video.
            positions = positions.movedim(0, -1)
        self._inputs = {
            key: self._expanded(key, value)
            for key, value in (inputs | {"position_ids": positions}).items()
        }
        self.positions, self.greatest_position = self._read_positions()
        # The vocabulary ids of each row, if they and the positions are all that the decoder gets.
        self.tokens: list[list[int]] | None = None
        if self._inputs.keys() == {"input_ids", "position_ids"}:
            self.tokens = self._inputs["input_ids"].tolist()
        # Only a pass of the whole call would number these tokens as stock does.
        self.has_skipped_pad = layout.skips_pad_itself and any(
            layout.pad in row[:-1] for row in self.tokens or ()
        )

    def _expanded(self, name: str, value: torch.Tensor) -> torch.Tensor:
        if value.shape[:2] == (self.rows, self.width):
            return value
        if value.shape[:2] == (1, self.width):
            return value.expand(self.rows, *value.shape[1:])
        # Stock models broadcast or reshape some other shapes.
        may_fit = value.numel() % self.width == 0 or value.shape[-1:] == (1,)
        raise (Unservable if may_fit else InvalidArgument)(
            f"`{name}` has shape {tuple(value.shape)}; give one entry for each of the "
            f"{self.width} new tokens in each of the {self.rows} rows"
        )

    def _read_positions(self) -> tuple[list[list[int]], int]:
        """Those of each row without its padding, and the greatest of all."""
        positions = self._inputs["position_ids"].cpu()
        if positions.ndim == 2:
            rows = positions.tolist()
            return self._unpadded(rows), max(map(max, rows))
        # -1 marks a token whose axes disagree.
        single = positions[..., 0].where((positions == positions[..., :1]).all(dim=2), -1)
        return self._unpadded(single.tolist()), int(positions.max())

    def _unpadded(self, rows: list[list[int]]) -> list[list[int]]:
        if not self.is_padded:
            return rows
        return [[row[c] for c in real] for row, real in zip(rows, self.real, strict=True)]

    def _extended(self, mask: torch.Tensor | None, cache: PagedCache) -> torch.Tensor | None:
        """A model without attention is given a mask of the new columns alone, or none."""
        if mask is None and cache.mask is not None:
            mask = cache.mask.new_ones(self.rows, self.width)
        if mask is None or mask.shape != (self.rows, self.width):
            return mask
        new = mask.cpu() != 0
        past = new.new_ones(self.rows, cache.columns) if cache.mask is None else cache.mask
        return torch.cat([past, new], dim=1)

    def read_masks(self, made: Any, layers: Iterable[CausalMask]) -> None:
        """Takes what a multimodal wrapper has made of the mask, and the decoder's own masks."""
        if any(isinstance(x, OtherMask) for x in (made.values() if type(made) is dict else [made])):
            real = self.mask
            if real is None:
                shape = self.rows, self.first_column + self.width
                real = torch.ones(shape, dtype=torch.bool, device="cpu")
            self.two_way = find_two_way(made, layers, real, self.width)

    def _checked_mask(self, mask: torch.Tensor | None, cache: PagedCache) -> torch.Tensor | None:
        if mask is None:
            unchanged = cache.mask is None
        else:
            expected = (self.rows, cache.columns + self.width)
            if mask.shape != expected:
                raise Unservable(
                    f"`attention_mask` has shape {tuple(mask.shape)}; give {expected}, to cover "
                    f"{cache.columns} cached and {self.width} new columns"
                )
            mask = mask.cpu() != 0
            past = mask[:, : cache.columns]
            unchanged = bool(past.all()) if cache.mask is None else past.equal(cache.mask)
        if not unchanged:
            raise InvalidArgument(
                "`attention_mask` must mark the same cached columns as padding as when they were "
                "computed; extend the earlier mask, or leave `cache` out"
            )
        return None if mask is None or (cache.mask is None and mask.all()) else mask

    def has_span_in_last(self, count: int) -> bool:
        """Whether any of the last `count` tokens of a row is seen by an earlier one."""
        rows = () if self.two_way is None else zip(self.two_way.spans, self.real, strict=True)
        return any(spans and spans[-1][1] > len(real) - count for spans, real in rows)

    @property
    def has_right_padding(self) -> bool:
        mask = self.mask
        return self.is_padded and mask is not None and bool(mask[~mask[:, -1]].any())

    @property
    def has_gaps(self) -> bool:
        """Whether any row has padding between two of its tokens."""
        mask = self.mask
        return mask is not None and bool(
            ((mask[:, 1:] > mask[:, :-1]).sum(1) + mask[:, 0] > 1).any()
        )

    def ids(self, starts: list[int], by_column: bool) -> list[list[int]]:
        """Ids that say all that the model is told about each token, for rows of `starts` so far.

        That is the vocabulary id for an ordinary token at its ordinary position, else a digest.
        With `by_column`, the model is also told each token's column, which counts padding. A token
        of a span depends on all the others, and so does its id.
        """
        ids = self._own_ids(starts, by_column)
        if self.two_way is None:
            return ids
        rows = zip(ids, self.two_way.spans, strict=True)
        return [_with_span_ids(row, spans, self.two_way.causal) for row, spans in rows]

    def _own_ids(self, starts: list[int], by_column: bool) -> list[list[int]]:
        if self.tokens is None or (by_column and self.mask is not None):
            return [self._digests(row, start, by_column) for row, start in enumerate(starts)]
        ids = list(self._unpadded(self.tokens))
        for row, (start, positions) in enumerate(zip(starts, self.positions, strict=True)):
            if positions != list(range(start, start + len(positions))):
                ids[row] = self._digests(row, start, by_column)
        return ids

    def _digests(self, row: int, start: int, by_column: bool) -> list[int]:
        ids = []
        content = {name: self._row_bytes(name, row) for name in self._inputs}
        places = zip(self.real[row], self.positions[row], strict=True)
        for usual, (column, position) in enumerate(places, start):
            padding = self.first_column + column - usual if by_column else 0
            if self.tokens is not None and position == usual and not padding:
                ids.append(self.tokens[row][column])
                continue
            parts = [
                name.encode() + lines[column].tobytes()
                for name, lines in content.items()
                if name != "position_ids" or position != usual
            ]
            ids.append(_digest_id(b"".join(parts) + (b"padding%d" % padding if padding else b"")))
        return ids

    def _row_bytes(self, name: str, row: int) -> Any:
        values = self._inputs[name][row]
        dense = values.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
        return dense.view(torch.uint8).view(self.width, -1).cpu().numpy()

    @functools.cached_property
    def _flat(self) -> dict[str, torch.Tensor]:
        return {name: value.flatten(0, 1) for name, value in self._inputs.items()}

    def gather(self, tokens: list[int] | None, rows: int) -> dict[str, torch.Tensor]:
        """The decoder's inputs for these flat indexes, laid out as `rows` rows; or all of them."""
        if tokens is None:
            inputs = dict(self._inputs)
            if "inputs_embeds" in inputs:  # A model may write to them, and may be run again.
                inputs["inputs_embeds"] = inputs["inputs_embeds"].clone()
        else:
            index = torch.tensor(tokens, device="cpu").view(rows, -1)
            inputs = {name: value[index] for name, value in self._flat.items()}
        if inputs["position_ids"].ndim == 3:
            inputs["position_ids"] = inputs["position_ids"].movedim(-1, 0)
        inputs["position_ids"] = inputs["position_ids"].contiguous()
        return inputs
