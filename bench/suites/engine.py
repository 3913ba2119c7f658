"""Attention on an engine's own blocks, planning included, against a `Cache` and the peers."""

from bench.case import Case
from bench.estimate import ratio
from bench.formats import HALVES, TOLERANCE
from bench.session import OPERATORS, OURS, Session
from bench.side import FLOAT
from bench.suites.decode import A, B, D
from bench.suites.prefill import CHUNK, PROMPT

# The least speed over a `Cache`, in decode and in prefill.
_LAYOUTS = {
    "NHD": (0.85, 0.90),
    "dense": (0.85, 0.90),
    "packed": (0.97, 0.97),
    "HND": (None, None),
    "x-split": (None, None),
}
_OVER_PEERS = 1.5
# It has the smallest heads, and so the least attention for each block that is planned.
_PLANNING = Case("planning", 9, 3, 64, (4096,) * 256)
_PLANNING_SHARE, _LAYERS = 0.01, 32


def _compare(session: Session, case: Case, format: str) -> None:
    decode = case.new == 1
    # The other formats are only packed.
    storages = {f"{format} {name}": name for name in (_LAYOUTS if format in HALVES else ["packed"])}
    peers = session.peers() if decode and format in HALVES else []
    race = session.race(
        [(case, OURS, format)]
        + [(case, OPERATORS, storage) for storage in storages]
        + [(case, peer, FLOAT) for peer in peers]
    )
    peer = race.fastest_peer(FLOAT)
    for timing in (timing for timing in race.timings if timing.side == OPERATORS):
        least = _LAYOUTS[storages[timing.storage]][0 if decode else 1]
        row = case.name, timing.storage
        for own in race.ours:
            speed = ratio(own.seconds, timing.seconds)
            session.figure(*row, "speed over a Cache", speed, at_least=least)
        if peer:
            session.figure(
                *row,
                "speed over the fastest peer",
                ratio(peer.seconds, timing.seconds),
                at_least=least and _OVER_PEERS,
                against=f"{peer.side}: {peer.way}",
            )


def _planning(session: Session) -> None:
    case = _PLANNING
    session.progress(f"{case.name} ({case})")
    worker = session.start_worker(OPERATORS, "bench.engine")
    try:
        rounds = session.options.rounds or 9
        planning, attending, error = worker.call("run", "time_planning", case, rounds)
    finally:
        worker.close()
    if session.check(case.name, error, TOLERANCE["float16"]):
        session.timing(case.name, str(case), OPERATORS, "plan", planning)
        session.timing(case.name, str(case), OPERATORS, "one layer", attending)
        share = ratio(planning, attending) / _LAYERS
        measure = f"share of attention over {_LAYERS} layers"
        session.figure(case.name, "float16 NHD", measure, share, unit="%", at_most=_PLANNING_SHARE)


def run(session: Session) -> None:
    for case in A, B, D, PROMPT, CHUNK:
        if session.wants(case.name, quick=False):
            for format in session.formats(HALVES):
                _compare(session, case, format)
    if session.wants(_PLANNING.name, quick=False):
        _planning(session)
