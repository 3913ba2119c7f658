"""One new token for each sequence: bound by memory."""

from bench.case import Case
from bench.compare import Targets, compare
from bench.session import Session

A = Case("A", 32, 8, 128, (16384,))
B = Case("B", 32, 8, 128, (2048,) * 16)
C = Case("C", 32, 32, 128, (4096,))
D = Case("D", 9, 3, 64, (4096,))

_GROUPED = Targets("bare read", share=0.82, aim=0.92, pytorch=2, fastest_peer=1.25)
_TARGETS = {
    A: _GROUPED,
    B: _GROUPED,
    C: Targets("bare read", share=0.90, aim=0.97, fastest_peer=1),
    D: Targets("bare read", share=0.72, aim=0.85, fastest_peer=1.2),
}


def run(session: Session) -> None:
    for case, targets in _TARGETS.items():
        if session.wants(case.name):
            compare(session, case, targets, session.peers())
