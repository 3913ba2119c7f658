"""What each compressed format costs in accuracy, beside llama.cpp's q8_0 and q4_0 rounding."""

from bench.formats import COMPRESSED
from bench.session import Session
from bench.suites.quality import outliers

# These run only when they are named, since each takes minutes.
_MODELS = {
    "text-pythia": "EleutherAI/pythia-160m",
    "text-gpt2": "openai-community/gpt2",
    "text-smollm2-135m": "HuggingFaceTB/SmolLM2-135M",
    "text-smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
}


def run(session: Session) -> None:
    formats = session.formats(COMPRESSED)
    for case in outliers.CASES:
        if session.wants(case, quick=case == "outliers-spread"):
            outliers.measure(session, case, formats)
    models = {"text": session.options.model} | (_MODELS if session.options.cases else {})
    for case, model in models.items():
        if session.wants(case, quick=False):
            # Imported late: it brings torch and its threads into this process.
            from bench.suites.quality import text

            text.measure(session, case, model, formats)
