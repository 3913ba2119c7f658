"""Random batches in an engine's blocks, and what plain attention makes of them."""

import numpy as np

import reference


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def mask_by_rule(queries, keys, causal=True, window=None, chunk=None):
    own, key = np.arange(keys - queries, keys)[:, None], np.arange(keys)
    mask = (key <= own) | (not causal)
    if window is not None:
        mask &= abs(own - key) < window
    if chunk is not None:
        mask &= own // chunk == key // chunk
    return mask


def random_mask(rng, queries, keys):
    """Rows that are unrelated, or that are causal over cells of which some are empty."""
    runs = rng.random((queries, keys)) < pick(rng, 0.02, 0.3)
    unrelated = (runs.cumsum(axis=1) + rng.integers(2, size=(queries, 1))) % 2 == 1
    with_holes = mask_by_rule(queries, keys, window=pick(rng, None, 40)) & unrelated[:1]
    return np.where(rng.random((queries, 1)) < pick(rng, 0, 0.2, 1), unrelated, with_holes)


def as_ranges(masks):
    rows = [
        np.flatnonzero(np.diff(row, prepend=False, append=False)).reshape(-1, 2)
        for mask in masks
        for row in mask
    ]
    return np.cumsum([0, *map(len, rows)]), np.concatenate([np.empty((0, 2), int), *rows])


class Batch:
    """Ragged requests on shuffled blocks. Some are empty, and some begin with another's blocks."""

    def __init__(self, rng, block_size, longest=300):
        self.block_size = block_size
        requests = pick(rng, 0, 1, 2, 3, 4, 6)
        self.lengths = [pick(rng, 0, 1, *rng.integers(longest, size=6)) for _ in range(requests)]
        self.counts = [pick(rng, 0, 1, 1, 1, 2, 5, 19, 70) for _ in range(requests)]
        self.starts = np.cumsum([0, *self.counts])
        width = -(-longest // block_size)
        self.blocks = requests * width + 1
        self.tables = rng.permutation(self.blocks)[1:].reshape(requests, width)
        for row in self.tables[1:]:
            shared = pick(rng, 0, rng.integers(width + 1))
            row[:shared] = self.tables[0, :shared]

        shapes = list(zip(self.counts, self.lengths, strict=True))
        if rng.random() < 0.3:
            self.masks = [random_mask(rng, *shape) for shape in shapes]
            self.options = {"visible": as_ranges(self.masks)}
        else:
            self.options = {
                "causal": pick(rng, True, True, False),
                "window": pick(rng, None, None, 1, 7, 100),
                "chunk": pick(rng, None, None, None, 1, 24, 128),
            }
            self.masks = [mask_by_rule(*shape, **self.options) for shape in shapes]

        self.slots = [
            row[np.arange(n) // block_size] * block_size + np.arange(n) % block_size
            for row, n in zip(self.tables, self.lengths, strict=True)
        ]
        #: The slots that some query sees. Engines leave anything in the others, and in the entries
        #: of blocks that have none.
        self.seen = np.zeros(self.blocks * block_size, bool)
        for row, slots, mask in zip(self.tables, self.slots, self.masks, strict=True):
            keys = np.flatnonzero(mask.any(axis=0))
            self.seen[slots[keys]] = True
            row[~np.isin(np.arange(width), keys // block_size)] = pick(rng, -1, 2**31 - 1)

    @property
    def arguments(self):
        return self.starts, self.lengths, self.tables, self.block_size

    def expected(self, q, keys, values, **scoring):
        """(out, lse), given `keys` and `values` as [slots, heads, dim]."""
        out = np.zeros((self.starts[-1], q.shape[1], values.shape[2]))
        lse = np.full(out.shape[:2], -np.inf)
        for start, slots, mask in zip(self.starts, self.slots, self.masks, strict=False):
            if (sighted := mask.any(axis=1)).any():
                rows = slice(start, start + len(mask))
                filled = mask | ~sighted[:, None]
                results = reference.attention(
                    q[rows], keys[slots], values[slots], mask=filled, **scoring
                )
                out[rows][sighted], lse[rows][sighted] = (each[sighted] for each in results)
        return out, lse


def random_scoring(rng, heads):
    choices = {
        "scale": 0.11,
        "softcap": 1.5,
        "sink_logits": rng.normal(size=heads).astype(np.float32),
        "alibi_slopes": rng.random(heads, np.float32) / 8,
    }
    return {name: value for name, value in choices.items() if rng.random() < 0.3}
