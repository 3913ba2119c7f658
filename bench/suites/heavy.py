"""Decoding in which many query rows meet each key, so that arithmetic matters as much as memory."""

from bench.case import Case
from bench.compare import Targets, compare
from bench.session import Session

_SHARES = {
    Case("group-8", 64, 8, 128, (16384,)): 0.68,
    Case("draft", 32, 8, 128, (8192,), new=8): 0.65,
    Case("forks", 32, 8, 128, (4096 + 128,) * 16, shared=4096): 0.65,
}


def run(session: Session) -> None:
    for case, share in _SHARES.items():
        if session.wants(case.name):
            targets = Targets("roofline", share=share, aim=0.85)
            compare(session, case, targets, session.peers(usually=False))
