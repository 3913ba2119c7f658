"""Turns vLLM's description of a step into pagedkv's plan."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagedkv import ops

_Integers = NDArray[np.integer[Any]]


def _visible(
    positions: _Integers, starts: _Integers, stops: _Integers, window: int | None
) -> tuple[_Integers, _Integers]:
    """One range of keys for each query, less what lies outside its window."""
    if window is not None:
        starts = np.maximum(starts, positions - window + 1)
        stops = np.minimum(stops, positions + window)
    return np.arange(len(positions) + 1), np.stack([starts, stops], axis=1)


def plan_cached(step: Any, block_size: int, window: int | None) -> ops.AttentionPlan:
    """For layers that read blocks. Chunked layers arrive with each chunk as a request."""
    batch = step.query_start_loc, step.seq_lens, step.block_table_tensor, block_size
    if isinstance(step.causal, bool):
        return ops.plan_attention(*batch, causal=step.causal, window=window)

    # Diffusion models say for each request whether it is causal.
    query_starts, lengths = step.query_start_loc.numpy(), step.seq_lens.numpy()
    request = np.repeat(np.arange(len(lengths)), np.diff(query_starts))
    positions = np.arange(len(request)) + (lengths - query_starts[1:])[request]
    stops = np.where(step.causal.numpy()[request], positions + 1, lengths[request])
    visible = _visible(positions, np.zeros_like(stops), stops, window)
    return ops.plan_attention(*batch, visible=visible)


def plan_encoder(step: Any, window: int | None) -> ops.AttentionPlan:
    """For layers with no cache. The batch's keys are one block, so nothing is copied."""
    query_starts = step.query_start_loc.numpy()
    tokens, counts = int(query_starts[-1]), np.diff(query_starts)
    starts, stops = np.repeat(query_starts[:-1], counts), np.repeat(query_starts[1:], counts)
    visible = _visible(np.arange(tokens), starts, stops, window)
    return ops.plan_attention([0, tokens], [tokens], [[0]], max(tokens, 1), visible=visible)
