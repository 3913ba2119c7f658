"""A `Cache` as a side: whole steps on torch's tensors, over shuffled pages."""

import functools
import random

import torch
from torch import Tensor

import pagedkv
from bench import ours
from bench.case import Array, Case, Data, Rotation
from bench.formats import TOLERANCE
from bench.gpu.tensors import Inputs, to_array
from bench.side import Runner, Way

_PAGE = 32
# Tensor cores take the softmax weights in 16 bits, and the output has 16. This is twice the two
# roundings at their worst, which are 2^-11 or 2^-8 each.
_ROUNDING = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def model_dtype(format: str) -> torch.dtype:
    """The type of queries, new tokens and outputs with which `format` runs on tensor cores."""
    return torch.bfloat16 if format == "bfloat16" else torch.float16


def tolerance(format: str) -> float:
    return max(TOLERANCE[format], _ROUNDING[model_dtype(format)])


class _Stack:
    """Each step of a rotation goes over the same layers, which together dwarf the GPU's cache."""

    def __init__(self, device: str, format: str, data: Data, rotation: Rotation) -> None:
        case = data.case
        self._rotation, self._new = rotation, case.new
        self._inputs = inputs = Inputs(data, model_dtype(format), device)
        self._k, self._v = inputs.new_tokens()
        self._out = inputs.q.new_zeros(*inputs.q.shape[:2], case.value_dim)
        token_bytes = case.kv_bytes(ours.bits_per_value(case, format)) / case.stored_tokens
        tokens = case.stored_tokens + 4 * _PAGE * len(case.lengths)
        self._cache = pagedkv.Cache(
            [ours.layer(case, format)] * rotation.depth,
            memory=int(1.05 * token_bytes * tokens * rotation.depth),
            page_size=_PAGE,
            device=device,
        )
        self._batch = {self._cache.sequence(): case.new for _ in case.lengths}
        holders = self._hold_every_page()
        for index, sequence in enumerate(self._batch):
            k, v = inputs.context(index)
            past = len(k) - case.new
            for start in range(0, past, _PAGE):
                span = slice(start, min(start + _PAGE, past))
                holders.pop().close()
                self._append({sequence: span.stop - start}, k[span], v if v is None else v[span])
        for holder in holders:
            holder.close()

    def _hold_every_page(self) -> list[pagedkv.Sequence]:
        """Closing these in turn frees pages in random order, whatever the allocator's policy."""
        holders = []
        k, v = self._k[:1], self._v if self._v is None else self._v[:1]
        while self._cache.fits({(holder := self._cache.sequence()): 1}):
            self._append({holder: 1}, k, v)
            holders.append(holder)
        random.Random(0).shuffle(holders)
        return holders

    def _append(self, batch: dict[pagedkv.Sequence, int], k: Tensor, v: Tensor | None) -> None:
        with self._cache.step(batch) as step:
            for layer in range(self._rotation.depth):
                step.write(layer, k, v)

    def run(self) -> None:
        for _ in range(self._rotation.steps):
            with self._cache.step(self._batch) as step:
                for layer in range(self._rotation.depth):
                    step.attend(layer, self._inputs.q, self._k, self._v, out=self._out)
            for sequence in self._batch:
                sequence.truncate(len(sequence) - self._new)

    def output(self) -> Array:
        return to_array(self._out)

    def reset(self) -> None:
        self._out.fill_(torch.nan)


def _build(device: str, format: str, data: Data, rotation: Rotation) -> Runner:
    stack = _Stack(device, format, data, rotation)
    return Runner(stack.run, stack.output, stack.reset)


def way(device: str, case: Case, format: str) -> Way:
    build = functools.partial(_build, device, format)
    return Way(format, ours.bits_per_value(case, format), build, tolerance(format))
