"""A real model's `generate`, on pagedkv and on stock Transformers."""

from bench.formats import HALVES
from bench.session import Session

_LONG = ("generate", "generate-bf16", "samples-repeated", "samples-stock")
_SHORT = ("short-1", "short-16", "short-batch")
_ENCODERS = ("whisper-greedy", "whisper-beams", "second-question")


def run(session: Session) -> None:
    # The modules are imported late, since they bring torch and its threads into this process.
    if wanted := [case for case in _SHORT if session.wants(case, quick=False)]:
        from bench.suites.model import short_prompts

        short_prompts.measure(session, wanted)
    if wanted := [case for case in _ENCODERS if session.wants(case, quick=False)]:
        from bench.suites.model import encoders

        encoders.measure(session, wanted)
    if wanted := [case for case in _LONG if session.wants(case, quick=False)]:
        from bench.suites.model import generation

        generation.measure(session, wanted, session.formats(HALVES))
