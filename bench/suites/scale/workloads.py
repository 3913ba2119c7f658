"""What the scale suite times, in a worker. These caches are external, so they have no tensors."""

import ctypes
import functools
import itertools
import random
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

import pagedkv
from bench.session import timed
from bench.suites.scale import growth

Item = TypeVar("Item")

PAGE = 32
PROMPT_PAGES = 64
_PROMPT = PROMPT_PAGES * PAGE
_PAGES_PER_SEQUENCE = 100  # What the prompts leave is cached.
CALLS = 500  # In one timing.
_BATCH = 20
CHAIN_TOKENS = 5000


def _cache(pages: int) -> pagedkv.Cache:
    layer = pagedkv.Layer(query_heads=1, kv_heads=1, head_dim=2, format="float16")
    return pagedkv.Cache([layer], memory=pages * PAGE * 8, page_size=PAGE, device="external")


def _prompt(number: int) -> NDArray[np.int64]:
    return np.arange(_PROMPT, dtype=np.int64) + number * 2654435761 % 2**32 * _PROMPT


def _time_each(work: Callable[[Item], None], items: Iterable[Item]) -> float:
    return timed(lambda: list(map(work, items)))


class _HeapInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def _heap_bytes() -> int:
    """What glibc has handed out. The resident size would hide what earlier suites freed."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _HeapInfo
    counts = mallinfo2().counts
    return int(counts[4] + counts[7])  # hblkhd and uordblks.


class _Server:
    """A full cache. Each operation picks its sequences at random, and returns seconds."""

    def __init__(self, pages: int) -> None:
        sequences = pages // _PAGES_PER_SEQUENCE
        self.cache = _cache(pages)
        self.wrong = 0
        self._random, self._numbers = random.Random(0), itertools.count()
        self._live = [self._prefill(_prompt(next(self._numbers))) for _ in range(sequences)]
        for number, sequence in enumerate(self._live):  # So that they need pages at the same rate.
            self.cache.step({sequence: [7] * (1 + number % PAGE)}).commit()
        while self.cache.stats().free_bytes:
            self._prefill(_prompt(next(self._numbers))).close()

    def _prefill(self, prompt: NDArray[np.int64]) -> pagedkv.Sequence:
        sequence = self.cache.sequence(prompt)
        self.cache.step({sequence: prompt}).commit()
        return sequence

    def lookup(self) -> float:
        prompts = [_prompt(self._random.randrange(len(self._live))) for _ in range(CALLS)]
        before = self.cache.stats().hit_tokens
        seconds = _time_each(lambda prompt: self.cache.sequence(prompt).close(), prompts)
        self.wrong += self.cache.stats().hit_tokens - before != CALLS * (_PROMPT - 1)
        return seconds

    def step(self) -> float:
        batches = [self._random.sample(self._live, _BATCH) for _ in range(CALLS // _BATCH)]

        def decode(batch: list[pagedkv.Sequence]) -> None:
            with self.cache.step({sequence: [7] for sequence in batch}) as step:
                step.page_table()

        return _time_each(decode, batches)

    def fork(self) -> float:
        parents = self._random.choices(self._live, k=CALLS)
        return _time_each(lambda parent: parent.fork(_PROMPT).close(), parents)

    def evict(self) -> float:
        prompts = [_prompt(next(self._numbers)) for _ in range(CALLS)]
        before = self.cache.stats().evicted_pages
        seconds = _time_each(lambda prompt: self._prefill(prompt).close(), prompts)
        self.wrong += self.cache.stats().evicted_pages - before != CALLS * PROMPT_PAGES
        return seconds


def _grow(cache: pagedkv.Cache, sequence: pagedkv.Sequence, steps: int) -> None:
    for _ in range(steps):
        cache.step({sequence: [7]}).commit()


def _chain(depth: int) -> Callable[[], float]:
    """Times a fork and a step at the end of a chain of forks, all alive."""
    cache = _cache(2 * CHAIN_TOKENS)
    chain = [cache.sequence()]
    for _ in range(depth):
        chain.append(chain[-1].fork())
        _grow(cache, chain[-1], CHAIN_TOKENS // depth)
    return lambda: _time_each(lambda _: _grow(cache, chain[-1].fork(), 1), range(CALLS))


def _aged(steps: int) -> Callable[[], float]:
    cache = _cache(100_000)
    sequence = cache.sequence()
    _grow(cache, sequence, steps)
    return functools.partial(timed, lambda: _grow(cache, sequence, CALLS))


_servers: dict[int, _Server] = {}
_wrong_growths: list[int] = []
_timers: dict[tuple[str, int], Callable[[], float]] = {}


def _checked(case: Callable[[int], tuple[float, bool]], size: int) -> float:
    seconds, is_right = case(size)
    if not is_right:
        _wrong_growths.append(size)
    return seconds


def load(threads: int) -> str:
    return pagedkv.__version__


def fill(pages: int) -> float:
    """Makes the full cache of that size, and returns the heap bytes that each page takes."""
    before = _heap_bytes()
    _servers[pages] = _Server(pages)
    return (_heap_bytes() - before) / pages


def prepare(case: str, size: int) -> None:
    """The cases that use a full cache need `fill(size)` first."""
    if case in growth.CASES:
        _timers[case, size] = functools.partial(_checked, growth.CASES[case], size)
        return
    build = {"chain": _chain, "steps": _aged}.get(case)
    _timers[case, size] = build(size) if build else getattr(_servers[size], case)


def sample(case: str, size: int) -> float:
    return _timers[case, size]()


def wrong_answers() -> int:
    return len(_wrong_growths) + sum(server.wrong for server in _servers.values())
