"""A real model's first token in a new cache: from a store, against computing the prompt."""

from bench.session import Session


def run(session: Session) -> None:
    if session.wants("first-token", quick=False):
        # Imported late: it brings torch and its threads into this process.
        from bench.suites.stores import first_token

        first_token.measure(session, session.formats(["float32"]))
