"""An engine that keeps its own tensors, in vLLM's layout, and attends on them in place.

`Engine` is the part to copy. A `Cache` on the device "external" tells it which pages to use, and
the operators write and attend. The rest grows a tree of 20 forked sequences, and checks every step
against dense attention over a private copy of each sequence.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import pagedkv
from pagedkv import ops

Array = NDArray[Any]
LAYERS, QUERY_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, PAGES = 4, 32, 4, 64, 16, 64
PAGE_BYTES = LAYERS * 2 * PAGE_SIZE * KV_HEADS * HEAD_DIM * 2  # Keys and values, in float16.


def attention(q: Array, k: Array, v: Array) -> Array:
    """Causal attention of the last tokens, to check the engine against."""
    keys, values = (x.astype(np.float32).swapaxes(0, 1)[:, None] for x in (k, v))
    groups = q.reshape(len(q), KV_HEADS, -1, HEAD_DIM).swapaxes(0, 1)
    visible = np.tri(len(q), len(k), len(k) - len(q), dtype=np.float32)[:, None]
    weights = np.exp(groups @ keys.swapaxes(2, 3) / HEAD_DIM**0.5) * visible
    out: Array = weights @ values / weights.sum(axis=3, keepdims=True)
    return out.swapaxes(0, 1).reshape(q.shape)


class Engine:
    def __init__(self) -> None:
        layer = pagedkv.Layer(
            query_heads=QUERY_HEADS, kv_heads=KV_HEADS, head_dim=HEAD_DIM, format="float16"
        )
        self.cache = pagedkv.Cache(
            [layer] * LAYERS, memory=PAGES * PAGE_BYTES, page_size=PAGE_SIZE, device="external"
        )
        shape = 2, LAYERS, self.cache.page_count, PAGE_SIZE, KV_HEADS, HEAD_DIM
        self.keys, self.values = (list(half) for half in np.full(shape, np.nan, np.float16))

    def forward(self, batch: dict[pagedkv.Sequence, int], q: Array, k: Array, v: Array) -> Array:
        """Attention for the new tokens. Tensors are [layers, tokens, heads, dim]."""
        lengths = [len(sequence) + count for sequence, count in batch.items()]
        query_starts = np.cumsum([0, *batch.values()])
        out = np.empty_like(q)
        with self.cache.step(batch) as step:
            table = step.page_table()
            # A fork gets its own copy of a shared page before it writes there.
            ops.copy_blocks(self.keys, self.values, table.copies)
            # The table lists all pages end to end, and the plan wants a row for each sequence.
            block_tables = np.full((len(batch), np.diff(table.indptr).max()), -1, np.int32)
            for row, pages in enumerate(np.split(table.indices, table.indptr[1:-1])):
                block_tables[row, : len(pages)] = pages

            plan = ops.plan_attention(query_starts, lengths, block_tables, PAGE_SIZE)
            for i, (keys, values) in enumerate(zip(self.keys, self.values, strict=True)):
                ops.reshape_and_cache_flash(k[i], v[i], keys, values, table.slots)
                ops.paged_attention(plan, q[i], keys, values, out=out[i])
        return out


class Scenario:
    """Numbered sequences in the engine, each with a dense copy of its keys and values."""

    def __init__(self) -> None:
        self.engine, self.rng = Engine(), np.random.default_rng(0)
        self.sequences = [self.engine.cache.sequence() for _ in range(4)]
        self.dense = [np.empty((2, LAYERS, 0, KV_HEADS, HEAD_DIM), np.float16)] * 4

    def append(self, counts: dict[int, int]) -> None:
        tokens = sum(counts.values())
        q = self.rng.random((LAYERS, tokens, QUERY_HEADS, HEAD_DIM), np.float32)
        kv = self.rng.random((2, LAYERS, tokens, KV_HEADS, HEAD_DIM)).astype(np.float16)
        out = self.engine.forward({self.sequences[i]: n for i, n in counts.items()}, q, *kv)
        start = 0
        for i, count in counts.items():
            rows, start = slice(start, start + count), start + count
            self.dense[i] = np.concatenate([self.dense[i], kv[:, :, rows]], axis=2)
            expected = list(map(attention, q[:, rows], *self.dense[i]))
            np.testing.assert_allclose(out[:, rows], expected, rtol=1e-5, equal_nan=False)

    def decode(self, *batches: list[int]) -> None:
        for batch in batches:
            self.append(dict.fromkeys(batch, 1))

    def fork(self, parent: int, at: int | None, count: int) -> None:
        self.sequences.append(self.sequences[parent].fork(at))
        self.dense.append(self.dense[parent][:, :, :at])
        self.append({len(self.sequences) - 1: count})

    def remove_last(self) -> None:
        """Drops a sequence, and checks the others with a token that is then taken back."""
        self.sequences.pop().close()
        self.dense.pop()
        if self.sequences:
            self.decode(list(range(len(self.sequences))))
        for i, sequence in enumerate(self.sequences):
            sequence.truncate(len(sequence) - 1)
            self.dense[i] = self.dense[i][:, :, :-1]

    def report(self, stage: str) -> None:
        pages = self.engine.cache.stats().used_bytes // PAGE_BYTES
        print(f"{stage}: {sum(map(len, self.sequences))} tokens in {pages} pages")


def main() -> None:
    run = Scenario()
    run.append({0: 60, 1: 88, 2: 17, 3: 4})
    run.report("prefill")
    for parent, count in (3, 35), (0, 20), (5, 102), (0, 3), (5, 71), (5, 20):
        run.fork(parent, None, count)
    run.report("fork at the end")
    run.decode([2, 4, 7, 6, 8, 9], [7, 6, 8, 9], [7, 1, 6, 2, 8, 4, 9])
    run.append({7: 10, 6: 2, 8: 3, 9: 4})
    run.report("decode")
    for fork in (1, 33, 11), (0, 60, 45), (0, 15, 14), (0, 16, 19), (0, 17, 19):
        run.fork(*fork)
    for at, count in (60, 8), (80, 10), (75, 11), (76, 45), (77, 14):
        run.fork(5, at, count)
    run.report("fork inside")
    run.decode([6, 11, 13, 9], [10, 16, 18, 19], [8, 15, 17, 12, 14])
    run.append({10: 10, 6: 2, 8: 3, 19: 4})
    run.report("decode")
    while run.sequences:
        run.remove_last()
    run.report("remove")
    print("Every step matched dense attention.")


if __name__ == "__main__":
    main()
