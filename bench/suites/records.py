"""Saving and loading against plain file I/O, and what a store costs decoding."""

import functools
import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import pagedkv
from bench import machine, ours
from bench.case import Case, Data, relative_error
from bench.estimate import ratio
from bench.formats import TOLERANCE
from bench.session import OURS, Session, timed

_SAVED = Case("save-load", 32, 8, 128, (4096,), depth=16)
_STORED = Case("store-decode", 9, 3, 64, (4096,), depth=30)
_STEPS = 128  # Two blocks of a store.
_DRAIN_STEPS = 16
# Not the temporary directory, which is often memory itself.
_DIRECTORY = Path(__file__).parents[2] / "build"


def _cache(
    session: Session, case: Case, format: str, stores: list[pagedkv.Store] | None = None
) -> pagedkv.Cache:
    return pagedkv.Cache(
        [ours.layer(case, format)] * case.depth,
        memory="2GiB",
        threads=session.options.threads,
        model_id="bench",
        stores=stores or (),
    )


def _prompt(cache: pagedkv.Cache, data: Data, first_id: int, length: int) -> pagedkv.Sequence:
    sequence = cache.sequence()
    k, v = (data.pool[rows[0][:length]] for rows in (data.keys, data.values))
    with cache.step({sequence: range(first_id, first_id + length)}) as step:
        for index in range(data.case.depth):
            step.write(index, k, v)
    return sequence


def _save_and_load(session: Session, format: str, directory: Path) -> None:
    case, data = _SAVED, Data(_SAVED)
    record, plain = directory / "record", directory / "plain"
    # Without ids, or each load would share the pages that the last one left cached.
    source = _cache(session, case, format)
    sequence = source.sequence()
    ours.append(source, sequence, case.depth, data.pool[data.keys[0]], data.pool[data.values[0]])
    sequence.save(record)
    size = record.stat().st_size
    buffer = machine.huge_buffer(size)

    def read() -> None:
        with record.open("rb", buffering=0) as file:
            file.readinto(buffer.data)

    def write() -> None:
        with plain.open("wb") as file:
            file.write(buffer.data)
            os.fsync(file.fileno())

    def anew(path: Path, work: Callable[[], None]) -> float:
        path.unlink(missing_ok=True)
        return timed(work)

    # Like the plain read, a load finds the file in RAM and its memory already mapped.
    target = _cache(session, case, format)
    loaded: list[pagedkv.Sequence] = []

    def load() -> float:
        if loaded:
            loaded.pop().close()
        return timed(lambda: loaded.append(target.load(record)))

    read()
    seconds = session.interleave({"load": load, "read": lambda: timed(read)})
    seconds |= session.interleave(
        {
            "save": lambda: anew(record, functools.partial(sequence.save, record)),
            "write": lambda: anew(plain, write),
        }
    )
    pairs = zip(loaded[0].read(case.depth - 1), sequence.read(case.depth - 1), strict=True)
    if not session.check(f"a {format} record", max(relative_error(*pair) for pair in pairs), 0):
        return
    for mine, theirs in (("save", "write"), ("load", "read")):
        work = f"{case}, {case.depth} layers"
        for side, name in ((OURS, mine), (f"plain {theirs}", theirs)):
            session.timing(case.name, work, side, name, seconds[name], storage=format, bytes=size)
        speed = ratio(seconds[theirs], seconds[mine])
        measure = f"speed of {mine}, as a share of a plain {theirs}"
        session.figure(case.name, format, measure, speed, unit="%", at_least=0.7)


class _Decoder:
    """Only attention runs, so a store weighs more than it would beside a whole model."""

    def __init__(self, cache: pagedkv.Cache, data: Data) -> None:
        self.cache, self._data = cache, data
        self._ids = itertools.count(0, 1 << 20)
        self._expected = data.expected()
        self.error = 0.0

    def time(self, steps: int, *, drain_first: bool) -> float:
        """The seconds for a step after a new prompt. The first step's output is checked."""
        data = self._data
        sequence = _prompt(self.cache, data, next(self._ids), data.case.lengths[0] - 1)
        if drain_first:
            self.cache.flush()
        k, v = data.new_tokens(data.keys), data.new_tokens(data.values)
        outs = np.zeros((steps, *data.q.shape), np.float32)

        def work() -> None:
            for token, out in enumerate(outs):
                with self.cache.step({sequence: [token]}) as step:
                    for index in range(data.case.depth):
                        step.attend(index, data.q, k, v, out=out)

        seconds = timed(work)
        self.error = max(self.error, self._expected.error(outs[0]))
        sequence.close()
        self.cache.flush()
        self.cache.drop_cached()
        return seconds / steps


def _decode(session: Session, format: str, directory: Path) -> None:
    case, data = _STORED, Data(_STORED)
    store = pagedkv.DirectoryStore(directory / "store", size="4GiB")
    alone = _Decoder(_cache(session, case, format), data)
    stored = _Decoder(_cache(session, case, format, [store]), data)
    for steps, drained, when in (
        (_STEPS, True, "with a store"),
        (_DRAIN_STEPS, False, "while a 4k prompt drains"),
    ):
        sides = {"without a store": alone, when: stored}
        seconds = session.interleave(
            {
                name: functools.partial(side.time, steps, drain_first=drained)
                for name, side in sides.items()
            }
        )
        if stored.cache.stats().store_errors > 0:
            session.fail(f"{case.name}: the store failed")
            return
        if not session.check(case.name, max(alone.error, stored.error), TOLERANCE[format]):
            return
        for name, times in seconds.items():
            work = f"{case}, {case.depth} layers, {steps} steps"
            session.timing(case.name, work, name, format, times, storage=format)
        slowdown = ratio(seconds[when], seconds["without a store"])
        limit = 1.1 if drained else None
        session.figure(case.name, format, f"time {when} over none", slowdown, at_most=limit)


def run(session: Session) -> None:
    _DIRECTORY.mkdir(exist_ok=True)
    for case, measure in ((_SAVED, _save_and_load), (_STORED, _decode)):
        if not session.wants(case.name, quick=False):
            continue
        for format in session.formats(["float16"]):
            session.progress(f"{case.name} ({case}) in {format}")
            with tempfile.TemporaryDirectory(dir=_DIRECTORY) as directory:
                measure(session, format, Path(directory))
