"""What a suite is handed: the user's filters, interleaved timing, and a place for its figures."""

import fnmatch
import functools
import itertools
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from bench import machine
from bench.case import Case, Data
from bench.estimate import LEAST_ROUNDS, PRECISION, Estimate, ratio
from bench.peers import ENVIRONMENT, PEERS
from bench.results import Figure, Results, Timing
from bench.worker import Prepared, SideAbsentError, SideError, Worker

Key = TypeVar("Key")

OURS = "pagedkv"
BASELINE = "baseline"  # Another build of pagedkv.
OPERATORS = "pagedkv.ops"  # On an engine's own blocks.
_BASELINES = {OURS: BASELINE, OPERATORS: "baseline.ops"}
_MOST_ROUNDS = 21  # Sides that keep state, such as a growing context, drift with more.
_MOST_RACE_ROUNDS = 201
_PATIENCE, _QUICK_PATIENCE = 20.0, 1.5  # Seconds, after which the least rounds must do.
_LEAST_OVER_BASELINE = 0.97


@dataclass(frozen=True)
class Options:
    cases: Sequence[str] = ()  # Patterns. An empty filter lets everything through.
    formats: Sequence[str] = ()
    peers: Sequence[str] = ()  # Names, paths of modules, "all" or "none".
    baseline: Path | None = None  # The folder that holds another build of the package.
    quick: bool = False
    threads: int = 2
    rounds: int | None = None
    rotation_bytes: int = 1 << 30
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@dataclass
class Race:
    """The sides that were right, and the machine's limits in the same rounds."""

    byte_seconds: list[float]
    flop_seconds: list[float]
    timings: list[Timing] = field(default_factory=list)

    @property
    def ours(self) -> list[Timing]:
        return [timing for timing in self.timings if timing.side == OURS]

    def fastest_peer(self, storage: str, side: str | None = None) -> Timing | None:
        peers = [t for t in self.timings if t.storage == storage and not t.amx]
        peers = [t for t in peers if t.side not in (OURS, BASELINE) and side in (None, t.side)]
        return min(peers, key=lambda timing: statistics.median(timing.seconds), default=None)

    def share_of_read(self, timing: Timing) -> Estimate:
        return ratio(self.byte_seconds, timing.seconds) * timing.bytes

    def share_of_peak(self, timing: Timing) -> Estimate:
        return ratio(self.flop_seconds, timing.seconds) * timing.flop

    def share_of_roofline(self, timing: Timing) -> Estimate:
        return max(
            self.share_of_read(timing), self.share_of_peak(timing), key=lambda share: share.value
        )


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.results = Results(machine.cpu_name(), options.threads)
        self.suite = ""
        self.builds = (OURS, BASELINE) if options.baseline else (OURS,)
        self._workers: dict[str, Worker] = {}
        self._sources = dict.fromkeys(self.builds, "bench.ours")
        self._sources |= dict.fromkeys((OPERATORS, _BASELINES[OPERATORS]), "bench.engine")
        self._sources |= {name: f"bench.peers.{name}" for name in PEERS}
        self._peers: list[str] = []
        for peer in options.peers or (["pytorch", "onnxruntime"] if options.quick else ["all"]):
            if peer.endswith(".py"):
                self._sources[Path(peer).stem] = peer
            self._peers += {"all": PEERS, "none": ()}.get(peer, (Path(peer).stem,))

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def wants(self, case: str, *, quick: bool = True) -> bool:
        """Whether to run a case. `quick` says if it is part of a quick run that names no case."""
        if self.options.cases:
            return any(fnmatch.fnmatchcase(case, pattern) for pattern in self.options.cases)
        return quick or not self.options.quick

    def formats(self, usual: Sequence[str]) -> list[str]:
        """The formats that the user named, else the `usual` ones."""
        return list(self.options.formats or (usual[:1] if self.options.quick else usual))

    def peers(self, *, usually: bool = True) -> list[str]:
        """The chosen peers. Where they do not `usually` run, only if the user named some."""
        return list(dict.fromkeys(self._peers)) if usually or self.options.peers else []

    def figure(
        self, case: str, format: str, measure: str, value: float | Estimate, **details: Any
    ) -> None:
        """Records a result; `details` are the optional fields of Figure."""
        if isinstance(value, Estimate):
            details["interval"] = [value.low, value.high] if math.isfinite(value.reach) else []
            value = value.value
        self.results.figures.append(Figure(self.suite, case, format, measure, value, **details))

    def against_baseline(
        self, case: str, format: str, ours: list[float], baseline: list[float], work: str = ""
    ) -> None:
        """Records how the two builds compare, from their times in the same rounds."""
        measure = f"speed over the baseline {work}".strip()
        self.figure(case, format, measure, ratio(baseline, ours), at_least=_LEAST_OVER_BASELINE)

    def timing(
        self, case: str, work: str, side: str, way: str, seconds: list[float], **details: Any
    ) -> Timing:
        """Records the times behind a figure; `details` are the optional fields of Timing."""
        self.results.timings.append(Timing(self.suite, case, work, side, way, seconds, **details))
        return self.results.timings[-1]

    def check(self, what: str, error: float, tolerance: float) -> bool:
        """Whether a side was right. One that was not fails the run, and must get no figure."""
        if not error <= tolerance:
            self.fail(f"{what} is wrong: off by {error:.2g}, where {tolerance:g} is allowed")
        return error <= tolerance

    def fail(self, message: str) -> None:
        self.results.failures.append(f"{self.suite}: {message}")
        self.progress(message)

    def progress(self, message: str) -> None:
        print(f"{self.suite}: {message}", file=sys.stderr, flush=True)

    def interleave(
        self,
        sides: Mapping[Key, Callable[[], float]],
        least: int = LEAST_ROUNDS,
        most: int = _MOST_ROUNDS,
        pairs: Callable[[dict[Key, list[float]]], Iterable[tuple[Key, Key]]] | None = None,
    ) -> dict[Key, list[float]]:
        """Calls the sides, which return seconds, once a round in shuffled order.

        It stops when the ratios of all `pairs` are precise, or when time is up. By default those
        are of each side to the first.
        """
        least, patience = (3, _QUICK_PATIENCE) if self.options.quick else (least, _PATIENCE)
        least, most = self.options.rounds or least, self.options.rounds or max(least, most)
        seconds: dict[Key, list[float]] = {key: [] for key in sides}

        def precise() -> bool:
            compared = pairs(seconds) if pairs else ((key, next(iter(sides))) for key in sides)
            reaches = [ratio(seconds[a], seconds[b]).reach for a, b in compared if a != b]
            return max(reaches, default=math.inf) <= PRECISION

        shuffle, deadline = random.Random(0), time.monotonic() + patience
        for done in range(most):
            if done >= least and (time.monotonic() > deadline or precise()):
                break
            for key in shuffle.sample(list(sides), len(sides)):
                seconds[key].append(sides[key]())
        return seconds

    @functools.cached_property
    def roofline(self) -> machine.Roofline:
        return machine.Roofline(self.options.rotation_bytes, self.options.threads)

    def race(self, entries: Sequence[tuple[Case, str, str]]) -> Race:
        """Interleaves (case, side, storage) entries with the bare read and the FMA peak."""
        if self.options.baseline:
            older = ((c, _BASELINES[side], s) for c, side, s in entries if side in _BASELINES)
            entries = [*entries, *older]
        runners = self._prepare(entries)
        errors = [0.0] * len(runners)

        def sample(index: int) -> float:
            _, side, _, prepared = runners[index]
            seconds, error = self._workers[side].call("sample", prepared.index)
            errors[index] = max(errors[index], error)
            return float(seconds)

        sides: dict[int | str, Callable[[], float]] = {"fma": self.roofline.fma}
        sides.update(self.roofline.reads.items())
        sides.update((index, functools.partial(sample, index)) for index in range(len(runners)))

        def fastest_read(seconds: Mapping[int | str, list[float]]) -> str:
            return min(self.roofline.reads, key=lambda name: statistics.median(seconds[name]))

        def pairs(
            seconds: Mapping[int | str, list[float]],
        ) -> Iterable[tuple[int | str, int | str]]:
            ours = [index for index, runner in enumerate(runners) if runner[1] in _BASELINES]
            return itertools.product(ours, [fastest_read(seconds), "fma", *range(len(runners))])

        try:
            seconds = self.interleave(sides, most=_MOST_RACE_ROUNDS, pairs=pairs)
        finally:
            for worker in self._workers.values():
                if worker.alive:
                    worker.call("release")

        read = fastest_read(seconds)
        race = Race(seconds[read], seconds["fma"])
        for index, (case, side, storage, prepared) in enumerate(runners):
            what = f"{case.name}: {side} ({prepared.way})"
            if self.check(what, errors[index], prepared.tolerance):
                size = case.kv_bytes(prepared.bits)
                details = {
                    "storage": storage,
                    "bytes": size,
                    "flop": case.flop,
                    "rotated_bytes": size * prepared.rotation.layers,
                    "error": errors[index],
                    "amx": prepared.amx,
                }
                race.timings.append(
                    self.timing(case.name, str(case), side, prepared.way, seconds[index], **details)
                )
        times = {(t.side, t.case, t.work, t.storage): t.seconds for t in race.timings}
        for new in (timing for timing in race.timings if timing.side in _BASELINES):
            if baseline := times.get((_BASELINES[new.side], new.case, new.work, new.storage)):
                self.against_baseline(new.case, new.storage, new.seconds, baseline)
        for first in race.timings[:1]:
            reading = [first.bytes * s for s in race.byte_seconds]
            multiplying = [first.flop * s for s in race.flop_seconds]
            self.timing(first.case, first.work, "bare read", read, reading, bytes=first.bytes)
            self.timing(first.case, first.work, "FMA peak", "float32", multiplying, flop=first.flop)
        return race

    def _prepare(
        self, entries: Sequence[tuple[Case, str, str]]
    ) -> list[tuple[Case, str, str, Prepared]]:
        expected = {}
        runners = []
        for case, side, storage in entries:
            if case not in expected:
                self.progress(f"{case.name} ({case})")
                expected[case] = Data(case).expected()
            if side in self.results.skipped:
                continue
            try:
                size = self.options.rotation_bytes
                ready = self._worker(side).call("prepare", case, storage, expected[case], size)
                runners += [(case, side, storage, prepared) for prepared in ready]
            except SideAbsentError as absent:
                if side in self.builds:
                    self.fail(f"{side} cannot be imported: {absent}")
                self.results.skipped[side] = str(absent)
            except SideError as error:
                self.fail(f"{case.name}: {side} ({storage}) failed: {error}")
                if side in self._workers and not self._workers[side].alive:
                    runners = [runner for runner in runners if runner[1] != side]
                    self._workers.pop(side).close()
        return runners

    def start_worker(self, side: str, source: str) -> Worker:
        """A new process for `side` that has loaded the module `source`. The caller closes it."""
        threads = self.options.threads
        python = os.environ.get(f"PAGEDKV_BENCH_{side.upper()}_PYTHON", sys.executable)
        environment = {} if side in self.builds else ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)}
        worker = Worker(
            python, environment, self.options.baseline if side in _BASELINES.values() else None
        )
        try:
            self.results.versions[side] = worker.call("load", source, threads)
        except BaseException:
            worker.close()
            raise
        return worker

    def _worker(self, side: str) -> Worker:
        if side not in self._workers:
            self._workers[side] = self.start_worker(side, self._sources[side])
        return self._workers[side]
