"""Compares a model, served by pagedkv in pieces, with one pass of its own eager attention."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import transformers

from pagedkv import InvalidArgument
from pagedkv.transformers._adapter import Adapter
from pagedkv.transformers._adoption import paged_part
from pagedkv.transformers._decoder import PagedDecoder
from pagedkv.transformers._engine import Engine, make_engine
from pagedkv.transformers._generation import generating
from pagedkv.transformers._members import Members
from pagedkv.transformers._probe import ShiftedCache, far_column, probe, sample_tokens
from pagedkv.transformers._requirements import TESTED_VERSIONS
from pagedkv.transformers._scopes import FixedScopes
from pagedkv.transformers._storage import make_layers
from pagedkv.transformers._widening import Widening, can_widen, eager

# The model types that the tests compare with eager attention in every mode of generation.
CHECKED_TYPES = frozenset(
    {
        "deepseek_v3",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_oss",
        "lfm2",
        "llama",
        "mistral",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_5_text",
    }
)
# For the logits, as a share of their spread, by the type that the comparison runs in.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
# For a recurrent state. One that forgets its past is off by about its own size, however little
# that shows in the logits of a short text.
_STATE_TOLERANCE = {torch.float32: 1e-2, torch.float16: 5e-2, torch.bfloat16: 2e-1}
# Where each call ends: a prompt, a further piece, a single token, and a last piece that is short
# enough for the state before it to matter.
_STOPS = (8, 12, 13, 15)
_PADDING = 4
_SAMPLES = 3
_SHARE_AFTER_A_FAILURE = 0.1


class _NoReferenceError(Exception):
    """The model does not run in float32, as where a kernel takes only 16 bits."""


def is_needed(decoder: Any) -> bool:
    is_tested = transformers.__version__ in TESTED_VERSIONS
    return not (is_tested and decoder.config.model_type in CHECKED_TYPES)


def self_check(model: Any, decoder: Any, whole: set[int]) -> None:
    """`whole` has the ids of the weights that pagedkv multiplies itself.

    A fault shows on any text, and a near tie in a router only on a rare one. So another sample may
    clear the model, if it agrees so well that no fault can be hiding just below the tolerance.
    Only the last sample has to run every weight.
    """
    share = 1.0  # Of the tolerance.
    for sample in range(_SAMPLES):
        try:
            if not can_widen(decoder):
                raise _NoReferenceError
            widening = Widening(thins=sample < _SAMPLES - 1, whole=whole)
            fault = _compare(model, decoder, sample, torch.float32, widening, share)
            share = share if widening.has_thinned else _SHARE_AFTER_A_FAILURE
        except _NoReferenceError:
            fault = _compare(model, decoder, sample, decoder.dtype, None, 1)
        if fault is None:
            return
    raise InvalidArgument(f"in a self-check {fault}")


def _compare(
    model: Any,
    decoder: Any,
    sample: int,
    dtype: torch.dtype,
    widening: Widening | None,
    share: float,
) -> str | None:
    """Returns what disagrees."""
    tokens = sample_tokens(decoder, _SAMPLES, 2, _STOPS[-1])[sample]
    mode: AbstractContextManager[Any] = nullcontext() if widening is None else widening
    with eager(decoder.config), torch.autocast(decoder.device.type, enabled=False):
        try:
            with mode:
                layout = probe(decoder, encoder_width=getattr(model, "encoder_width", None))
                origin = far_column(decoder.config) if layout.by_column else 0
                stock = ShiftedCache(decoder.config, origin)
                logits = _call(model, tokens, 0, _STOPS[-1], cache=stock).logits
        except (RuntimeError, AssertionError, TypeError, ValueError) as failure:
            if widening is None:
                raise
            raise _NoReferenceError from failure
        layers = make_layers(layout, None, format="float32")
        engine = replace(make_engine(decoder, layout, layers), origin=origin)
        with _served(model, decoder, engine), mode:
            cold, cache = _logits_in_pieces(model, tokens, _STOPS)
            warm, _ = _logits_in_pieces(model, tokens, _STOPS[:2])
    expected = logits[:, [stop - 1 for stop in _STOPS + _STOPS[:2]]].float()
    error = _error(torch.cat([cold, warm], dim=1), expected)
    if not error <= share * _TOLERANCE[dtype]:
        return f"its logits, computed in pieces, were {error:.1%} off those of one eager pass"
    if not _state_error(engine, paged_part(cache), stock) <= _STATE_TOLERANCE[dtype]:
        return "a recurrent layer lost its state between two pieces of a text"
    return None


@contextmanager
def _served(model: Any, decoder: Any, engine: Engine) -> Iterator[None]:
    paged = PagedDecoder(Members(decoder), engine, FixedScopes())
    adapter = Adapter(model, paged, refusal="{}")
    adapter.install()
    try:
        with generating(model, {}):
            yield
    finally:
        adapter.uninstall()


def _call(model: Any, tokens: torch.Tensor, start: int, stop: int, **options: Any) -> Any:
    """Runs some columns of a batch whose second row is left-padded."""
    mask = torch.ones_like(tokens)
    mask[1:, :_PADDING] = 0
    return model(
        input_ids=tokens[:, start:stop],
        attention_mask=mask[:, :stop],
        position_ids=(mask.cumsum(dim=1) - 1).clamp(min=0)[:, start:stop],
        use_cache=True,
        return_dict=True,
        **options,
    )


def _logits_in_pieces(
    model: Any, tokens: torch.Tensor, stops: tuple[int, ...]
) -> tuple[torch.Tensor, Any]:
    cache, logits = None, []
    for start, stop in pairwise((0, *stops)):
        output = _call(model, tokens, start, stop, cache=cache, logits_to_keep=1)
        cache = output.cache
        logits.append(output.logits[:, -1])
    return torch.stack(logits, dim=1).float(), cache


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    # Some heads forbid tokens with the least float, which would drown all others.
    is_forbidden = (expected < -1e4) & (actual < -1e4)
    actual, expected = actual.masked_fill(is_forbidden, 0), expected.masked_fill(is_forbidden, 0)
    spread = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
    return float(((actual - expected).norm(dim=-1) / spread).max())


def _state_error(engine: Engine, cache: Any, stock: Any) -> float:
    """The worst among the states of the row that has no padding."""
    errors = [0.0]
    step = engine.cache.step({cache.rows[0].sequence: 1})
    for index, (kind, layer, number) in enumerate(engine.layout.states):
        expected = getattr(stock.layers[layer], f"{kind}_states")[number][0].float()
        distance = (step.state(index)[0] - expected).norm()
        errors.append(float(distance / expected.norm().clamp(min=1e-30)))
    step.abort()
    return max(errors)
