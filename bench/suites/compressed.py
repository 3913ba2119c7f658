"""The 8-bit and 4-bit formats against our own float16, and against the peers' 8-bit caches."""

from dataclasses import replace

from bench import ours
from bench.case import Case
from bench.estimate import ratio
from bench.formats import COMPRESSED
from bench.session import OPERATORS, OURS, Session
from bench.side import EIGHT_BIT
from bench.suites.decode import A, B, D
from bench.suites.prefill import CHUNK, PROMPT

_MOST_BITS = {"int8": 8.5, "float8_e4m3": 8, "float8_e5m2": 8, "int4": 5}
# A format's speed in decoding: the format to beat, by how much, and the aim.
_DECODE = {
    "int8": ("float16", 1.5, 1.8),
    "float8_e4m3": ("float16", 1.1, 1.4),
    "float8_e5m2": ("float16", 1.1, 1.4),
    "int4": ("int8", 1.2, 1.5),
}
_PREFILL = ("float16", 0.9, None)


def _speed(session: Session, case: Case, formats: list[str]) -> None:
    decoding = case.new == 1
    targets = {format: _DECODE[format] if decoding else _PREFILL for format in formats}
    rivals = [rival for rival, _, _ in targets.values()]
    entries = [(case, OURS, format) for format in dict.fromkeys(rivals + formats)]
    peers = session.peers(usually=decoding) if "int8" in formats else []
    race = session.race(entries + [(case, peer, EIGHT_BIT) for peer in peers])
    seconds = {timing.storage: timing.seconds for timing in race.ours}
    for format, (rival, least, aim) in targets.items():
        if format in seconds and rival in seconds:
            speedup = ratio(seconds[rival], seconds[format])
            measure = f"speed over our {rival}"
            session.figure(case.name, format, measure, speedup, at_least=least, aim=aim)
    if "int8" in seconds and (peer := race.fastest_peer(EIGHT_BIT)):
        session.figure(
            case.name,
            "int8",
            "speed over the fastest 8-bit peer",
            ratio(peer.seconds, seconds["int8"]),
            at_least=1.7 if decoding else None,
            against=f"{peer.side}: {peer.way}",
        )


def _calibrated_speed(session: Session, case: Case, format: str) -> None:
    for side, storage in (OURS, format), (OPERATORS, f"{format} packed"):
        race = session.race(
            [(each, side, storage) for each in (case, replace(case, calibrated=True))]
        )
        seconds = [timing.seconds for timing in race.timings if timing.side == side]
        if len(seconds) == 2:
            measure = "speed with a key center and spread"
            session.figure(case.name, storage, measure, ratio(*seconds), at_least=0.98)


def run(session: Session) -> None:
    formats = [format for format in session.formats(COMPRESSED) if format in COMPRESSED]
    if session.wants("bits"):
        for format in formats:
            bits, most = ours.bits_per_value(A, format), _MOST_BITS[format]
            session.figure("bits", format, "bits per value", bits, unit="", at_most=most)
    for case in (A, B, PROMPT, CHUNK):
        if formats and session.wants(case.name, quick=case is A):
            _speed(session, case, formats)
    for case in (A, B, D):
        if session.wants(name := f"calibrated-{case.name}", quick=False):
            for format in formats if session.options.formats else formats[:1]:
                _calibrated_speed(session, replace(case, name=name), format)
