"""What the page tables cost: forking, and planning and committing a step."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import pagedkv
from bench import machine, ours
from bench.case import Case, Data, Rotation, relative_error
from bench.estimate import ratio
from bench.formats import HALVES, TOLERANCE
from bench.session import OURS, Session, timed

_FORK = Case("fork", 32, 8, 128, (32768,))
_PLAN = Case("plan", 8, 2, 128, (4096,) * 64)
_LAYERS = 32
_FORKS = 32  # In one timing, as one fork is too short for the clock.


def _fork(session: Session, format: str) -> None:
    data, threads = Data(_FORK), session.options.threads
    size = int(_FORK.kv_bytes(ours.bits_per_value(_FORK, format))) * _LAYERS
    cache = pagedkv.Cache([ours.layer(_FORK, format)] * _LAYERS, memory=size * 9 // 8)
    sequence = cache.sequence()
    for start in range(0, _FORK.lengths[0], 256):
        k, v = (data.pool[rows[0][start : start + 256]] for rows in (data.keys, data.values))
        ours.append(cache, sequence, _LAYERS, k, v)

    # The copy is at its best: as many bytes, contiguous, into memory that is already mapped.
    repeats = max(1, size // session.options.rotation_bytes)
    source, target = (machine.huge_buffer(size // repeats) for _ in range(2))
    source[:], target[:] = 1, 0
    parts = [np.array_split(buffer, threads) for buffer in (target, source)]
    with ThreadPoolExecutor(threads) as pool:

        def copy() -> None:
            for _ in range(repeats):
                list(pool.map(np.copyto, *parts))

        def fork() -> float:
            forks: list[pagedkv.Sequence] = []
            return timed(lambda: forks.extend(sequence.fork() for _ in range(_FORKS))) / _FORKS

        seconds = session.interleave({OURS: fork, "copy": lambda: timed(copy)})

    keys = sequence.fork().read(_LAYERS - 1)[0]
    error = relative_error(keys[None], data.pool[data.keys[0]][None])
    if session.check(f"a {format} fork", error, TOLERANCE[format]):
        work = f"{_FORK}, {_LAYERS} layers"
        session.timing("fork", work, OURS, format, seconds[OURS], storage=format)
        session.timing("fork", work, "copy", format, seconds["copy"], storage=format, bytes=size)
        speedup = ratio(seconds["copy"], seconds[OURS])
        session.figure("fork", format, "speed over copying", speedup, at_least=1000)


def _plan(session: Session, format: str) -> None:
    data = Data(_PLAN)
    stack = ours.Stack(format, data, Rotation(1, _LAYERS), session.options.threads)
    expected, overheads, errors = data.expected(), [], []

    def step() -> float:
        seconds = timed(stack.run)
        overheads.append(stack.bookkeeping_seconds)
        errors.append(expected.error(stack.out))
        stack.reset()
        return seconds - stack.bookkeeping_seconds

    kernels = session.interleave({OURS: step})[OURS]
    if session.check(f"plan: {format}", max(errors), TOLERANCE[format]):
        work = f"{_PLAN}, {_LAYERS} layers"
        session.timing("plan", work, "step and commit", format, overheads, storage=format)
        session.timing("plan", work, "attend", format, kernels, storage=format, error=max(errors))
        measure = "step and commit, as a share of attend"
        session.figure("plan", format, measure, ratio(overheads, kernels), unit="%", at_most=0.01)


def run(session: Session) -> None:
    for case, measure in ((_FORK, _fork), (_PLAN, _plan)):
        if session.wants(case.name, quick=False):
            session.progress(f"{case.name} ({case})")
            for format in session.formats(HALVES):
                measure(session, format)
