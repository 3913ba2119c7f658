"""Decode and prefill: checks every side of a case, and interleaves them all with a copy.

A storage is a format for a `Cache`, or else one of bench/gpu/engine.py for the operators.
"""

import functools
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from bench.case import Case, Data, Expected, Rotation
from bench.formats import HALVES
from bench.gpu import engine, ours, peers
from bench.gpu.device import Device
from bench.gpu.targets import Race, judge
from bench.session import OPERATORS, OURS, Session
from bench.side import Runner, Way

_PEERS = {"pytorch": peers.pytorch, "flashinfer": peers.flashinfer}
_COPIES = 8  # In one sample.


@dataclass
class _Side:
    name: str
    storage: str
    way: Way
    runner: Runner
    error: float = 0  # The worst of all rounds.


def _warmed_up(device: Device, way: Way, data: Data, rotation: Rotation) -> Runner:
    runner = way.build(data, rotation)
    device.seconds(runner.run)
    return runner


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _ours(
    session: Session, device: Device, data: Data, storages: Iterable[str], rotation: Rotation
) -> Iterator[_Side]:
    case = data.case
    for storage in storages:
        if " " in storage:
            name, way = OPERATORS, engine.way(device, case, storage)
        else:
            name, way = OURS, ours.way(device.name, case, storage)
        try:
            yield _Side(name, storage, way, _warmed_up(device, way, data, rotation))
        except Exception as error:  # The other sides are still worth their results.
            session.fail(f"{case.name}: {name} ({storage}) failed: {_first_line(error)}")
            if device.has_faulted():
                raise
            traceback.print_exc()


def _peers(
    session: Session, device: Device, data: Data, format: str, rotation: Rotation
) -> Iterator[_Side]:
    """Those that can do the work here."""
    for name, ways in _PEERS.items():
        try:
            offered = ways(device.name, data.case, format)
        except Exception as error:  # Absent, or built for another torch.
            session.results.skipped[name] = _first_line(error)
            continue
        for way in offered:
            try:
                yield _Side(name, format, way, _warmed_up(device, way, data, rotation))
            except Exception as error:  # No kernel for this GPU or shape, or none that compiles.
                what = f"{name} ({way.name}) in {data.case.name}"
                session.results.skipped[what] = _first_line(error)


def _race(
    session: Session, device: Device, case: Case, expected: Expected, sides: list[_Side], calls: int
) -> Race:
    def sample(side: _Side) -> float:
        side.runner.reset()
        seconds = device.seconds(side.runner.run)
        side.error = max(side.error, expected.error(side.runner.output()))
        return seconds / calls

    samplers = [functools.partial(sample, side) for side in sides]
    samplers.append(functools.partial(device.seconds, device.copy, _COPIES))
    *seconds, copying = session.interleave(dict(enumerate(samplers))).values()
    timings = [
        session.timing(
            case.name,
            str(case),
            side.name,
            side.way.name,
            times,
            storage=side.storage,
            bytes=case.kv_bytes(side.way.bits),
            flop=case.flop,
            error=side.error,
        )
        for side, times in zip(sides, seconds, strict=True)
        if session.check(
            f"{case.name}: {side.name} ({side.way.name})", side.error, side.way.tolerance
        )
    ]
    return Race(
        case,
        {timing.storage: timing for timing in timings if timing.side not in _PEERS},
        [timing for timing in timings if timing.side in _PEERS],
        [each / (2 * device.copy_bytes) for each in copying],
    )


def measure(
    session: Session,
    device: Device,
    case: Case,
    storages: Sequence[str],
    rotation: Rotation,
    targeted: bool = True,
) -> None:
    session.progress(f"{case.name} ({case})")
    data = Data(case)
    sides = list(_ours(session, device, data, storages, rotation))
    formats = {storage.split()[0] for storage in storages}
    for format in HALVES:
        if format in formats and not case.latent_dim:
            sides += _peers(session, device, data, format, rotation)
    judge(session, _race(session, device, case, data.expected(), sides, rotation.layers), targeted)
