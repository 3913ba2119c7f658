"""Which outputs of a decoder call are read, and how the passes' results are put in their places."""

from bisect import bisect_left
from dataclasses import dataclass

import torch

from pagedkv.transformers._batch import Batch
from pagedkv.transformers._plan import Segment


@dataclass(frozen=True, slots=True)
class Reads:
    first: list[int]  # For each row, the first column that the caller reads.
    returned: int  # How many of the last columns the decoder returns. Those not read may be zeros.

    @staticmethod
    def of(logits_to_keep: int | torch.Tensor, batch: Batch, full_width: bool) -> "Reads":
        rows, width = batch.rows, batch.width
        if isinstance(logits_to_keep, torch.Tensor):
            return Reads(_first_selected(logits_to_keep.cpu(), rows, width), width)
        count = logits_to_keep if 0 < logits_to_keep < width else width
        return Reads([width - count] * rows, width if full_width else count)


def _first_selected(index: torch.Tensor, rows: int, width: int) -> list[int]:
    """Takes columns or a mask of them, for all rows or for each."""
    shapes = {(width,), (rows, width)} if index.dtype == torch.bool else {index.shape[:2]}
    if index.shape not in shapes or not index.ndim or not index.numel():
        return [0] * rows
    columns = torch.arange(width).where(index, width) if index.dtype == torch.bool else index
    first: list[int] = columns.where(columns >= 0, columns + width).amin(-1).view(-1).tolist()
    return first if len(first) == rows else [min(first)] * rows


class Outputs:
    """The last hidden state and then any others, each as [rows, returned columns, ...]."""

    def __init__(self, batch: Batch, reads: Reads) -> None:
        self._batch, self._returned = batch, reads.returned
        self._tensors: list[torch.Tensor | None] = []
        # For each row, how many of its real tokens come before the first that is read.
        self.unread = reads.first
        if batch.is_padded:
            self.unread = list(map(bisect_left, batch.real, reads.first))

    def take_whole(self, outputs: list[torch.Tensor | None]) -> None:
        """For a pass that ran the batch as it came."""
        if self._returned < self._batch.width:
            outputs = [x if x is None else x[:, -self._returned :] for x in outputs]
        self._tensors = outputs

    def take(
        self, pieces: list[tuple[Segment, int, int]], outputs: list[torch.Tensor | None]
    ) -> None:
        """Copies the outputs of (segment, start, stop) pieces to every row that reads them."""
        sources: list[int] = []
        targets: list[int] = []
        offset = 0
        for segment, start, stop in pieces:
            offset += stop - start
            for row in segment.rows:
                first = max(start, self.unread[row])
                origin = (row + 1) * self._returned - self._batch.width
                sources += range(offset - (stop - first), offset)
                targets += [origin + column for column in self._batch.real[row][first:stop]]
        if not self._tensors:
            self._tensors = [x if x is None else self._blank(x[0, 0]) for x in outputs]
        if sources:
            source, target = torch.tensor([sources, targets], device="cpu")
            for whole, part in zip(self._tensors, outputs, strict=True):
                if whole is not None and part is not None:
                    whole.flatten(0, 1)[target] = part.flatten(0, 1)[source].to(whole.dtype)

    def finish(self, example: torch.Tensor) -> list[torch.Tensor | None]:
        """`example` gives the shape of a hidden state, for a call of nothing but padding."""
        return self._tensors or [self._blank(example)]

    def _blank(self, like: torch.Tensor) -> torch.Tensor:
        return like.new_zeros(self._batch.rows, self._returned, *like.shape)
