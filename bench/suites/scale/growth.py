"""Work that must grow in step with its size. Each case gives seconds, and whether it was right."""

from collections.abc import Sequence

import numpy as np

import pagedkv
from bench.session import timed

PROMPT_TOKENS = 512
CHUNK_TOKENS = 512
_DIM = 16


class _Keys(pagedkv.Store):
    """Keeps no values, so that the time is the cache's own."""

    def __init__(self) -> None:
        self.keys: dict[str, None] = {}

    def contains(self, keys: Sequence[str]) -> list[bool]:
        return [key in self.keys for key in keys]

    def get(self, keys: Sequence[str]) -> list[None]:
        return [None] * len(keys)

    def put(self, keys: Sequence[str], values: Sequence[bytes]) -> list[bool]:
        self.keys.update(dict.fromkeys(keys))
        return [True] * len(keys)


def _cache(*stores: pagedkv.Store, windows: Sequence[int | None] = (None,)) -> pagedkv.Cache:
    layers = [
        pagedkv.Layer(query_heads=1, kv_heads=1, head_dim=_DIM, format="float16", window=window)
        for window in windows
    ]
    return pagedkv.Cache(layers, memory="1GiB", threads=1, model_id="scale", stores=stores)


def parents(sequences: int) -> tuple[float, bool]:
    """A whole step, in which each sequence gets a root with two leaves and keeps the second."""
    cache = _cache()
    batch = {cache.sequence(): 3 for _ in range(sequences)}
    trees, paths = dict.fromkeys(batch, (-1, 0, 0)), dict.fromkeys(batch, (0, 2))
    values = np.tile(np.array([0, 2, 4], np.float32)[:, None, None], (sequences, 1, _DIM))
    out = np.zeros_like(values)

    def run() -> None:
        step = cache.step(batch, parents=trees)
        step.attend(0, out, values, values, out=out)
        step.commit(paths)

    return timed(run), bool(np.allclose(out, values / 2))


def admit(requests: int) -> tuple[float, bool]:
    """Each request is looked up, joins the batch, and is put to `fits` with all before it."""
    cache = _cache()
    prompts = [list(range(number, number + PROMPT_TOKENS)) for number in range(requests)]
    batch: dict[pagedkv.Sequence, list[int]] = {}
    answers = []

    def run() -> None:
        for prompt in prompts:
            sequence = cache.sequence(prompt)
            batch[sequence] = prompt[len(sequence) :]
            answers.append(cache.fits(batch))

    return timed(run), all(answers)


def reserve(requests: int) -> tuple[float, bool]:
    """The same, but each admitted request holds its pages in a step, so `fits` gets it alone."""
    cache = _cache()
    prompts = [list(range(number, number + PROMPT_TOKENS)) for number in range(requests)]
    batch: dict[pagedkv.Sequence, int] = {}

    def run() -> None:
        held = []
        for prompt in prompts:
            sequence = cache.sequence(prompt)
            rest = len(prompt) - len(sequence)
            if cache.fits({sequence: rest}):
                held.append(cache.step({sequence: rest}))
                batch[sequence] = rest
        for step in held:
            step.abort()

    return timed(run), len(batch) == requests and cache.fits(batch)


def star(nodes: int) -> tuple[float, bool]:
    """With queries of zeros, each leaf gives the mean of its own value and the root's."""
    cache = _cache()
    sequence, tree = cache.sequence(), np.minimum(np.arange(nodes) - 1, 0)
    values = np.repeat(np.arange(nodes) % 1000, _DIM).astype(np.float32).reshape(nodes, 1, _DIM)
    out = np.zeros_like(values)

    def run() -> None:
        step = cache.step({sequence: nodes}, parents={sequence: tree})
        step.attend(0, out, values, values, out=out)
        step.commit({sequence: [0, nodes - 1]})

    return timed(run), bool(np.allclose(out, values / 2))


def _write(cache: pagedkv.Cache, layers: int, tokens: int) -> None:
    sequence, rows = cache.sequence(), np.ones((CHUNK_TOKENS, 1, _DIM), np.float16)
    for start in range(0, tokens, CHUNK_TOKENS):
        with cache.step({sequence: np.arange(start, start + CHUNK_TOKENS)}) as step:
            for layer in range(layers):
                step.write(layer, rows, rows)
        if start % (64 * CHUNK_TOKENS) == 0:  # Otherwise these steps would outrun the queue.
            cache.flush()
    cache.flush()


def stored(tokens: int) -> tuple[float, bool]:
    """One sequence of a full and a windowed layer, with all of its records."""
    store = _Keys()
    cache = _cache(store, windows=(None, 128))
    return timed(lambda: _write(cache, 2, tokens)), len(store.keys) == 2 * tokens // 64


def headless(tokens: int) -> tuple[float, bool]:
    """A look-up of a prompt whose first record the store has forgotten."""
    store = _Keys()
    _write(_cache(store), 1, tokens)
    del store.keys[next(iter(store.keys))]
    cache, prompt, hits = _cache(store), np.arange(tokens + 1), []
    return timed(lambda: hits.append(len(cache.sequence(prompt)))), hits == [0]


CASES = {case.__name__: case for case in (parents, admit, reserve, star, stored, headless)}
