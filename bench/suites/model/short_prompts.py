"""Whole calls of `generate` on new, short prompts, where pagedkv has nothing to save."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import pagedkv.transformers
from bench.case import Array, relative_error
from bench.estimate import ratio
from bench.session import OURS, Session, timed
from bench.suites.model import generation

_PROMPT = 12


@dataclass(frozen=True)
class _Case:
    rows: int
    new_tokens: int
    at_most: float
    rounds: int  # The differences are small, so it takes many to see them.


CASES = {
    "short-1": _Case(rows=1, new_tokens=1, at_most=1.1, rounds=61),
    "short-16": _Case(rows=1, new_tokens=16, at_most=1.0, rounds=31),
    "short-batch": _Case(rows=32, new_tokens=16, at_most=1.0, rounds=21),
}


class _Side:
    """Sides draw the same prompts in the same order, and none of them twice."""

    def __init__(self, model: Any, case: _Case, seed: int) -> None:
        self._model, self._case = model, case
        self._generator = torch.Generator().manual_seed(seed)
        self.logits: list[Array] = []

    def __call__(self) -> float:
        case, vocabulary = self._case, self._model.config.vocab_size
        shape = case.rows, _PROMPT + case.new_tokens
        text = torch.randint(vocabulary // 8, vocabulary // 2, shape, generator=self._generator)
        script = generation.Script(text[:, _PROMPT:])
        options = {"do_sample": False, "max_new_tokens": case.new_tokens}
        call = functools.partial(script.generate, self._model, text[:, :_PROMPT], **options)
        seconds = timed(call)
        self.logits.append(script.logits())
        return seconds


def _measure(session: Session, name: str, weights: str, models: dict[str, Any]) -> None:
    case = CASES[name]
    sides = {side: _Side(model, case, list(CASES).index(name)) for side, model in models.items()}
    for side in sides.values():
        side()
    seconds = session.interleave(sides, least=case.rounds)
    logits = [np.concatenate(sides[side].logits) for side in (OURS, generation.STOCK)]
    if weights != "float32":
        # Among thousands of tokens, 16-bit layers send a few far astray on either side.
        logits = [each.reshape(1, -1) for each in logits]
    error = relative_error(*logits)
    if not session.check(f"{name}: {weights}", error, generation.tolerance(weights)):
        return
    work = f"{session.options.model}, {case.rows} x {_PROMPT} tokens and {case.new_tokens} new"
    theirs = seconds[generation.STOCK]
    session.timing(name, work, generation.STOCK, f"SDPA, {weights}", theirs, storage=weights)
    session.timing(name, work, OURS, weights, seconds[OURS], storage=weights, error=error)
    share = ratio(seconds[OURS], theirs)
    session.figure(name, weights, f"time over {generation.STOCK}'", share, at_most=case.at_most)


def measure(session: Session, cases: list[str]) -> None:
    generation.prepare(session)
    for weights in ("float32", "bfloat16"):
        models = {side: generation.load(session, weights) for side in (generation.STOCK, OURS)}
        # Where weights lie in memory can matter more than the differences that are measured here.
        models[OURS].load_state_dict(models[generation.STOCK].state_dict(), assign=True)
        with pagedkv.transformers.enable(models[OURS]):
            for name in cases:
                session.progress(f"{name} ({weights})")
                _measure(session, name, weights, models)
