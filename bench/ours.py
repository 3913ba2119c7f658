"""pagedkv as a side: whole steps through the public interface, on shuffled pages."""

import functools
import math
import random
import time
from typing import Any

import numpy as np

import pagedkv
from bench.case import Array, Case, Data, Rotation
from bench.formats import TOLERANCE
from bench.side import Runner, Way

_threads = 0


def load(threads: int) -> str:
    global _threads
    _threads = threads
    return pagedkv.__version__


def layer(case: Case, format: Any) -> pagedkv.Layer:
    spread = np.random.default_rng(0).uniform(0.9, 1.1, (case.kv_heads, case.head_dim))
    constants: dict[str, Any] = {"key_center": spread - 1, "key_spread": spread}
    return pagedkv.Layer(
        query_heads=case.query_heads,
        kv_heads=case.kv_heads,
        head_dim=case.head_dim,
        format=format,
        value_dim=case.value_dim,
        window=case.window,
        latent=case.latent_dim is not None,
        **(constants if case.calibrated else {}),  # An older build, as a baseline, lacks them.
    )


def bytes_per_token(cache: pagedkv.Cache) -> float:
    """What a full page takes from an empty cache's budget, side data included."""
    page = cache.stats().page_size
    step = cache.step({cache.sequence(): page})
    used = cache.stats().used_bytes
    step.abort()
    return used / page


def bits_per_value(case: Case, format: str) -> float:
    cache = pagedkv.Cache([layer(case, format)], memory="1GiB", threads=1)
    return bytes_per_token(cache) / (case.kv_bytes(1) / case.stored_tokens)


def append(
    cache: pagedkv.Cache, sequence: pagedkv.Sequence, depth: int, k: Array, v: Array | None
) -> None:
    """Gives the same tokens to every layer, without attending."""
    with cache.step({sequence: len(k)}) as step:
        for index in range(depth):
            step.write(index, k, v)


class Stack:
    """A cache that holds a case's contexts once for each step of a rotation."""

    def __init__(self, format: str, data: Data, rotation: Rotation, threads: int) -> None:
        case = data.case
        self._data, self._depth = data, rotation.depth
        token_bytes = case.kv_bytes(bits_per_value(case, format)) / case.stored_tokens
        tokens = case.stored_tokens + 96 * len(case.lengths)  # Room for part-filled pages.
        self._cache = pagedkv.Cache(
            [layer(case, format)] * rotation.depth,
            memory=math.ceil(1.05 * token_bytes * tokens * rotation.layers) + (64 << 20),
            rewind=case.new if case.window else 0,
            threads=threads,
        )
        self._page = self._cache.stats().page_size
        self._holders: list[pagedkv.Step] = []
        self._batches = self._fill(rotation.steps)
        self._k = data.new_tokens(data.keys)
        self._v = None if case.latent_dim else data.new_tokens(data.values)
        self.out = np.zeros((*data.q.shape[:2], case.value_dim), np.float32)
        #: The part of the last `run` that went into opening and committing steps.
        self.bookkeeping_seconds = 0.0

    def _fill(self, steps: int) -> list[dict[pagedkv.Sequence, int]]:
        cache, case = self._cache, self._data.case
        # What has left the window is never read again, so all steps can have it in common.
        trunk = cache.sequence()
        if len(case.lengths) == 1:
            self._grow(trunk, 0, case.first_visible(case.lengths[0] - case.new), 8 * self._page)
        # Open steps take every free page and give them up one at a time in random order, which
        # shuffles the pages whatever the allocator's policy.
        while cache.fits(batch := {cache.sequence(): 1}):
            self._holders.append(cache.step(batch))
        random.Random(0).shuffle(self._holders)
        batches = []
        for _ in range(steps):
            prefix = trunk.fork()
            self._grow(prefix, 0, case.shared, self._page)
            batches.append({prefix.fork(): case.new for _ in case.lengths})
            for index, sequence in enumerate(batches[-1]):
                self._grow(sequence, index, case.lengths[index] - case.new, self._page)
        while self._holders:
            self._holders.pop().abort()
        return batches

    def _grow(self, sequence: pagedkv.Sequence, index: int, length: int, chunk: int) -> None:
        data = self._data
        for start in range(len(sequence), length, chunk):
            span = slice(start, min(start + chunk, length))
            k = data.pool[data.keys[index][span]]
            v = None if data.case.latent_dim else data.pool[data.values[index][span]]
            while self._holders and not self._cache.fits({sequence: len(k)}):
                self._holders.pop().abort()
            append(self._cache, sequence, self._depth, k, v)

    def run(self) -> None:
        q, k, v, out = self._data.q, self._k, self._v, self.out
        self.bookkeeping_seconds = 0.0
        for batch in self._batches:
            start = time.perf_counter()
            with self._cache.step(batch) as step:
                opened = time.perf_counter()
                for index in range(self._depth):
                    step.attend(index, q, k, v, out=out)
                attended = time.perf_counter()
            self.bookkeeping_seconds += opened - start + time.perf_counter() - attended

    def reset(self) -> None:
        self.out.fill(0)
        for batch in self._batches:
            for sequence, new in batch.items():
                sequence.truncate(len(sequence) - new)


def _build(format: str, data: Data, rotation: Rotation) -> Runner:
    stack = Stack(format, data, rotation, _threads)
    return Runner(stack.run, lambda: stack.out, stack.reset)


def ways(case: Case, storage: str) -> list[Way]:
    build = functools.partial(_build, storage)
    return [Way(storage, bits_per_value(case, storage), build, TOLERANCE[storage])]
