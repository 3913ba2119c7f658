"""What each compressed format costs in accuracy, beside llama.cpp's q8_0 and q4_0 rounding."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import pagedkv
from bench import ours
from bench.case import Array, Case
from bench.formats import COMPRESSED
from bench.session import Session

_ROOT = Path(__file__).parents[2]
# Each is one context, until there are enough tokens.
_TEXTS = ("scripts/lib/demo/demo.txt", "LICENSE")
_TOKENS = 4096
_BLOCK = 32
_PAIRS = (("int8", "float8_e4m3"), ("int8", "int4"))
# A format's rival, the most KL divergence allowed as a multiple of the rival's, and the aim.
_TARGETS = {"int8": ("q8_0", 1.2, 1.0), "int4": ("q4_0", 1.0, None)}

_OFFSETS = (500, -300, 460, 250)
_FP8_KEY_SCALE = 2.0  # Brings the offsets below 448.
# The head size, the channels that carry the offsets, and what the queries have added there.
_OUTLIERS = {
    "outliers-one": (128, [3], 0),
    "outliers-spread": (128, [3, 40, 77, 100], 0),
    "outliers-adjacent": (128, [60, 61, 62, 63], 0),
    "outliers-queries": (128, [62, 63, 126, 127], 20),
    "outliers-64": (64, [5, 30, 50], 0),
}


def q8_0(x: Array) -> Array:
    """Blocks of 32 share a float16 step, 1/127 of their largest magnitude."""
    blocks = x.reshape(-1, _BLOCK)
    step = np.abs(blocks).max(axis=1, keepdims=True) / 127
    codes = np.trunc(blocks * _inverse(step) + np.copysign(0.5, blocks))
    return np.asarray(codes * step.astype(np.float16), np.float32).reshape(x.shape)


def q4_0(x: Array) -> Array:
    """Blocks of 32 share a float16 step that gives their largest magnitude the code -8."""
    blocks = x.reshape(-1, _BLOCK)
    step = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1) / -8
    codes = np.minimum(np.floor(blocks * _inverse(step) + 8.5), 15) - 8
    return np.asarray(codes * step.astype(np.float16), np.float32).reshape(x.shape)


def _inverse(step: Array) -> Array:
    inverse = np.zeros_like(step)
    np.divide(1, step, out=inverse, where=step != 0)
    return inverse


def _rotated(rounding: Callable[[Array], Array], x: Array) -> Array:
    """Rounds in a Hadamard basis, as recent versions of llama.cpp do."""
    size = x.shape[-1] & -x.shape[-1]
    sylvester = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1))
    basis = (sylvester / size**0.5).astype(np.float32)
    rounded: Array = rounding(x.reshape(-1, size) @ basis) @ basis
    return rounded.reshape(x.shape)


@dataclass(frozen=True)
class _Rival:
    name: str
    format: str  # Ours of the same width.
    bits: float
    rounding: Callable[[Array], Array]


_RIVALS = (
    _Rival("q8_0", "int8", 8.5, q8_0),
    _Rival("q8_0, rotated", "int8", 8.5, functools.partial(_rotated, q8_0)),
    _Rival("q4_0", "int4", 4.5, q4_0),
    _Rival("q4_0, rotated", "int4", 4.5, functools.partial(_rotated, q4_0)),
)


def _name(keys: str, values: str) -> str:
    return keys if keys == values else f"{keys} keys, {values} values"


class _Reader:
    """A model that predicts each next token of the texts, with its keys and values rounded."""

    def __init__(self, session: Session) -> None:
        # Imported late: they bring torch's threads into this process.
        import torch
        import transformers

        torch.set_num_threads(session.options.threads)
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        session.results.versions["transformers"] = transformers.__version__
        name = session.options.model
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32
        ).requires_grad_(False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._contexts: list[Any] = []
        self.tokens = 0
        for path in _TEXTS:
            text = (_ROOT / path).read_text()
            paragraphs = "\n\n".join(" ".join(part.split()) for part in text.split("\n\n"))
            if ids := tokenizer(paragraphs.strip()).input_ids[: _TOKENS - self.tokens]:
                self._contexts.append(torch.tensor([ids]))
                self.tokens += len(ids)
        config = self._model.config
        self.head_dim = int(
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )

    def _log_probabilities(self, **options: Any) -> list[Any]:
        import torch

        with torch.no_grad():
            return [self._model(ids, **options).logits[0].log_softmax(-1) for ids in self._contexts]

    def paged(self, keys: str, values: str) -> list[Any]:
        from pagedkv.transformers import enable

        handle = enable(self._model, format=keys, value_format=values, reuse=False)
        try:
            return self._log_probabilities(use_cache=True)
        finally:
            handle.disable()

    def rounded(self, rounding: Callable[[Array], Array]) -> list[Any]:
        """Stock float32 attention on rounded keys and values, a query's own among them."""
        import torch
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.integrations.sdpa_attention import sdpa_attention_forward
        from transformers.masking_utils import sdpa_mask

        def attend(module: Any, q: Any, k: Any, v: Any, *rest: Any, **options: Any) -> Any:
            k, v = (torch.from_numpy(rounding(x.numpy())) for x in (k, v))
            return sdpa_attention_forward(module, q, k, v, *rest, **options)

        AttentionInterface.register("rounded", attend)
        AttentionMaskInterface.register("rounded", sdpa_mask)
        self._model.set_attn_implementation("rounded")
        try:
            return self._log_probabilities(use_cache=False)
        finally:
            self._model.set_attn_implementation("sdpa")


