"""Windowed, sliding and latent layers."""

import dataclasses
import functools
from typing import Any

import numpy as np

import pagedkv
from bench import machine, ours
from bench.case import Array, Case, attention, random_values, relative_error
from bench.compare import Targets, compare
from bench.estimate import ratio
from bench.formats import HALVES, TOLERANCE
from bench.session import OURS, Session, timed

_WINDOW = 1024
_TIE = 1.1  # Times within this factor count as the same.

# Gemma 3 4B has five such layers to each full one.
_NEAR = Case("window-2k", 8, 4, 256, (2048,), window=_WINDOW, depth=5)
_FAR = dataclasses.replace(_NEAR, name="window-128k", lengths=(131072,))
_FULL = dataclasses.replace(_NEAR, lengths=(32768,), window=None)

_LATENT = [Case(f"mla-{n}", n, 1, 576, (4096,), latent_dim=512) for n in (16, 128)]

_SLIDE_TOKENS = 10_000_000
_SINKS = 4
_PERIOD = 4099  # Of the sliding data: longer than the window, and never in step with pages.
_TURNED = 16  # Channels that RoPE turns.


def _gemma_bytes(session: Session, format: str) -> None:
    cases = ([_NEAR] * 5 + [_FULL]) * 2
    ideal = sum(case.kv_bytes(ours.bits_per_value(_FULL, format)) for case in cases)
    chunk = random_values(0, 512, _FULL.kv_heads, _FULL.head_dim)
    cache = pagedkv.Cache([ours.layer(case, format) for case in cases], memory=int(4 * ideal))
    before = machine.resident_bytes()
    sequence = cache.sequence()
    while len(sequence) < _FULL.lengths[0]:
        ours.append(cache, sequence, len(cases), chunk, chunk)
    stats, resident = cache.stats(), machine.resident_bytes() - before
    held = stats.used_bytes + stats.cached_bytes
    session.figure("gemma-bytes", format, "bytes held over the ideal", held / ideal, at_most=1.1)
    session.figure("gemma-bytes", format, "peak resident bytes over the ideal", resident / ideal)


def _window(session: Session, format: str) -> None:
    race = session.race([(_NEAR, OURS, format), (_FAR, OURS, format)])
    if len(race.ours) == 2:
        growth = ratio(race.ours[1].seconds, race.ours[0].seconds)
        session.figure("window", format, "time at 128k over time at 2k", growth, at_most=_TIE)


def _rotate(x: Array, positions: Array) -> Array:
    angles = positions[:, None] * 10000.0 ** (-np.arange(0, _TURNED, 2) / _TURNED)
    turned = (x[:, : _TURNED // 2] + 1j * x[:, _TURNED // 2 : _TURNED]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag, x[:, _TURNED:]], axis=1)


class _Slide:
    """A sliding sequence on two layers: one turns by position, the other by rank."""

    def __init__(self, format: Any, threads: int) -> None:
        ropes = [pagedkv.Rope(dim=_TURNED, by_rank=by_rank) for by_rank in (False, True)]
        layers = [
            pagedkv.Layer(query_heads=4, kv_heads=1, head_dim=64, format=format, rope=rope)
            for rope in ropes
        ]
        self.cache = pagedkv.Cache(layers, memory="1GiB", threads=threads)
        self.sequence = self.cache.sequence()
        self.sequence.slide(_WINDOW, sinks=_SINKS)
        self._q = random_values(0, 1, 4, 64)
        self._k, self._v = random_values(1, 2, _PERIOD, 1, 64)
        self._out = np.zeros((2, *self._q.shape), np.float32)

    def skip(self) -> None:
        """Writes up to the end of the data's period."""
        start = len(self.sequence) % _PERIOD
        ours.append(self.cache, self.sequence, 2, self._k[start:], self._v[start:])

    def decode(self, tokens: int = 500) -> float:
        def work() -> None:
            for _ in range(tokens):
                at = len(self.sequence) % _PERIOD
                k, v = self._k[at : at + 1], self._v[at : at + 1]
                with self.cache.step({self.sequence: 1}) as step:
                    for index, out in enumerate(self._out):
                        step.attend(index, self._q, k, v, out=out)

        return timed(work) / tokens

    def error(self) -> float:
        """Of the last token decoded."""
        length = len(self.sequence)
        seen = np.r_[:_SINKS, length - _WINDOW + _SINKS : length]
        k, v = self._k[seen % _PERIOD, 0], self._v[seen % _PERIOD, 0]
        expected = [
            attention(_rotate(self._q[0], positions[-1:]), _rotate(k, positions), v)
            for positions in (seen, np.arange(_WINDOW))
        ]
        return relative_error(self._out[:, 0], np.stack(expected))


def _slide(session: Session, format: str) -> None:
    young, old = (_Slide(format, session.options.threads) for _ in range(2))
    young.skip()
    held, resident = [], []
    while len(old.sequence) < _SLIDE_TOKENS:
        old.skip()
        stats = old.cache.stats()
        held.append(stats.used_bytes + stats.cached_bytes)
        resident.append(machine.resident_bytes())
    seconds = session.interleave({"at the start": young.decode, "at 10 million": old.decode})
    # Rotated keys are rounded when they are stored, unlike those of the other cases.
    tolerance = max(TOLERANCE[format], {"float16": 1e-3, "bfloat16": 8e-3}.get(format, 0))
    error = max(young.error(), old.error())
    if not session.check(f"slide: {format}", error, tolerance):
        return
    for side, times in seconds.items():
        work = f"a step of two 4/1x64 layers, {_WINDOW} in the window"
        session.timing("slide", work, side, format, times, storage=format, error=error)
    figure, tenth = functools.partial(session.figure, "slide", format), len(held) // 10
    figure("error against float64", error, unit="", at_most=tolerance)
    growth = max(held[-tenth:]) / max(held[:tenth])
    figure("bytes held, last million tokens over first", growth, at_most=1)
    gained = (resident[-1] - resident[tenth]) / 2**20
    figure("resident memory gained after the first million", gained, unit=" MiB", at_most=1)
    slowdown = ratio(seconds["at 10 million"], seconds["at the start"])
    figure("time at 10 million over time at the start", slowdown, at_most=_TIE)


def run(session: Session) -> None:
    for name, measure in (("gemma-bytes", _gemma_bytes), ("window", _window), ("slide", _slide)):
        if session.wants(name, quick=name == "gemma-bytes"):
            session.progress(name)
            for format in session.formats(HALVES):
                measure(session, format)
    for case in _LATENT:
        if session.wants(case.name, quick=case is _LATENT[0]):
            share = 0.68 if case is _LATENT[0] else 0.65
            targets = Targets("FMA peak", share=share, aim=0.85, pytorch=1)
            compare(session, case, targets, session.peers())
