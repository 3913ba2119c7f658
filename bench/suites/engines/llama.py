"""llama.cpp with Q8_0 weights: one sequence's prompt, and then its decoding."""

import contextlib
import functools
import os
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.case import Array
from bench.estimate import ratio
from bench.session import OURS, Session
from bench.worker import Worker

_SIDE = "engines_llama"
_CHUNK = 512  # Sides take turns at this many tokens of a prompt, which is llama.cpp's micro-batch.
_DECODED = 16  # The last tokens of a context.
_MOST_DIVERGENCE = 0.1  # Rounding gives about 0.005, and attention that misses keys far more.

_STOCK: dict[str, dict[str, Any]] = {
    "-fa on": {"flash_attention": "on"},
    "-fa off": {"flash_attention": "off"},
    # Its scores then stay in the CPU's caches.
    "-fa off -ub 128": {"flash_attention": "off", "n_ubatch": 128},
}


@dataclass(frozen=True)
class _Case:
    name: str
    tokens: int
    prompts: int  # The least number of rounds.
    cache: str = "f16"
    prefill: tuple[float | None, float | None] = (None, None)  # The target and the aim.
    decode: tuple[float | None, float | None] = (None, None)


_CASES = (
    _Case("llama-128", 128, 21, prefill=(0.97, 1), decode=(0.97, 1)),
    _Case("llama-1k", 1024, 5),
    _Case("llama-4k", 4096, 3, prefill=(1.5, 1.8), decode=(1.35, 1.6)),
    _Case("llama-8k", 8192, 1),
    _Case("llama-4k-q8_0", 4096, 1, "q8_0"),
)


def _divergence(logits: Array, expected: Array) -> float:
    ours, theirs = (each - np.logaddexp.reduce(each) for each in (logits, expected))
    return float(np.exp(theirs) @ (theirs - ours))


def _measure(session: Session, case: _Case, workers: dict[str, Worker]) -> None:
    # A quantized cache of values needs flash attention.
    sides = {way: _STOCK[way] for way in (_STOCK if case.cache == "f16" else ["-fa on"])}
    sides[OURS] = {"flash_attention": "auto"}
    for way, options in sides.items():
        arguments = session.options.model, way == OURS, case.tokens, options | {"cache": case.cache}
        workers[way].call("run", "start", *arguments)
    logits: dict[str, Array] = {}

    def feed(way: str, start: int, stop: int, at_once: int) -> float:
        seconds, logits[way] = workers[way].call("run", "feed", start, stop, at_once)
        return float(seconds)

    prompt = case.tokens - _DECODED
    rounds = session.options.rounds or case.prompts
    prefill = {way: [0.0] * rounds for way in sides}
    order = list(sides)
    for done in range(rounds):
        for start in range(0, prompt, _CHUNK):
            order.append(order.pop(0))
            for way in order:
                prefill[way][done] += feed(way, start, min(start + _CHUNK, prompt), _CHUNK)
    decoding = {way: functools.partial(feed, way, prompt, case.tokens, 1) for way in sides}
    decode = session.interleave(decoding, least=11)

    if not session.check(case.name, _divergence(logits[OURS], logits["-fa on"]), _MOST_DIVERGENCE):
        return
    for measure, seconds, tokens, (least, aim) in (
        ("prefill", prefill, prompt, case.prefill),
        ("decode", decode, _DECODED, case.decode),
    ):
        for way, times in seconds.items():
            side = OURS if way == OURS else "llama.cpp"
            each = [time / tokens for time in times]
            label = measure if way == OURS else f"{measure}, {way}"
            session.timing(case.name, "a token", side, label, each, storage=label)
        ours = seconds.pop(OURS)
        best = min(seconds, key=lambda way: statistics.median(seconds[way]))
        speed = ratio(seconds[best], ours)
        session.figure(case.name, case.cache, measure, speed, at_least=least, aim=aim, against=best)


def run(session: Session) -> None:
    cases = [case for case in _CASES if session.wants(case.name, quick=False)]
    if not cases:
        return
    if f"PAGEDKV_BENCH_{_SIDE.upper()}_PYTHON" not in os.environ:
        session.results.skipped["llama.cpp"] = "`scripts/bench engines` builds it"
        return
    with contextlib.ExitStack() as stack:
        workers = {}
        for way in (*_STOCK, OURS):
            workers[way] = session.start_worker(_SIDE, "bench.suites.engines.llama_side")
            stack.callback(workers[way].close)
        session.results.versions["llama.cpp"] = session.results.versions.pop(_SIDE)
        for case in cases:
            session.progress(case.name)
            _measure(session, case, workers)