def _text(session: Session, formats: list[str]) -> None:
    reader = _Reader(session)
    session.progress(f"{reader.tokens} tokens of text, float32")
    exact = reader.paged("float32", "float32")
    divergence = {}

    def record(name: str, bits: float, predictions: list[Any]) -> None:
        total = agreed = 0.0
        for want, got in zip(exact, predictions, strict=True):
            for p, q in zip(want.split(64), got.split(64), strict=True):
                total += float((p.exp() * (p - q)).sum())
                agreed += float((p.argmax(-1) == q.argmax(-1)).sum())
        divergence[name] = total / reader.tokens
        session.progress(f"{name}: KL divergence {divergence[name]:.3g}")
        session.figure("text", name, f"bits per value at {reader.head_dim}", bits, unit="")
        session.figure("text", name, "KL divergence", divergence[name], unit="")
        session.figure("text", name, "same top token", agreed / reader.tokens, unit="%")

    shape = Case("head", 1, 1, reader.head_dim, (1,))
    pairs = [pair for pair in _PAIRS if set(pair) <= set(formats)]
    for pair in [(format, format) for format in formats] + pairs:
        bits = sum(ours.bits_per_value(shape, format) for format in pair) / 2
        record(_name(*pair), bits, reader.paged(*pair))
    for rival in _RIVALS:
        if rival.format in formats and reader.head_dim % _BLOCK == 0:
            record(rival.name, rival.bits, reader.rounded(rival.rounding))
    for format, (name, most, aim) in _TARGETS.items():
        if name in divergence:
            times = divergence[format] / divergence[name]
            session.figure(
                "text", format, f"KL divergence over {name}'s", times, at_most=most, aim=aim
            )


def _attention(q: Array, k: Array, v: Array) -> Any:
    """Causal, in float64, for queries that belong to the last tokens."""
    scores = np.einsum("qhd,khd->hqk", q, k, dtype=np.float64) / q.shape[-1] ** 0.5
    scores[:, ~np.tri(len(q), len(k), len(k) - len(q), dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def _paged_attention(format: str, q: Array, k: Array, v: Array) -> Any:
    _, heads, dim = q.shape
    scale: dict[str, Any] = {"key_scale": _FP8_KEY_SCALE} if format.startswith("float8") else {}
    layer = pagedkv.Layer(query_heads=heads, kv_heads=heads, head_dim=dim, format=format, **scale)
    cache = pagedkv.Cache([layer], memory="64MiB", threads=1)
    sequence, past = cache.sequence(), len(k) - len(q)
    ours.append(cache, sequence, 1, k[:past], v[:past])
    with cache.step({sequence: len(q)}) as step:
        return step.attend(0, q, k[past:], v[past:])


def _outliers(session: Session, case: str, formats: list[str]) -> None:
    dim, channels, in_queries = _OUTLIERS[case]
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((n, 8, dim), np.float32) for n in (32, 512, 512))
    k[..., channels] += _OFFSETS[: len(channels)]
    q[..., channels] += in_queries
    outputs = {format: _paged_attention(format, q, k, v) for format in formats}
    for rival in _RIVALS:
        if rival.format in formats:
            outputs[rival.name] = _attention(q, rival.rounding(k), rival.rounding(v))
    exact = _attention(q, k, v)
    errors = {
        name: float(np.linalg.norm(out - exact) / np.linalg.norm(exact))
        for name, out in outputs.items()
    }
    for name, error in errors.items():
        if np.isfinite(error):
            session.figure(case, name, "attention error", error, unit="")
        else:
            session.fail(f"{case}: {name} gave an output that is not finite")
    if "int8" in errors:
        times = errors["int8"] / errors["q8_0"]
        session.figure(case, "int8", "attention error over q8_0's", times, at_most=1)


def run(session: Session) -> None:
    formats = session.formats(COMPRESSED)
    for case in _OUTLIERS:
        if formats and session.wants(case, quick=case == "outliers-spread"):
            _outliers(session, case, formats)
    if formats and session.wants("text", quick=False):
        _text(session, formats)
