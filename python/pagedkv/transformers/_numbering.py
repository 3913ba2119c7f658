"""The positions that a decoder gives its tokens when a call has no `position_ids`.

A pass runs only a piece of the call, so the decoder cannot be left to count them.
"""

from enum import Enum, auto

import torch


class Numbering(Enum):
    BY_COLUMN = auto()
    BY_MASK = auto()  # Masked columns do not count, as in OPT.
    AFTER_PAD = auto()  # They start past the pad token's id, and skip that token, as in RoBERTa.

    def positions(
        self, tokens: torch.Tensor, mask: torch.Tensor | None, before: int, pad: int | None
    ) -> torch.Tensor | None:
        """None if they cannot be told.

        Args:
            tokens: The ids or the embeddings of the new columns.
            mask: It covers the columns `before` them too.
        """
        if self is Numbering.AFTER_PAD:
            if pad is None or tokens.ndim != 2:
                return None
            is_counted = tokens != pad
            return (is_counted.cumsum(dim=1) + before) * is_counted + pad
        if self is Numbering.BY_MASK and mask is not None:
            return (mask.cumsum(dim=1)[:, before:] - 1).clamp(min=0).to(tokens.device)
        return torch.arange(before, before + tokens.shape[1], device=tokens.device).unsqueeze(0)
