"""Decode and prefill: checks every side, interleaves them with a copy, and sets the targets."""

import functools
import statistics
from collections.abc import Iterator, Sequence

from bench.case import Case, Data, Expected, Rotation
from bench.estimate import ratio
from bench.formats import HALVES
from bench.gpu import ours, peers
from bench.gpu.device import Device
from bench.results import Timing
from bench.session import OURS, Session
from bench.side import Runner, Way

_PEERS = {"pytorch": peers.pytorch, "flashinfer": peers.flashinfer}
_DECODE_SHARE, _PREFILL_SHARE = 0.85, 0.70
_COPIES = 8  # In one sample.


def _peers(
    session: Session, device: Device, data: Data, format: str, rotation: Rotation
) -> Iterator[tuple[str, Way, Runner]]:
    """Those that can do the work here."""
    if format not in HALVES or data.case.latent_dim:
        return
    for side, ways in _PEERS.items():
        try:
            offered = ways(device.name, data.case, format)
        except Exception as error:  # Absent, or built for another torch.
            session.results.skipped[side] = _first_line(error)
            continue
        for way in offered:
            try:
                runner = way.build(data, rotation)
                device.seconds(runner.run)
            except Exception as error:  # No kernel for this GPU or shape, or none that compiles.
                what = f"{side} ({way.name}) in {data.case.name}"
                session.results.skipped[what] = _first_line(error)
            else:
                yield side, way, runner


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _race(
    session: Session,
    device: Device,
    data: Data,
    expected: Expected,
    format: str,
    rotation: Rotation,
) -> tuple[list[Timing], list[float]]:
    """The sides that were right in every round, and the seconds for a byte read or written."""
    case = data.case
    way = ours.way(device.name, case, format)
    sides = [(OURS, way, way.build(data, rotation))]
    device.seconds(sides[0][2].run)
    sides += _peers(session, device, data, format, rotation)
    errors = [0.0] * len(sides)

    def sample(index: int) -> float:
        runner = sides[index][2]
        runner.reset()
        seconds = device.seconds(runner.run)
        errors[index] = max(errors[index], expected.error(runner.output()))
        return seconds / rotation.layers

    samplers = [functools.partial(sample, index) for index in range(len(sides))]
    samplers.append(functools.partial(device.seconds, device.copy, _COPIES))
    *seconds, copying = session.interleave(dict(enumerate(samplers))).values()
    timings = [
        session.timing(
            case.name,
            str(case),
            side,
            way.name,
            times,
            storage=format,
            bytes=case.kv_bytes(way.bits),
            flop=case.flop,
            error=error,
        )
        for (side, way, _), times, error in zip(sides, seconds, errors, strict=True)
        if session.check(f"{case.name}: {side} ({way.name})", error, way.tolerance)
    ]
    return timings, [each / (2 * device.copy_bytes) for each in copying]


def _judge(
    session: Session, case: Case, format: str, timings: list[Timing], byte_seconds: list[float]
) -> None:
    if not timings or timings[0].side != OURS:
        return
    mine, decode = timings[0], case.new == 1
    targeted = format in HALVES and not case.latent_dim
    figure = functools.partial(session.figure, case.name, format)
    if decode:
        figure(
            "share of bandwidth",
            ratio(byte_seconds, mine.seconds) * mine.bytes,
            unit="%",
            at_least=_DECODE_SHARE if targeted else None,
            against=f"a copy, at {1e-9 / statistics.median(byte_seconds):,.0f} GB/s",
        )
    for side in _PEERS:
        if ways := [timing for timing in timings if timing.side == side]:
            best = min(ways, key=lambda timing: statistics.median(timing.seconds))
            target = 1 if decode else _PREFILL_SHARE if side == "pytorch" else None
            speed = ratio(best.seconds, mine.seconds)
            figure(f"speed over {side}", speed, at_least=target, against=best.way)
        elif side == "pytorch" and targeted:
            session.fail(f"{case.name}: no fused kernel of PyTorch's gave a result to compare with")


def measure(
    session: Session, device: Device, case: Case, formats: Sequence[str], rotation: Rotation
) -> None:
    data = Data(case)
    expected = data.expected()
    for format in formats:
        session.progress(f"{case.name} ({case}), {format}")
        _judge(session, case, format, *_race(session, device, data, expected, format, rotation))
