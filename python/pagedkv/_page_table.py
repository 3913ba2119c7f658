"""What `Step.page_table` returns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class PageTable:
    """What an engine that owns its tensors must do for a step. A page id holds for every layer.

    Attributes:
        copies: [pairs, 2]: whole pages to copy first, from and to.
        slots: Where to write each new token: page id * page_size + its place in the page.
        indptr, indices: Sequence i attends to the pages `indices[indptr[i] : indptr[i + 1]]`, its
            new tokens included. The first page may start before a window or chunk does.
        last_page_len: The tokens in the last page of each sequence.
    """

    copies: NDArray[np.int64]
    slots: NDArray[np.int64]
    indptr: NDArray[np.int32]
    indices: NDArray[np.int32]
    last_page_len: NDArray[np.int32]
