"""What a scheduler asks without waiting: match, prefetch, stores=False and last_store_error."""

import threading

import numpy as np
import pytest

import pagedkv
from dict_store import DictStore
from toy import STATES, Toy, assert_same_bits, every_kind, layer

PAGE_BYTES = 256 * 32


class Gated(DictStore):
    """Its reads wait for `go`. It notes the threads that call it."""

    def __init__(self, toy, *prompts):
        super().__init__()
        self.callers, self.reading, self.go = set(), threading.Event(), threading.Event()
        for prompt in prompts:
            toy.serve(toy.cache(stores=[self]), prompt)
        self.callers.clear()

    def contains(self, keys):
        self.callers.add(threading.get_ident())
        return super().contains(keys)

    def get(self, keys):
        self.callers.add(threading.get_ident())
        self.reading.set()
        assert self.go.wait(60)
        return super().get(keys)


@pytest.mark.parametrize("states", [[], STATES])
def test_match_tells_the_hit_and_changes_nothing(states):
    toy = Toy(every_kind("int8"), states)
    cache = toy.cache()
    toy.serve(cache, range(100), scope="tenant")[0].close()
    before = cache.stats()
    prompts = [range(101), range(100), np.arange(50), [*range(70), -1, -1], [7, 8], []]
    expected = [100, 0, 0, 0, 0, 0] if states else [100, 99, 49, 70, 0, 0]
    assert [cache.match(prompt, scope="tenant") for prompt in prompts] == expected
    assert cache.match(range(101)) == 0
    assert cache.stats() == before
    assert [len(cache.sequence(prompt, scope="tenant")) for prompt in prompts] == expected


def test_match_keeps_nothing_from_eviction():
    toy = Toy([layer()])
    cache = toy.cache(memory=8 * PAGE_BYTES)
    for first in (0, 1000):
        toy.serve(cache, range(first, first + 128))[0].close()
    assert [cache.match(range(129)) for _ in range(5)] == [128] * 5
    toy.serve(cache, range(2000, 2128))
    assert (cache.match(range(129)), cache.match(range(1000, 1129))) == (0, 128)


@pytest.mark.parametrize("states", [[], STATES])
def test_a_prefetch_brings_the_hit_while_steps_go_on(states):
    toy = Toy(every_kind("float16"), states)
    store = Gated(toy, range(200))
    cache = toy.cache(stores=[store])
    prefetch = cache.prefetch(range(210))
    assert store.reading.wait(60)
    toy.run(cache, cache.sequence(range(500, 520), stores=False), range(500, 520))
    assert not prefetch.done()
    assert cache.match(range(210)) == len(cache.sequence(range(210), stores=False)) == 0
    store.go.set()
    prefetch.wait()
    assert prefetch.done() and cache.match(range(210)) == 200
    cache.flush()
    stats = cache.stats()
    assert (stats.used_bytes, stats.lookup_tokens, stats.hit_tokens) == (0, 230, 0)
    fetched = cache.sequence(range(210), stores=False)
    plain = toy.cache()
    computed, _ = toy.serve(plain, range(200))
    assert_same_bits(toy.run(cache, fetched, range(9)), toy.run(plain, computed, range(9)))
    assert threading.get_ident() not in store.callers


@pytest.mark.parametrize("spills", [False, True])
def test_a_step_takes_its_pages_from_a_prefetch(spills, tmp_path):
    toy = Toy([layer()])
    store = Gated(toy, range(1024))
    spill = pagedkv.Spill(tmp_path) if spills else None
    cache = toy.cache(memory=40 * PAGE_BYTES, stores=[store], spill=spill)
    prefetch = cache.prefetch(range(1025))
    assert store.reading.wait(60)
    assert cache.stats().used_bytes == 32 * PAGE_BYTES
    sequence = cache.sequence()
    toy.run(cache, sequence, range(5000, 5960))
    assert not prefetch.done() and cache.stats().spilled_bytes == 0
    store.go.set()
    prefetch.wait()
    hit = cache.sequence(range(1025), stores=False)
    assert len(hit) == 10 * 32
    assert_same_bits(hit.read(0), toy.inputs(0, range(320)))
    assert_same_bits(sequence.read(0), toy.inputs(0, range(5000, 5960)))


@pytest.mark.parametrize("states", [[], [pagedkv.State((8192,), "float32")]])
def test_fits_counts_the_pages_of_a_prefetch_and_leaves_them(states):
    toy = Toy([layer()], states)
    store = Gated(toy, range(1024))
    cache = toy.cache(memory=40 * PAGE_BYTES, stores=[store])
    sequence = cache.sequence()
    idle = [cache.fits({sequence: 32 * pages}) for pages in range(1, 45)]
    assert 30 < sum(idle) <= 40
    prefetch = cache.prefetch(range(1025))
    assert store.reading.wait(60)
    assert [cache.fits({sequence: 32 * pages}) for pages in range(1, 45)] == idle
    store.go.set()
    prefetch.wait()
    assert (cache.match(range(1025)), cache.last_store_error()) == (1024, None)


def test_a_look_up_takes_its_pages_from_a_prefetch():
    toy = Toy([layer()])
    store = Gated(toy, range(1024), range(5000, 6024))
    cache = toy.cache(memory=40 * PAGE_BYTES, stores=[store])
    cache.prefetch(range(1025))
    assert store.reading.wait(60)
    store.get = lambda keys: DictStore.get(store, keys)  # Only the prefetch is held up.
    hit = cache.sequence(range(5000, 6025))
    store.go.set()
    assert_same_bits(hit.read(0), toy.inputs(0, range(5000, 6024)))


