"""What `Step.page_table` returns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class PageTable:
    """Tells an engine that owns its tensors where a step's tokens are.

    `Step.page_table` returns it. A page id is valid in every layer.

    Attributes:
        copies: The pairs (from, to) of whole pages to copy before anything is written.
        slots: Where to write each new token: page id * page_size + its offset in the page.
        indptr: Sequence i attends to the pages `indices[indptr[i] : indptr[i + 1]]`.
        indices: The page ids of each sequence in turn, including those of its new tokens. A first
            page may start before a window or chunk does.
        last_page_len: The number of tokens in each sequence's last page.
    """

    copies: NDArray[np.int64]
    slots: NDArray[np.int64]
    indptr: NDArray[np.int32]
    indices: NDArray[np.int32]
    last_page_len: NDArray[np.int32]
