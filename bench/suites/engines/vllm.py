"""A whole model in vLLM, with the plug-in and without.

The fastest type of weights differs between prefill and decode on most CPUs. So float32 and a 16-bit
type both race, and each side counts with its best.
"""

import functools
import math
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.case import relative_error
from bench.estimate import ratio
from bench.formats import TOLERANCE
from bench.session import OURS, Session
from bench.worker import SideAbsentError, SideError, Worker

_SIDE = "engines_vllm"
_STOCK = "stock vLLM"
_LONGEST = 8192
_PREFILL, _DECODE, _SHARED = "prefill", "decode", "decode of 8 that share the prompt"
_REQUESTS = {_DECODE: 1, _SHARED: 8}
_ATTENTION = {_PREFILL: "attention in prefill", _DECODE: "attention in decode"}
_NEW_TOKENS = 127  # They fit in the block that the longest prompt leaves free.
_ROUND_STEPS = 2
_DECODE_ROUNDS = 15
_AUDITION_TOKENS = 128
_CLOSE_CALL = 1.5  # A setting that is this much slower on a short prompt runs no long prefill.


@dataclass(frozen=True)
class _Case:
    tokens: int
    prefill_rounds: int
    targets: dict[str, tuple[float, float]]  # The least, and the aim.


CASES = {
    "vllm-128": _Case(128, 15, dict.fromkeys((_PREFILL, *_REQUESTS), (0.97, 1.0))),
    "vllm-1k": _Case(1024, 5, {}),
    "vllm-4k": _Case(
        4096, 3, dict.fromkeys(_REQUESTS, (1.3, 1.8)) | dict.fromkeys(_ATTENTION.values(), (2, 3))
    ),
    "vllm-8k": _Case(_LONGEST - 128, 1, {}),
}


@dataclass(frozen=True)
class _Setting:
    dtype: str
    compiled: bool

    def __str__(self) -> str:
        return f"{self.dtype}, {'compiled' if self.compiled else 'eager'}"


_Entry = tuple[str, _Setting]  # A side, in a setting.


def _engine(worker: Worker, method: str, *arguments: object) -> Any:
    return worker.call("run", "engine", method, *arguments)