def test_a_prefetch_that_keeps_losing_its_pages_says_so():
    toy = Toy([layer()])
    store, turns = Gated(toy, range(1024)), threading.Semaphore(0)
    store.go.wait = lambda seconds: turns.acquire(timeout=seconds)
    cache = toy.cache(memory=40 * PAGE_BYTES, stores=[store])
    prefetch = cache.prefetch(range(1025))
    for _ in range(3):
        assert store.reading.wait(60)
        store.reading.clear()
        cache.step({cache.sequence(): 1000}).abort()
        turns.release()
    prefetch.wait()
    assert cache.last_store_error() == "a prefetch was dropped: steps kept needing its pages"


def test_a_prefetch_does_not_spill(tmp_path):
    toy = Toy([layer()])
    store = Gated(toy, range(1024))
    store.go.set()
    cache = toy.cache(memory=8 * PAGE_BYTES, stores=[store], spill=pagedkv.Spill(tmp_path))
    cache.prefetch(range(1025)).wait()
    assert cache.match(range(1025)) == 256


def test_prefetches_wait_for_the_store_side_by_side():
    toy = Toy([layer()])
    prompts = [range(1000 * n, 1000 * n + 129) for n in range(20)]
    store, together = Gated(toy, *prompts), threading.Barrier(4, timeout=60)
    store.go.wait = lambda _: together.wait() >= 0
    cache = toy.cache(stores=[store])
    for prefetch in [cache.prefetch(prompt) for prompt in prompts]:
        prefetch.wait()
    assert [cache.match(prompt) for prompt in prompts] == [128] * 20


def test_a_prefetch_ends_with_its_cache_and_needs_no_store():
    toy = Toy([layer()])
    assert toy.cache().prefetch(range(100)).done()
    store = Gated(toy, range(200))
    cache = toy.cache(stores=[store])
    prefetches = [cache.prefetch(range(200)) for _ in range(20)]
    assert store.reading.wait(60)
    del cache
    store.go.set()
    for prefetch in prefetches:
        prefetch.wait()


def test_the_last_failure_of_a_store_is_kept():
    class Failing(DictStore):
        def contains(self, keys):
            raise ConnectionError("no route")

        def put(self, keys, values):
            return [False] * len(keys)

    toy, sound = Toy([layer()]), DictStore()
    assert toy.cache().last_store_error() is None
    cache = toy.cache(stores=[sound, Failing()])
    assert cache.last_store_error() is None
    cache.prefetch(range(100)).wait()
    assert cache.last_store_error() == "store 1 failed in contains: ConnectionError: no route"
    toy.run(cache, cache.sequence(), range(64))
    cache.flush()
    assert cache.last_store_error() == "store 1 failed in put for 1 of 1 keys"

    sound.entries = {key: value[:-1] for key, value in sound.entries.items()}
    cache = toy.cache(stores=[sound])
    assert len(cache.sequence(range(65))) == 0
    assert f"store 0 has a bad record under {next(iter(sound.entries))}" in cache.last_store_error()


@pytest.mark.parametrize("page_size", [5, 32, 200])
def test_keys_are_the_same_however_a_prefix_was_reached(page_size):
    """A writer hashes only the new tokens, where a look-up hashes the whole prompt."""
    toy, store, rng = Toy([layer()]), DictStore(), np.random.default_rng(page_size)
    cache = toy.cache(stores=[store], page_size=page_size)
    sequences, texts = [cache.sequence()], []
    for _ in range(60):
        sequence = sequences[rng.integers(len(sequences))]
        at = int(rng.integers(max(0, len(sequence) - 100), len(sequence) + 1))
        if rng.random() < 0.3:
            sequences.append(sequence := sequence.fork(at))
        elif rng.random() < 0.3:
            sequence.truncate(at)
        toy.run(cache, sequence, rng.integers(3, size=rng.choice([1, 20, 64, 150])).tolist())
        cache.flush()
        texts.append(sequence.tokens)
    for text in texts:
        assert len(toy.cache(stores=[store]).sequence([*text, -1])) == len(text)


def test_bad_arguments_are_named():
    cache = Toy([layer()]).cache()
    for call in (cache.match, cache.prefetch):
        with pytest.raises(pagedkv.InvalidArgument, match=f"{call.__name__}: tokens is None"):
            call(None)
        with pytest.raises(pagedkv.InvalidArgument, match="scope is 3"):
            call([1], scope=3)
    with pytest.raises(pagedkv.InvalidArgument, match="stores is"):
        cache.sequence([1], stores=[DictStore()])


def test_fits_counts_ids_of_every_kind_as_step_does():
    import torch

    cache = Toy([layer()]).cache(memory=2 * PAGE_BYTES)
    sequence = cache.sequence()
    for kind in (list, tuple, lambda ids: ids, np.array, torch.tensor):
        assert cache.fits({sequence: kind(range(64))})
        assert not cache.fits({sequence: kind(range(65))})
    for bad in ([[1, 2], [3, 4]], np.ones((2, 1), int), np.ones(3), "ab", [], {1: 2, 3: 4}, None):
        with pytest.raises(pagedkv.InvalidArgument):
            cache.fits({sequence: bad})
