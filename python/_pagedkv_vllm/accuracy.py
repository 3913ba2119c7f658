"""Warns when a compressed cache serves a model badly, as with large offsets in its keys.

While a prompt's first tokens pass through a layer, their unrounded keys and values are at hand too.
So the first prompts show what the format costs, and later ones take no time for it.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionType

from _pagedkv_vllm import LOGGER
from _pagedkv_vllm.formats import format_of
from pagedkv import ops

# The relative error of a layer's output that counts as much. It is about twice that of the worst
# layer in models without such offsets.
_LIMITS = {"int8": 0.04, "float8_e4m3": 0.25, "float8_e5m2": 0.5, "int4": 0.6}
_LEAST_TOKENS, _MOST_TOKENS = 4, 128


class PromptPicker:
    """Picks the start of a prompt to measure, whenever one is twice as long as any so far."""

    def __init__(self) -> None:
        self._wanted = _LEAST_TOKENS

    def pick(self, step: Any) -> slice | None:
        if self._wanted > min(step.max_query_len, _MOST_TOKENS) or step.causal is not True:
            return None
        starts = step.query_start_loc.numpy()
        counts = np.diff(starts)
        counts[counts != step.seq_lens.numpy()] = 0  # Those have earlier tokens in the cache.
        request = counts.argmax()
        count = min(int(counts[request]), _MOST_TOKENS)
        if count < self._wanted:
            return None
        self._wanted = 2 * count
        return slice(int(starts[request]), int(starts[request]) + count)


class AccuracyWatch:
    """Takes the served layers of a model, in the order in which they run."""

    def __init__(self, layers: Mapping[str, Any]) -> None:
        self.formats = {
            name: format_of(layer)
            for name, layer in layers.items()
            if layer.attn_type == AttentionType.DECODER
            and layer.kv_sharing_target_layer_name is None
            and format_of(layer) in _LIMITS
        }
        self._last = next(reversed(self.formats), None)
        self._errors: dict[str, float] = {}  # Of the layers that have been over their limit.
        self._reported = 0

    def measure(
        self, name: str, tensors: list[torch.Tensor], window: int | None, scoring: dict[str, Any]
    ) -> None:
        """`tensors` are a layer's query, key, value and output for the start of one prompt."""
        query, key, value, output = tensors
        tokens = len(query)
        plan = ops.plan_attention([0, tokens], [tokens], [[0]], tokens, window=window)
        exact = ops.paged_attention(plan, query, key[None], value[None], **scoring).float()
        error = float((output - exact).norm() / exact.norm())
        if error > _LIMITS[self.formats[name]]:
            self._errors[name] = max(error, self._errors.get(name, 0))
        if name == self._last and len(self._errors) > self._reported:
            self._report()

    def _report(self) -> None:
        self._reported = len(self._errors)
        worst = max(self._errors, key=self._errors.__getitem__)
        indexes = " ".join(map(str, sorted(set(map(extract_layer_index, self._errors)))))
        logging.getLogger(LOGGER).warning(
            f"pagedkv: the {self.formats[worst]} cache is too coarse for this model. On a prompt, "
            f"it put the attention of {worst} off by {self._errors[worst]:.0%}. Add {indexes} to "
            "--kv-cache-dtype-skip-layers, or pass --kv-cache-dtype auto."
        )
