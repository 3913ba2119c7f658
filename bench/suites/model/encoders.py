"""Models with an encoder or a vision tower, on real speech and on a picture."""

import functools
import itertools
import shutil
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

import pagedkv.transformers
from bench.estimate import ratio
from bench.session import OURS, Session, timed
from bench.suites.model import media
from bench.suites.model.generation import STOCK, prepare

_WHISPER = "openai/whisper-tiny"
_VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
_BEAMS = {
    "whisper-greedy": (1, {"at_least": 1.0}),
    "whisper-beams": (5, {"at_least": 1.3, "aim": 2}),
}
_ANSWER_TOKENS = 16


def _load(auto: Any, name: str) -> dict[str, Any]:
    """The two sides share their weights, since where those lie in memory matters."""
    models = {side: auto.from_pretrained(name, dtype="float32") for side in (STOCK, OURS)}
    models[OURS].load_state_dict(models[STOCK].state_dict(), assign=True)
    return models


def _race(
    session: Session,
    case: str,
    work: str,
    calls: dict[str, Callable[[], torch.Tensor]],
    rounds: int,
) -> dict[str, list[float]] | None:
    """The times of each side, or None if their tokens ever differ."""
    tokens: dict[str, list[Any]] = {side: [] for side in calls}

    def sample(side: str) -> float:
        return timed(lambda: tokens[side].append(calls[side]().tolist()))

    sides = {side: functools.partial(sample, side) for side in calls}
    for side in sides.values():
        side()
    seconds = session.interleave(sides, least=rounds, most=rounds)
    if tokens[OURS] != tokens[STOCK]:
        session.fail(f"{case}: the tokens differ from those of {STOCK}")
        return None
    work += f", a text of {len(tokens[OURS][-1][0])} tokens"
    session.timing(case, work, STOCK, "SDPA, float32", seconds[STOCK], storage="float32")
    session.timing(case, work, OURS, "float32", seconds[OURS], storage="float32")
    return seconds


def _transcribe(model: Any, states: torch.Tensor, beams: int) -> torch.Tensor:
    encoded = BaseModelOutput(last_hidden_state=states)
    tokens: torch.Tensor = model.generate(encoder_outputs=encoded, language="en", num_beams=beams)
    return tokens


def _whisper(session: Session, cases: list[str]) -> None:
    """The encoder is the same on both sides, so it runs once, outside the timing."""
    if shutil.which("espeak-ng") is None:
        session.results.skipped["whisper"] = "it needs espeak-ng, to speak a sentence"
        return
    models = _load(transformers.AutoModelForSpeechSeq2Seq, _WHISPER)
    extract = transformers.WhisperFeatureExtractor.from_pretrained(_WHISPER)
    sound = extract(media.speech(), sampling_rate=media.SAMPLE_RATE, return_tensors="pt")
    with torch.no_grad():
        states = models[STOCK].get_encoder()(sound.input_features).last_hidden_state
    with pagedkv.transformers.enable(models[OURS]):
        for case in cases:
            session.progress(case)
            beams, targets = _BEAMS[case]
            calls = {x: functools.partial(_transcribe, models[x], states, beams) for x in models}
            if seconds := _race(session, case, _WHISPER, dict(calls), rounds=61):
                speed = ratio(seconds[STOCK], seconds[OURS])
                session.figure(case, "float32", f"speed over {STOCK}", speed, **targets)


def _second_question(session: Session, case: str) -> None:
    """Each round asks a new question. The first, which is not timed, shows the picture."""
    session.progress(case)
    models = _load(transformers.AutoModelForImageTextToText, _VISION)
    processor = transformers.AutoProcessor.from_pretrained(_VISION)  # type: ignore[no-untyped-call]

    def prompt(question: str) -> Any:
        content = [{"type": "image", "image": media.picture()}, {"type": "text", "text": question}]
        return processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )

    rounds = session.options.rounds or 5
    topics = itertools.cycle(("shapes", "colours", "circle", "square", "background", "layout"))
    prompts = [prompt(f"{n}. Describe the {next(topics)}.") for n in range(rounds + 1)]

    def ask(model: Any, remaining: Any) -> Any:
        return model.generate(**next(remaining), do_sample=False, max_new_tokens=_ANSWER_TOKENS)

    calls = {side: functools.partial(ask, models[side], iter(prompts)) for side in models}
    with pagedkv.transformers.enable(models[OURS]):
        seconds = _race(session, case, _VISION, dict(calls), rounds)
    if seconds:
        share = ratio(seconds[OURS], seconds[STOCK])
        session.figure(case, "float32", f"time over {STOCK}'", share, at_most=1 / 3)


def measure(session: Session, cases: list[str]) -> None:
    prepare(session)
    if spoken := [case for case in cases if case in _BEAMS]:
        _whisper(session, spoken)
    if "second-question" in cases:
        _second_question(session, "second-question")
