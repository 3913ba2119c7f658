"""Attention on random keys of which a few channels have huge offsets."""

from typing import Any

import numpy as np

import pagedkv
from bench import ours
from bench.case import Array
from bench.formats import COMPRESSED
from bench.session import Session
from bench.suites.quality.rivals import RIVALS

_OFFSETS = (500, -300, 460, 250)
_MOST_CENTERED_ERROR = 0.02
_FP8_KEY_SCALE = 2.0  # Brings the offsets below 448.
# The head size, the channels that carry the offsets, and what the queries have added there.
CASES = {
    "outliers-one": (128, [3], 0),
    "outliers-spread": (128, [3, 40, 77, 100], 0),
    "outliers-adjacent": (128, [60, 61, 62, 63], 0),
    "outliers-queries": (128, [62, 63, 126, 127], 20),
    "outliers-64": (64, [5, 30, 50], 0),
}


def _attention(q: Array, k: Array, v: Array) -> Any:
    """Causal, in float64, for queries that belong to the last tokens."""
    scores = np.einsum("qhd,khd->hqk", q, k, dtype=np.float64) / q.shape[-1] ** 0.5
    scores[:, ~np.tri(len(q), len(k), len(k) - len(q), dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def _paged_attention(format: str, q: Array, k: Array, v: Array, center: Array | None) -> Any:
    _, heads, dim = q.shape
    layer = pagedkv.Layer(
        query_heads=heads,
        kv_heads=heads,
        head_dim=dim,
        format=format,
        key_scale=_FP8_KEY_SCALE if format.startswith("float8") else None,
        key_center=center,
    )
    cache = pagedkv.Cache([layer], memory="64MiB", threads=1)
    sequence, past = cache.sequence(), len(k) - len(q)
    ours.append(cache, sequence, 1, k[:past], v[:past])
    with cache.step({sequence: len(q)}) as step:
        return step.attend(0, q, k[past:], v[past:])


def measure(session: Session, case: str, formats: list[str]) -> None:
    dim, channels, in_queries = CASES[case]
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((n, 8, dim), np.float32) for n in (32, 512, 512))
    center = np.zeros(k.shape[1:], np.float32)
    center[:, channels] = _OFFSETS[: len(channels)]
    k += center
    q[..., channels] += in_queries
    outputs = {format: _paged_attention(format, q, k, v, None) for format in formats}
    for format in formats:
        if format in COMPRESSED:
            outputs[f"{format}, centered"] = _paged_attention(format, q, k, v, center)
    for rival in RIVALS:
        if rival.format in formats:
            outputs[rival.name] = _attention(q, rival.rounding(k), rival.rounding(v))
    exact = _attention(q, k, v)
    errors = {
        name: float(np.linalg.norm(out - exact) / np.linalg.norm(exact))
        for name, out in outputs.items()
    }
    for name, error in errors.items():
        if np.isfinite(error):
            most = _MOST_CENTERED_ERROR if name == "int8, centered" else None
            session.figure(case, name, "attention error", error, unit="", at_most=most)
        else:
            session.fail(f"{case}: {name} gave an output that is not finite")
    if "int8" in errors:
        times = errors["int8"] / errors["q8_0"]
        session.figure(case, "int8", "attention error over q8_0's", times, at_most=1)
