"""Cross-attention, whose keys and values are held once for each input and not for each beam."""

from dataclasses import dataclass
from itertools import accumulate, groupby
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from pagedkv import InvalidArgument, ops
from pagedkv.transformers._errors import Unservable
from pagedkv.transformers._masks import OtherMask, Span


@dataclass(frozen=True)
class EncoderOutput:
    """As one call of the decoder is given it."""

    states: torch.Tensor  # [rows, positions, channels]
    mask: torch.Tensor | None  # [rows, positions]

    def check(self, rows: int) -> None:
        for name, tensor, rank in (
            ("hidden_states", self.states, 3),
            ("attention_mask", self.mask, 2),
        ):
            if tensor is not None and (tensor.ndim != rank or tensor.shape[0] != rows):
                raise Unservable(
                    f"`encoder_{name}` has shape {tuple(tensor.shape)}; give {rank} dimensions, "
                    f"starting with the {rows} rows"
                )

    def rows_equal(self, a: int, b: int) -> bool:
        if self.mask is not None and not self.mask[a].equal(self.mask[b]):
            return False
        return self.states[a].equal(self.states[b])


class EncoderKeys:
    """Those of one request. A copy of its cache shares them, since they never change.

    Attributes:
        sources: For each row of the first call, the number of its input.
        layers: By the layer's index, keys and values as [inputs, positions, heads, dim]. In memory,
            the positions of a head lie together.
    """

    def __init__(self, given: EncoderOutput) -> None:
        # Transformers puts the beams and the samples of an input next to one another.
        is_new = [
            row == 0 or not given.rows_equal(row - 1, row) for row in range(len(given.states))
        ]
        self.sources = [count - 1 for count in accumulate(is_new)]
        self.layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.visible: dict[int, list[Span]] = {}  # It has an entry for each input that is held.
        self._mask = None if given.mask is None else given.mask[torch.tensor(is_new)] != 0
        self._stand_ins: dict[int, dict[int, SimpleNamespace]] = {}  # By the rows of a pass.
        self._planned: tuple[list[int], int, ops.AttentionPlan] | None = None

    def check(self, given: EncoderOutput, sources: list[int]) -> None:
        """Stock too ignores the states of later calls, but it applies what fits of their masks."""
        if self._mask is None or given.mask is None:
            is_same = all(mask is None or mask.all() for mask in (self._mask, given.mask))
        else:
            is_same = self._mask[sources].equal(given.mask[:, : self._mask.shape[1]] != 0)
        if not is_same:
            raise InvalidArgument(
                "the encoder's `attention_mask` must stay as it was when `cache` was filled; "
                "pass the earlier mask, or leave `cache` out"
            )

    def store(self, layer: int, sources: list[int], k: torch.Tensor, v: torch.Tensor) -> None:
        count = self.sources[-1] + 1
        if sources == list(range(count)):
            self.layers[layer] = k.contiguous().transpose(1, 2), v.contiguous().transpose(1, 2)
            return
        if layer not in self.layers:
            with torch.inference_mode(False):  # Passes in either mode may write to them.
                keys, values = (x.new_zeros(count, *x.shape[1:]).transpose(1, 2) for x in (k, v))
            self.layers[layer] = keys, values
        for held, new in zip(self.layers[layer], (k, v), strict=True):
            held[sources] = new.transpose(1, 2)

    def stand_ins(self, rows: int) -> dict[int, SimpleNamespace]:
        """For the layers of stock's cache, as [rows, heads, positions, dim].

        A layer reads them only to hand them to attention, which ignores them. So they need no more
        than the right shape.
        """
        if rows not in self._stand_ins:
            self._stand_ins[rows] = {
                layer: SimpleNamespace(keys=_first_for(rows, k), values=_first_for(rows, v))
                for layer, (k, v) in self.layers.items()
            }
        return self._stand_ins[rows]

    def plan(
        self, sources: list[int], tokens: int, visible: dict[int, list[Span]]
    ) -> ops.AttentionPlan:
        """Each input is one block, and its rows are one request, so its keys are read once."""
        planned = self._planned
        if planned is not None and planned[:2] == (sources, tokens):
            return planned[2]
        runs = [(source, tokens * len(list(rows))) for source, rows in groupby(sources)]
        seen = [visible[source] for source, count in runs for _ in range(count)]
        positions = next(iter(self.layers.values()))[0].shape[1]
        plan = ops.plan_attention(
            [0, *accumulate(count for _, count in runs)],
            [positions] * len(runs),
            [[source] for source, _ in runs],
            positions,
            visible=(
                [0, *accumulate(map(len, seen))],
                np.array([span for spans in seen for span in spans], np.int64).reshape(-1, 2),
            ),
        )
        self._planned = sources, tokens, plan
        return plan


def _first_for(rows: int, held: torch.Tensor) -> torch.Tensor:
    return held[:1].transpose(1, 2).expand(rows, -1, -1, -1)


class CrossAttender:
    """The cross-attention of one pass, whose rows are the call's `rows`, of these `sources`."""

    def __init__(
        self, keys: EncoderKeys, given: EncoderOutput, rows: list[int], sources: list[int]
    ) -> None:
        self.keys, self.sources = keys, sources
        self.has_keys = all(source in keys.visible for source in sources)
        self.cached_layers = keys.stand_ins(len(rows)) if self.has_keys else {}
        self._given, self._rows = given, rows
        self._visible = keys.visible
        self._plan: ops.AttentionPlan | None = None

    def inputs(self) -> dict[str, torch.Tensor]:
        """The decoder's arguments. Once the keys are held, only the shape of the states counts."""
        states, mask = self._given.states, self._given.mask
        if self._rows != list(range(states.shape[0])):
            count = len(self._rows)
            states = states[:1].expand(count, -1, -1) if self.has_keys else states[self._rows]
            mask = None if mask is None else mask[self._rows]
        inputs = {"encoder_hidden_states": states}
        return inputs if mask is None else inputs | {"encoder_attention_mask": mask}

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: Any,
        **scores: Any,
    ) -> torch.Tensor:
        """Takes q as [rows * tokens, heads, dim], and k and v as the model has them."""
        if not self.has_keys:
            self.keys.store(layer, self.sources, k, v)
        if self._plan is None:
            if not self.has_keys:
                self._visible = dict(zip(self.sources, _visible(mask, k), strict=True))
            self._plan = self.keys.plan(
                self.sources, q.shape[0] // len(self.sources), self._visible
            )
        keys, values = self.keys.layers[layer]
        out: torch.Tensor = ops.paged_attention(self._plan, q, keys, values, **scores)
        return out

    def finish(self) -> None:
        if not self.has_keys:
            self.keys.visible.update(self._visible)


def _visible(mask: OtherMask | None, k: torch.Tensor) -> list[list[Span]]:
    """The runs of keys that each row sees."""
    rows, _, positions, _ = k.shape
    real = None if mask is None else mask.real_keys
    if real is None:
        return [[(0, positions)]] * rows
    if real.shape != (rows, positions) or not real.any(dim=1).all():
        raise Unservable(
            f"the encoder's `attention_mask` must cover its {positions} positions, and leave each "
            "row one at least"
        )
    edges = [row.nonzero()[:, 0].tolist() for row in torch.nn.functional.pad(real, (1, 1)).diff()]
    return [list(zip(row[::2], row[1::2], strict=True)) for row in edges]
