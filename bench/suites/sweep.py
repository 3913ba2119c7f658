"""Decoding along each axis of the shape, to find cliffs. The points of an axis are interleaved."""

import itertools

from bench.case import Case
from bench.estimate import ratio
from bench.session import OURS, Session

_FLAT = 1.15  # What time per key may grow by for ten times the keys, or an uneven batch.
_TARGETS = {("context-131", "float16"): {"at_least": 0.55, "aim": 0.70}}

_AXES = {
    "group": [Case(f"group-{g}", 4 * g, 4, 128, (4096,)) for g in (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)],
    "dim": [Case(f"dim-{d}", 16, 4, d, (4096,)) for d in (64, 72, 80, 96, 128, 192, 256)],
    "context": [Case(f"context-{n}", 32, 8, 128, (n,)) for n in (64, 131, 1310, 13107, 131072)],
    "batch": [Case(f"batch-{n}", 32, 8, 128, (512,) * n) for n in (1, 10, 100)],
    "new": [Case(f"new-{n}", 32, 8, 128, (1024,), new=n) for n in (2, 3, 5, 9, 17, 33)],
    "ragged": [
        Case("ragged-even", 32, 8, 128, (1024,) * 16),
        Case("ragged-ramp", 32, 8, 128, tuple(range(64, 2048, 128))),
        Case("ragged-outlier", 32, 8, 128, (37,) * 15 + (15829,)),
    ],
}


def _axis(session: Session, axis: str, cases: list[Case], format: str) -> None:
    race = session.race([(case, OURS, format) for case in cases])
    for timing in race.ours:
        share = race.share_of_roofline(timing)
        session.figure(
            timing.case,
            format,
            "share of roofline",
            share,
            unit="%",
            **_TARGETS.get((timing.case, format), {}),
        )
    neighbours = list(itertools.pairwise(race.ours))
    against_first = [(race.ours[0], other) for other in race.ours[1:]]
    pairs = {"context": neighbours, "batch": neighbours, "ragged": against_first}
    for base, other in pairs.get(axis, []):
        growth = ratio(other.seconds, base.seconds) * base.bytes / other.bytes
        measure = f"time per key over {base.case}"
        session.figure(other.case, format, measure, growth, at_most=_FLAT)


def run(session: Session) -> None:
    for axis, points in _AXES.items():
        if cases := [case for case in points if session.wants(case.name, quick=False)]:
            for format in session.formats(("float16", "float32")):
                _axis(session, axis, cases, format)
