"""The block operators, against a bare copy and against the same work in torch indexing."""

from bench.session import Session

CASES = (
    *("copy", "swap", "gather", "gather-nz", "gather-functional"),
    *("flash", "flash-hnd", "flash-random", "flash-decode", "flash-fp8", "flash-fp8-decode"),
    *("split", "split-random", "split-decode", "split-fp8", "split-fp8-decode"),
    *("reconstruct", "reconstruct-fp8"),
    *("mla-append", "mla-append-fp8", "mla-load", "mla-load-fp8", "mla-set", "mla-set-v2"),
)


def run(session: Session) -> None:
    if wanted := [case for case in CASES if session.wants(case, quick=False)]:
        # Imported late: it brings torch and its threads into this process.
        from bench.suites.operators import timing

        timing.measure(session, wanted)
