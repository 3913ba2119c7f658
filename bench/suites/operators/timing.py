"""Checks and times the operators' workloads."""

import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from bench.estimate import ratio
from bench.session import OURS, Session, timed
from bench.suites.operators.workloads import BYTES, Workload, make_workload


def _outcome(workload: Workload, work: Callable[[], object]) -> list[torch.Tensor]:
    """The bytes of all that `work` writes or returns. The workload's tensors are put back."""
    before = [tensor.clone() for tensor in workload.written]
    returned = work()
    results = [*workload.written, *(returned if isinstance(returned, tuple) else ())]
    outcome = [tensor.flatten().view(torch.uint8).clone() for tensor in results]
    for tensor, saved in zip(workload.written, before, strict=True):
        tensor.copy_(saved)
    return outcome


def _rested(work: Callable[[], object]) -> float:
    time.sleep(0.02)  # Until torch's idle threads stop spinning on the CPUs that memcpy needs.
    return timed(work)


def race(
    session: Session,
    case: str,
    workload: Workload,
    memcpy: Callable[[], object],
    timer: Callable[[Callable[[], object]], float],
) -> None:
    """`memcpy` copies as many bytes as the workload moves."""
    ours = _outcome(workload, workload.ours)
    for way, work in workload.in_torch.items():
        pairs = zip(ours, _outcome(workload, work), strict=True)
        if not session.check(f"{case} (or {way})", sum(not torch.equal(*p) for p in pairs), 0):
            return
    sides = {OURS: workload.ours, **workload.in_torch} | (
        {"memcpy": memcpy} if workload.near_memcpy else {}
    )
    seconds = session.interleave({k: functools.partial(timer, v) for k, v in sides.items()})
    best = min(workload.in_torch, key=lambda way: statistics.median(seconds[way]))
    session.timing(case, workload.work, OURS, "", seconds[OURS], bytes=workload.bytes)
    session.timing(case, workload.work, "torch", best, seconds[best], bytes=workload.bytes)
    speed = ratio(seconds[best], seconds[OURS])
    session.figure(case, "", "speed over torch", speed, at_least=workload.over_torch, against=best)
    if workload.near_memcpy:
        session.timing(case, workload.work, "memcpy", "", seconds["memcpy"], bytes=workload.bytes)
        share = ratio(seconds["memcpy"], seconds[OURS])
        session.figure(case, "", "share of memcpy", share, unit="%", at_least=0.8)


def measure(session: Session, cases: Iterable[str]) -> None:
    threads = session.options.threads
    torch.set_num_threads(threads)
    session.results.versions["torch"] = torch.__version__
    source, target = (torch.ones(BYTES, dtype=torch.uint8).chunk(threads) for _ in range(2))

    def copy(to: torch.Tensor, part: torch.Tensor) -> None:
        ctypes.memmove(to.data_ptr(), part.data_ptr(), len(part))

    def memcpy() -> None:
        list(pool.map(copy, target, source))

    with ThreadPoolExecutor(threads) as pool:
        for case in cases:
            session.progress(case)
            torch.manual_seed(0)
            race(session, case, make_workload(case), memcpy, _rested)
