"""The figures of a race of decode or prefill, and their targets, which are set for an H100."""

import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from bench.case import Case
from bench.estimate import ratio
from bench.formats import HALVES
from bench.gpu.engine import GRAPH
from bench.results import Timing
from bench.session import Session

_SHARE_OF_COPY = 0.90
_OVER_FLOAT16 = {"int8": 1.6, "float8_e4m3": 1.6}
_OVER_PEERS_IN_DECODE = {"pytorch": 1.0, "flashinfer": 1.0}
_OVER_PEERS_IN_PREFILL = {"pytorch": 0.70}


@dataclass(frozen=True)
class Race:
    """The sides that were right in every round."""

    case: Case
    ours: dict[str, Timing]  # By storage.
    peers: Sequence[Timing]
    byte_seconds: list[float]  # For a byte that a copy reads or writes.


def _against_peers(session: Session, race: Race, mine: Timing, targeted: bool) -> None:
    case, format = race.case, mine.storage.split()[0]
    fastest: dict[str, Timing] = {}
    for timing in sorted(race.peers, key=lambda timing: statistics.median(timing.seconds)):
        if timing.storage == format:
            fastest.setdefault(timing.side, timing)
    if "pytorch" not in fastest:
        session.fail(f"{case.name}: no fused kernel of PyTorch's to compare {mine.storage} with")
    targets = _OVER_PEERS_IN_DECODE if case.new == 1 else _OVER_PEERS_IN_PREFILL
    alone = " only: FlashInfer did not run" * ("flashinfer" in targets.keys() - fastest.keys())
    for side, peer in fastest.items():
        session.figure(
            case.name,
            mine.storage,
            f"speed over {side}",
            ratio(peer.seconds, mine.seconds),
            at_least=targets.get(side) if targeted else None,
            against=peer.way + alone,
        )


def judge(session: Session, race: Race, targeted: bool) -> None:
    """Without `targeted`, the figures are only shown."""
    decode = race.case.new == 1
    for storage, mine in race.ours.items():
        format = storage.split()[0]
        figure = functools.partial(session.figure, race.case.name, storage)
        if decode:
            figure(
                "share of bandwidth",
                ratio(race.byte_seconds, mine.seconds) * mine.bytes,
                unit="%",
                at_least=_SHARE_OF_COPY if targeted and format in HALVES else None,
                against=f"a copy, at {1e-9 / statistics.median(race.byte_seconds):,.0f} GB/s",
            )
        if format not in HALVES and (half := race.ours.get(storage.replace(format, "float16"))):
            least = _OVER_FLOAT16.get(format) if targeted and decode else None
            speed = ratio(half.seconds, mine.seconds)
            figure("speed over float16", speed, at_least=least, against=half.way)
        if storage.endswith(GRAPH):  # The peers are not captured, so they are no match for it.
            if eager := race.ours.get(storage.removesuffix(GRAPH)):
                figure("speed over eager", ratio(eager.seconds, mine.seconds), against=eager.way)
        elif format in HALVES and not race.case.latent_dim:
            _against_peers(session, race, mine, targeted)