class _Bench:
    def __init__(self, session: Session, stack: ExitStack) -> None:
        self._session, self._stack = session, stack
        self._workers: dict[_Entry, Worker] = {}
        self._short_prefill: dict[_Setting, float] = {}

    def _new_worker(self) -> Worker:
        source = str(Path(__file__).with_name("vllm_side.py"))
        worker = self._stack.enter_context(closing(self._session.start_worker(_SIDE, source)))
        versions = self._session.results.versions
        versions["vLLM"] = versions.pop(_SIDE)
        return worker

    def _start(self, workers: dict[str, Worker], setting: _Setting) -> None:
        """Starts the sides at once, since tracing a model takes one core for most of a minute."""
        self._session.progress(f"starting {' and '.join(workers)} ({setting})")
        options = self._session.options.model, setting.dtype, setting.compiled, _LONGEST

        def start(side: str) -> None:
            workers[side].call("run", "start", side == OURS, *options)

        with ThreadPoolExecutor() as threads:
            list(threads.map(start, workers))

    def _audition(self, worker: Worker, setting: _Setting) -> float:
        """The product of stock's best times at each work on a short prompt."""
        times = {_PREFILL: [_engine(worker, "prefill", _AUDITION_TOKENS, False) for _ in range(3)]}
        for work, requests in _REQUESTS.items():
            _engine(worker, "begin_decoding", _AUDITION_TOKENS, requests, _NEW_TOKENS)
            times[work] = [_engine(worker, "decode", 1) for _ in range(9)]
        seconds = {work: [whole for whole, _ in pairs] for work, pairs in times.items()}
        for work, each in seconds.items():
            way = f"{work}; {setting}"
            self._session.timing("vllm-audition", "a step", _STOCK, way, each, storage=way)
        self._short_prefill[setting] = min(seconds[_PREFILL])
        return float(math.prod(map(min, seconds.values())))

    def enter(self, dtypes: list[str]) -> None:
        """Starts both sides in stock's best setting with one of these types."""
        workers = {side: self._new_worker() for side in (_STOCK, OURS)}
        costs = {}
        for dtype in dtypes:
            eager = _Setting(dtype, False)
            self._start({_STOCK: workers[_STOCK]}, eager)
            costs[eager] = self._audition(workers[_STOCK], eager)
        if not self._session.options.quick:
            compiled = _Setting(min(costs, key=costs.__getitem__).dtype, True)
            self._start(workers, compiled)
            costs[compiled] = self._audition(workers[_STOCK], compiled)
        best = min(costs, key=costs.__getitem__)
        if not best.compiled:
            self._start(workers, best)
        for side, worker in workers.items():
            _engine(worker, "prefill", _AUDITION_TOKENS, False)
            self._workers[side, best] = worker

    def _errors(self, entries: list[_Entry]) -> dict[_Setting, float]:
        """How far our latest logits are from stock's."""
        logits = {entry: _engine(self._workers[entry], "logits") for entry in entries}
        return {s: relative_error(logits[OURS, s], logits[_STOCK, s]) for _, s in entries}

    def _race(
        self, entries: list[_Entry], rounds: int, *call: Any
    ) -> dict[_Entry, list[tuple[float, float]]]:
        times: dict[_Entry, list[tuple[float, float]]] = {entry: [] for entry in entries}

        def sample(entry: _Entry) -> float:
            times[entry].append(_engine(self._workers[entry], *call))
            return times[entry][-1][0]

        sides: dict[_Entry, Callable[[], float]]
        sides = {entry: functools.partial(sample, entry) for entry in entries}
        self._session.interleave(sides, least=rounds)
        return times

    def _report(
        self,
        case: str,
        work: str,
        times: dict[_Entry, list[tuple[float, float]]],
        errors: dict[_Setting, float],
    ) -> None:
        session = self._session
        for setting, error in errors.items():
            # Both sides round at every layer, so their logits drift apart.
            tolerance = max(0.02, 10 * TOLERANCE[setting.dtype])
            if not session.check(f"{case}: {work} ({setting})", error, tolerance):
                return
        medians = {entry: statistics.median(t for t, _ in pairs) for entry, pairs in times.items()}
        ours, stock = (
            min((entry for entry in times if entry[0] == side), key=medians.__getitem__)
            for side in (OURS, _STOCK)
        )
        for part, measure in enumerate([work, *filter(None, [_ATTENTION.get(work)])]):
            seconds = {entry: [pair[part] for pair in pairs] for entry, pairs in times.items()}
            for (side, setting), each in seconds.items():
                error = errors[setting] if side == OURS else 0.0
                way = f"{measure}; {setting}"
                session.timing(
                    case, "a prompt or a step", side, way, each, storage=way, error=error
                )
            at_least, aim = CASES[case].targets.get(measure, (None, None))
            against = f"{_STOCK} ({stock[1]})" + (
                "" if ours[1] == stock[1] else f"; ours: {ours[1]}"
            )
            gain = ratio(seconds[stock], seconds[ours])
            session.figure(
                case, ours[1].dtype, measure, gain, at_least=at_least, aim=aim, against=against
            )

    def measure(self, case: str) -> None:
        self._session.progress(case)
        tokens, everyone = CASES[case].tokens, list(self._workers)
        limit = _CLOSE_CALL * min(self._short_prefill[setting] for _, setting in everyone)
        entries = [entry for entry in everyone if self._short_prefill[entry[1]] <= limit]
        times = self._race(entries, CASES[case].prefill_rounds, "prefill", tokens, False)
        self._report(case, _PREFILL, times, self._errors(entries))

        for entry in set(everyone) - set(entries):
            _engine(self._workers[entry], "prefill", tokens, True)
        for work, requests in _REQUESTS.items():
            for worker in self._workers.values():
                _engine(worker, "begin_decoding", tokens, requests, _NEW_TOKENS)
            errors = self._errors(everyone)  # Later steps may follow different tokens.
            times = self._race(everyone, _DECODE_ROUNDS, "decode", _ROUND_STEPS)
            self._report(case, work, times, errors)


def run(session: Session) -> None:
    cases = [case for case in CASES if session.wants(case, quick=case == "vllm-128")]
    if not cases:
        return
    if (session.options.rounds or 0) * _ROUND_STEPS >= _NEW_TOKENS:
        session.fail(
            f"vLLM's requests end after {_NEW_TOKENS // _ROUND_STEPS} rounds; ask for fewer"
        )
        return
    with ExitStack() as stack:
        try:
            bench = _Bench(session, stack)
            bench.enter(["float32"])
            if not session.options.quick:
                bench.enter(["bfloat16", "float16"])
            for case in cases:
                bench.measure(case)
        except SideAbsentError as absent:
            session.results.skipped["vLLM"] = f"{absent}; `scripts/bench engines` installs it"
        except SideError as error:
            session.fail(f"vLLM failed: {error}")
