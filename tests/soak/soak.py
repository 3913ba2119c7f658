"""Serves requests for a long time while all around the cache goes wrong, and prints its counts.

It exits with an error on a hang, a wrong value, or memory that keeps growing.
"""

import argparse
import collections
import faulthandler
import gc
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import pagedkv
from reference import attention
from toy import layer, values
from valkey_servers import Authority, Replicated

WINDOWS = (None, 70)
HANG_SECONDS = 60
counts = collections.Counter()


class Stop(BaseException):
    """What the signal handler raises."""


class FlakyStore(pagedkv.Store):
    """Small, locked and unreliable. It runs the collector with its lock held."""

    def __init__(self):
        self.entries, self.lock = collections.OrderedDict(), threading.Lock()

    def _misbehave(self):
        luck = random.random()
        if luck < 0.01:
            gc.collect()
            counts["collections inside a store"] += 1
        elif luck < 0.02:
            raise ConnectionError("on purpose")
        elif luck < 0.03:
            time.sleep(0.1)

    def contains(self, keys):
        with self.lock:
            self._misbehave()
            return [key in self.entries for key in keys]

    def get(self, keys):
        with self.lock:
            self._misbehave()
            return [self.entries.get(key) for key in keys]

    def put(self, keys, values):
        with self.lock:
            self._misbehave()
            self.entries.update(zip(keys, values, strict=True))
            while len(self.entries) > 500:
                self.entries.popitem(last=False)
            return [True] * len(keys)


class Tenant(pagedkv.Store):
    """A store that owns its cache, so only the collector can end the two."""

    def __init__(self, shared, valkey):
        self.shared = shared
        self.cache = make_cache([self, valkey])

    def contains(self, keys):
        return self.shared.contains(keys)

    def get(self, keys):
        return self.shared.get(keys)

    def put(self, keys, values):
        return self.shared.put(keys, values)


def make_cache(stores, memory="2MiB"):
    layers = [layer(window=window) for window in WINDOWS]
    states = [pagedkv.State((8192,), "float32")]
    return pagedkv.Cache(layers, states=states, memory=memory, model_id="soak", stores=stores)


def serve(cache, prompt):
    """Each token's rows depend on all before it, so a page from another prefix shows."""
    digests = np.cumsum(prompt) % 100_003
    q, k, v = (values(digests, salt, heads, 32) for salt, heads in enumerate((4, 2, 2)))
    if random.random() < 0.5:
        prefetch = cache.prefetch(prompt)
        if random.random() < 0.8:
            prefetch.wait()
        sequence = cache.sequence(prompt, stores=False)
    else:
        sequence = cache.sequence(prompt)
    hit = len(sequence)
    for stop in [stop for stop in (200, len(prompt) - 1, len(prompt)) if stop > hit]:
        start = len(sequence)
        with cache.step({sequence: prompt[start:stop]}) as step:
            assert (step.state(0) == (digests[start - 1] if start else 0)).all()
            step.set_state(0, np.full((1, 8192), digests[stop - 1], np.float32))
            outs = [step.attend(i, *(x[start:stop] for x in (q, k, v))) for i in range(2)]
    for out, window in zip(outs, WINDOWS, strict=True):
        seen = slice(-(window or len(prompt)), None)
        np.testing.assert_allclose(out[-1:], attention(q[-1:], k[seen], v[seen])[0], atol=1e-4)
    assert all(map(np.array_equal, sequence.read(0), (k, v)))
    if random.random() < 0.02:
        cache.flush()
    counts.update({"requests checked": 1, "prompt tokens": len(prompt), "reused tokens": hit})


def request(cache, shared, valkey):
    topic, question = random.randrange(40), random.randrange(8)
    prompt = [*range(1000 * topic, 1000 * topic + 200), *[question] * (20 + 30 * question)]
    if random.random() < 0.1:
        cache = Tenant(shared, valkey).cache
        counts["caches left to the collector"] += 1
    try:
        serve(cache, prompt)
    except pagedkv.OutOfPages:
        counts["refused for lack of pages"] += 1


def attend_for_long():
    cache, rows = make_cache([], "32MiB"), np.ones((12_000, 2, 32), np.float32)
    step = cache.step({cache.sequence(): len(rows)})
    out = step.attend(0, np.ones((len(rows), 4, 32), np.float32), rows, rows)
    np.testing.assert_allclose(out, 1, atol=1e-4)


def resident_mib():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / 2**20


def soak(seconds, servers):
    shared, valkey = FlakyStore(), pagedkv.ValkeyStore(servers.url(ttl=60, prefix="soak:"))
    cache, end = make_cache([shared, valkey]), time.monotonic() + seconds
    progress, samples, may_stop = {}, [], []

    def repeat(name, action, pause=0.0):
        while time.monotonic() < end:
            progress[name] = time.monotonic()
            action()
            time.sleep(pause)
        del progress[name]

    def on_signal(*_):
        counts["signals handled"] += 1
        if may_stop and random.random() < 0.02:
            may_stop.clear()
            raise Stop

    def interruptible():
        try:
            may_stop.append(True)
            attend_for_long() if random.random() < 0.02 else request(cache, shared, valkey)
            may_stop.clear()
        except Stop:
            counts["calls stopped by a signal"] += 1

    def fail_over():
        servers.fail_over()
        servers.rejoin()
        counts["primaries killed"] += 1

    def watch():
        # The timer also ends a process in which no Python thread can run.
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        stalled = [
            name for name, at in list(progress.items()) if time.monotonic() - at > HANG_SECONDS
        ]
        if stalled:
            faulthandler.dump_traceback()
            raise TimeoutError(f"{stalled} hang")
        gc.collect()
        counts["forced collections"] += 1
        samples.append(
            [resident_mib(), *(len(os.listdir(f"/proc/self/{x}")) for x in ("task", "fd"))]
        )

    def end_process(failure):
        threading.__excepthook__(failure)
        for server in (servers.primary, servers.replica):
            server.stop()
        os._exit(1)

    threading.excepthook = end_process
    signal.signal(signal.SIGUSR1, on_signal)
    loops = [(f"client {n}", lambda: request(cache, shared, valkey)) for n in range(2)]
    loops += [
        ("signals", lambda: os.kill(os.getpid(), signal.SIGUSR1), 0.02),
        ("watch", watch, 0.25),
    ]
    loops += [("failover", fail_over, min(20, seconds / 4))]
    threads = [threading.Thread(target=repeat, args=loop, daemon=True) for loop in loops]
    for thread in threads:
        thread.start()
    repeat("main", interruptible)
    for thread in threads:
        thread.join()
    counts["store errors"] = cache.stats().store_errors

    # Valkey alone must serve a hit, from whichever server is primary by now.
    serve(make_cache([valkey]), list(range(-300, 0)))
    assert len(make_cache([valkey]).sequence(range(-300, 0))) == 299
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds = parser.parse_args().seconds
    logging.getLogger("pagedkv").setLevel(logging.ERROR)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        limits = ("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru")
        samples = soak(seconds, Replicated(folder, stack, *limits, authority=Authority(folder)))
    for name, count in sorted(counts.items()):
        print(f"{count:12,} {name}")
    fifths = np.array_split(np.array(samples), 5)
    for column, name in enumerate(("resident MiB", "threads", "open files")):
        medians = [statistics.median(fifth[:, column]) for fifth in fifths]
        print(f"{name}, by fifths of the run:", *(f"{median:.0f}" for median in medians))
        if medians[-1] > 1.1 * medians[1] + 5:  # The first fifth warms up.
            sys.exit(f"{name} kept growing")


if __name__ == "__main__":
    main()
