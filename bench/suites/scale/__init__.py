"""Whether the bookkeeping slows down as a cache, a batch, a tree or a sequence grows."""

import functools
import itertools
from contextlib import ExitStack, closing
from dataclasses import dataclass

from bench.estimate import ratio
from bench.session import BASELINE, OURS, Session
from bench.suites.scale import workloads
from bench.suites.scale.growth import CHUNK_TOKENS, PROMPT_TOKENS
from bench.suites.scale.workloads import CALLS, CHAIN_TOKENS, PAGE, PROMPT_PAGES
from bench.worker import Worker


@dataclass(frozen=True)
class _Sizes:
    large: int
    small: int
    label: str  # A format for either size.
    work: str
    at_most: float = 3  # The cost at the large size over that at the small one.


_FULL = _Sizes(1_000_000, 10_000, "{:,} pages", f"{CALLS} sequences of {PROMPT_PAGES} pages")
_CHAIN = _Sizes(5000, 50, "depth {:,}", f"{CALLS} forks of {CHAIN_TOKENS:,} tokens")
_STEPS = _Sizes(1_000_000, 10_000, "step {:,}", f"{CALLS} one-token steps")
_ON_FULL_CACHES = ("lookup", "step", "fork", "evict")
_REQUESTS = _Sizes(1024, 102, "{:,} requests", f"one fits for each {PROMPT_TOKENS} tokens", 15)
_TENFOLD = {
    "parents": _Sizes(50_000, 5000, "{:,} sequences", "a step with a tree for each", 15),
    "admit": _REQUESTS,
    "reserve": _REQUESTS,
    "star": _Sizes(100_000, 10_000, "{:,} nodes", "attention on a root and its leaves", 15),
    "stored": _Sizes(1_024_000, 102_400, "{:,} tokens", f"steps of {CHUNK_TOKENS}, stored", 15),
    "headless": _Sizes(1_024_000, 102_400, "{:,} tokens", "a miss in a store", 15),
}


def _fill(session: Session, workers: dict[str, Worker]) -> None:
    session.progress(f"filling {_FULL.large:,} pages")
    for build, worker in workers.items():
        size = worker.call("run", "fill", _FULL.large)
        worker.call("run", "fill", _FULL.small)
        measure = f"host memory for a page of {PAGE} tokens" + " (baseline)" * (build == BASELINE)
        session.figure("memory", "", measure, size, unit=" B")


def _measure(session: Session, workers: dict[str, Worker], case: str, sizes: _Sizes) -> None:
    labels = {size: sizes.label.format(size) for size in (sizes.large, sizes.small)}
    sides = {}
    for build, worker in workers.items():
        for size in labels:
            worker.call("run", "prepare", case, size)
            sides[build, size] = functools.partial(worker.call, "run", "sample", case, size)
    seconds = session.interleave(sides, pairs=lambda keys: itertools.combinations(keys, 2))
    if not session.check(case, sum(w.call("run", "wrong_answers") for w in workers.values()), 0):
        return
    for (build, size), times in seconds.items():
        side = labels[size] + " (baseline)" * (build == BASELINE)
        session.timing(case, sizes.work, side, "", times)
    growth = ratio(seconds[OURS, sizes.large], seconds[OURS, sizes.small])
    session.figure(
        case, "", "cost at {} over {}".format(*labels.values()), growth, at_most=sizes.at_most
    )
    if BASELINE in workers:
        for size, label in labels.items():
            ours, baseline = seconds[OURS, size], seconds[BASELINE, size]
            session.against_baseline(case, "", ours, baseline, f"at {label}")


def run(session: Session) -> None:
    cases = dict.fromkeys(_ON_FULL_CACHES, _FULL) | {"chain": _CHAIN, "steps": _STEPS} | _TENFOLD
    wanted = [case for case in cases if session.wants(case, quick=False)]
    if not wanted:
        return
    with ExitStack() as stack:
        workers = {
            build: stack.enter_context(closing(session.start_worker(build, workloads.__name__)))
            for build in session.builds
        }
        if wanted[0] in _ON_FULL_CACHES:
            _fill(session, workers)
        for case in wanted:
            _measure(session, workers, case, cases[case])
