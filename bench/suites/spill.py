"""Decoding a sequence four times the size of `memory`, against one that is all in memory."""

import ctypes
import functools
import math
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np

import pagedkv
from bench import ours
from bench.case import Case, Data
from bench.estimate import ratio
from bench.formats import TOLERANCE
from bench.session import Session, timed

_CASE = Case("spill", 32, 8, 128, (16384,), depth=16)
_CHUNK = 512
_MS_SYNC, _MADV_PAGEOUT = 4, 21
# Not the temporary directory, which is often memory itself.
_DIRECTORY = Path(__file__).parents[2] / "build"


def _cool(directory: str) -> None:
    """Writes the spill file out and drops it from the system's cache, as a lack of RAM would."""
    libc = ctypes.CDLL(None, use_errno=True)
    for line in Path("/proc/self/maps").read_text().splitlines():
        if directory not in line:
            continue
        start, stop = (int(address, 16) for address in line.split()[0].split("-"))
        span = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
        if libc.msync(*span, _MS_SYNC) != 0 or libc.madvise(*span, _MADV_PAGEOUT) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _bytes_read() -> int:
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["read_bytes"])


class _Decoder:
    def __init__(self, data: Data, cache: pagedkv.Cache) -> None:
        self.cache, self._data = cache, data
        self._sequence = cache.sequence()
        self._expected = data.expected()
        self.error = 0.0
        self.fill_seconds = 0.0
        past = _CASE.lengths[0] - 1
        for start in range(0, past, _CHUNK):
            span = slice(start, min(start + _CHUNK, past))
            k, v = data.pool[data.keys[0][span]], data.pool[data.values[0][span]]
            self.fill_seconds += timed(
                functools.partial(ours.append, cache, self._sequence, _CASE.depth, k, v)
            )

    def decode(self) -> float:
        """The seconds for a layer. Every layer's output is checked."""
        data = self._data
        k, v = data.new_tokens(data.keys), data.new_tokens(data.values)
        outs = np.zeros((_CASE.depth, *data.q.shape), np.float32)

        def work() -> None:
            with self.cache.step({self._sequence: 1}) as step:
                for index, out in enumerate(outs):
                    step.attend(index, data.q, k, v, out=out)

        seconds = timed(work)
        self._sequence.truncate(len(self._sequence) - 1)
        self.error = max(self.error, *map(self._expected.error, outs))
        return seconds / _CASE.depth


def _measure(session: Session, format: str, directory: str) -> None:
    layer_bytes = _CASE.kv_bytes(ours.bits_per_value(_CASE, format))
    size = math.ceil(layer_bytes * _CASE.depth)
    make = functools.partial(
        pagedkv.Cache, [ours.layer(_CASE, format)] * _CASE.depth, threads=session.options.threads
    )
    data = Data(_CASE)
    resident = _Decoder(data, make(memory=2 * size))
    spilled = _Decoder(data, make(memory=size // 4, spill=pagedkv.Spill(directory)))
    seconds = session.interleave({"in memory": resident.decode, "spilled": spilled.decode})
    _cool(directory)
    before = _bytes_read()
    seconds["spilled, from the disk"] = [spilled.decode()]
    read = _bytes_read() - before

    error = max(resident.error, spilled.error)
    if not session.check(f"spill: {format}", error, TOLERANCE[format]):
        return
    for side, times in seconds.items():
        details = {"storage": format, "bytes": layer_bytes, "error": error}
        session.timing(_CASE.name, str(_CASE), side, format, times, **details)
    figure, stats = functools.partial(session.figure, _CASE.name, format), spilled.cache.stats()
    held = stats.used_bytes + stats.spilled_bytes
    figure("bytes held over memory", held / (size // 4), at_least=4)
    figure("error against float64", error, unit="", at_most=TOLERANCE[format])
    figure("time to write over that in memory", spilled.fill_seconds / resident.fill_seconds)
    figure("time to decode over that in memory", ratio(seconds["spilled"], seconds["in memory"]))
    cold = seconds["spilled, from the disk"][0] / statistics.median(seconds["in memory"])
    figure("the same with the file out of RAM", cold)
    figure("spilled bytes then read from the disk", read / stats.spilled_bytes, unit="%")


def run(session: Session) -> None:
    if not session.wants(_CASE.name, quick=False):
        return
    _DIRECTORY.mkdir(exist_ok=True)
    for format in session.formats(["float16"]):
        session.progress(f"{_CASE} in {format}")
        with tempfile.TemporaryDirectory(dir=_DIRECTORY) as directory:
            _measure(session, format, os.path.realpath(directory))
