"""The `Cache` that Transformers passes around. It holds sequences, and no tensors."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol

import torch
from transformers.cache_utils import Cache

from pagedkv import CannotRewind, InvalidArgument, Sequence, Step
from pagedkv.transformers._dispatch import PagedLayer, ReadableLayer, current
from pagedkv.transformers._encoder import EncoderKeys
from pagedkv.transformers._generation import is_generating
from pagedkv.transformers._scopes import Scope
from pagedkv.transformers._step_attender import StepAttender


@dataclass(eq=False, slots=True)
class Row:
    """A history without its padding. Rows of a batch share one for as long as they agree."""

    sequence: Sequence | None = None
    missed: bool = False  # A lookup fell short, so later chunks need not try.
    source: int = 0  # Which of the encoder's inputs it attends to.

    @property
    def length(self) -> int:
        return 0 if self.sequence is None else len(self.sequence)

    def fork(self, drop: int = 0) -> "Row":
        if self.sequence is None:
            return Row(source=self.source)
        return Row(self.sequence.fork(self.length - drop), self.missed, self.source)


@dataclass(frozen=True)
class Draft:
    """A step left open until it is known how many of its tokens stay."""

    step: Step
    sequence: Sequence
    count: int


class Owner(Protocol):
    def recompute(self, history: list[tuple[int, int]], scope: Scope | None) -> list[Row]:
        """The row that these (token, position) pairs make."""


def _attender() -> StepAttender:
    if not isinstance(current.attender, StepAttender):
        raise InvalidArgument(
            "this cache is held by pagedkv and works only with the enabled model that made it, "
            "called as a whole; leave `cache` out"
        )
    return current.attender


class PagedCache(Cache):
    """Transformers counts columns, padding included; each row's sequence holds real tokens only."""

    is_compileable = False
    is_croppable = True

    def __init__(self, owner: Owner, layer_count: int) -> None:
        layers: list[Any] = [PagedLayer()] * layer_count
        super().__init__(layers=layers)
        self.owner = owner
        self.recording = False  # Set when tokens may be drafts that `crop` takes back.
        self.is_assistants = False  # Whether it serves a model that only drafts for another.
        self.reset()

    def __repr__(self) -> str:
        return f"<pagedkv's cache of {len(self.rows)} rows and {self.columns} columns>"

    @property
    def layers(self) -> list[Any]:
        if self.encoder is None or current.attender is not None or not is_generating():
            return self._layers
        return [ReadableLayer(partial(self._read, index)) for index in range(len(self._layers))]

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self._layers = layers

    def _read(self, layer: int, row: int) -> tuple[torch.Tensor, ...]:
        """Padding comes out as zeros."""
        self.settle()
        sequence = self.rows[row].sequence
        assert sequence is not None and self.encoder is not None
        dtype = next(iter(self.encoder.layers.values()))[0].dtype
        real = slice(None) if self.mask is None else self.mask[row]
        parts = []
        for stored in map(torch.as_tensor, sequence.read(layer)):
            whole = stored.new_zeros(self.columns, *stored.shape[1:])
            whole[real] = stored
            parts.append(whole.transpose(0, 1).to(dtype))
        return tuple(parts)

    def reset(self) -> None:
        self.encoder: EncoderKeys | None = None
        self.rows: list[Row] = []
        self.columns = 0
        self.mask: torch.Tensor | None = None  # [rows, columns] on the host, if there is padding.
        self.scope: Scope | None = None  # None once new tokens must not be reused.
        self.draft: Draft | None = None
        self.checkpoints: dict[int, list[Row]] = {}  # By their number of columns.
        self._history: list[tuple[int, int]] = []  # The token and position of the first columns.

    def record(
        self, rows: list[Row], tokens: list[list[int]] | None, positions: list[list[int]]
    ) -> None:
        """Notes the rows before a call and what the call adds, so that `crop` can undo it."""
        self.checkpoints[self.columns] = rows
        is_plain = tokens is not None and len(rows) == 1 and len(tokens[0]) == len(positions[0])
        if tokens is not None and is_plain and len(self._history) == self.columns:
            self._history += zip(tokens[0], positions[0], strict=True)

    def stop_recording(self) -> None:
        self.recording, self.checkpoints, self._history = False, {}, []

    def settle(self, drop: int = 0) -> None:
        """Commits the open step, if any, without its last `drop` tokens."""
        draft, self.draft = self.draft, None
        if draft is not None and drop == draft.count:
            draft.step.abort()
        elif draft is not None:
            draft.step.commit({draft.sequence: list(range(draft.count - drop))})

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise InvalidArgument(
                f"crop({int(tokens_to_remove)}): give the tokens to remove as a negative number"
            )
        drop = min(-int(tokens_to_remove), self.columns)
        columns = self.columns - drop
        if self.draft is not None and self.mask is None and drop <= self.draft.count:
            self.settle(drop)
        else:
            self.settle()
            if drop:
                self.rows = self.checkpoints.get(columns) or self._rows_without(drop)
        self.columns, self.checkpoints = columns, {}
        del self._history[columns:]
        if self.mask is not None:
            self.mask = None if self.mask[:, :columns].all() else self.mask[:, :columns]

    def _rows_without(self, columns: int) -> list[Row]:
        counts = [columns] * len(self.rows)
        if self.mask is not None:
            counts = self.mask[:, -columns:].sum(dim=1).tolist()
        cuts = list(zip(self.rows, counts, strict=True))
        try:
            shorter = {(row, count): row.fork(count) for row, count in set(cuts)}
        except CannotRewind:
            # An assistant with its own tokenizer is taken back to any token at all.
            if len(self._history) < self.columns or len(self.rows) > 1 or self.encoder:
                raise
            return self.owner.recompute(self._history[:-columns], self.scope)
        return [shorter[cut] for cut in cuts]

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if not self.rows:
            return
        self.settle()
        order = torch.arange(len(self.rows), device="cpu")[torch.as_tensor(indices, device="cpu")]
        self.rows, self.checkpoints = [self.rows[i] for i in order.tolist()], {}
        if self.mask is not None:
            self.mask = None if self.mask[order].all() else self.mask[order]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.rows)).repeat_interleave(repeats))

    def __copy__(self) -> "PagedCache":
        self.settle()
        twin = object.__new__(PagedCache)
        vars(twin).update(vars(self))
        forks = {row: row.fork() for row in set(self.rows)}
        twin.rows, twin.checkpoints = [forks[row] for row in self.rows], {}
        twin._history = list(self._history)
        return twin

    def __deepcopy__(self, memo: object) -> "PagedCache":
        return copy.copy(self)

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument("a cache held by pagedkv cannot be pickled; copy.deepcopy forks it")

    def activate_past_recording(self, **_: Any) -> None:
        self.recording = True

    # What models ask about sizes. A pass runs a piece of a call, and is told where that begins.

    def get_seq_length(self, layer_idx: int = 0) -> int:
        attender = current.attender
        return attender.column.value if isinstance(attender, StepAttender) else self.columns

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    @property
    def batch_size(self) -> int:
        return len(self.rows) or -1

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    @property
    def is_sliding(self) -> list[bool]:
        return [False] * len(self._layers)

    is_linear = is_dummy = is_sliding

    # What layers call during a pass.

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Stores nothing: the attention call that follows writes and attends at once."""
        _attender().last_update = update = key_states, value_states
        return update

    def has_previous_state(
        self, layer_idx: int | None = None, state_idx: int | None = None
    ) -> bool:
        return True  # A new sequence has zeros, which is how these layers start.

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor:
        return _attender().state(("conv", layer_idx, state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor:
        return _attender().state(("recurrent", layer_idx, state_idx))

    def update_conv_state(
        self, conv_states: torch.Tensor, layer_idx: int, state_idx: int = 0, **_: Any
    ) -> torch.Tensor:
        return _attender().extend_conv(("conv", layer_idx, state_idx), conv_states)

    def update_recurrent_state(
        self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **_: Any
    ) -> torch.Tensor:
        return _attender().set_recurrent(("recurrent", layer_idx, state_idx), recurrent_states)

    def is_recording_past(self, layer_idx: int) -> bool:
        return self.recording if current.attender is None else _attender().per_token > 0

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0 if current.attender is None else _attender().stepwise

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """Columns are counted once for all layers."""
