"""The usual comparison: one case in each of our formats, against the peers and the roofline."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.case import Case
from bench.estimate import ratio
from bench.formats import HALVES
from bench.session import OURS, Session
from bench.side import FLOAT


@dataclass(frozen=True)
class Targets:
    """What float16 and bfloat16 must reach. `aim` is for the share that `limit` names."""

    limit: str  # "bare read", "FMA peak" or "roofline".
    share: float | None = None
    aim: float | None = None
    pytorch: float | None = None
    fastest_peer: float | None = None


def compare(session: Session, case: Case, targets: Targets, peers: Sequence[str]) -> None:
    entries = [(case, OURS, format) for format in session.formats(HALVES)]
    race = session.race(entries + [(case, peer, FLOAT) for peer in peers])
    share = {
        "bare read": race.share_of_read,
        "FMA peak": race.share_of_peak,
        "roofline": race.share_of_roofline,
    }[targets.limit]
    for ours in race.ours:
        held = targets if ours.storage in HALVES else Targets(targets.limit)
        row = (case.name, ours.storage)
        measure = f"share of {targets.limit}"
        session.figure(*row, measure, share(ours), unit="%", at_least=held.share, aim=held.aim)
        for measure, peer, least in (
            ("speed over PyTorch's best", race.fastest_peer(FLOAT, "pytorch"), held.pytorch),
            ("speed over the fastest peer", race.fastest_peer(FLOAT), held.fastest_peer),
        ):
            if peer:
                speedup = ratio(peer.seconds, ours.seconds)
                against = f"{peer.side}: {peer.way}"
                session.figure(*row, measure, speedup, at_least=least, against=against)
