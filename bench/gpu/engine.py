"""The operators as a side: an engine's steps on a GPU, call by call or replayed as a graph.

A step plans or refills from arrays on the host. Its slots are on the GPU already.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bench.case import Array, Case, Data, Rotation
from bench.engine import Engine
from bench.gpu.device import Device
from bench.gpu.ours import model_dtype, tolerance
from bench.gpu.tensors import make_layers, to_array
from bench.ours import bits_per_value
from bench.side import Runner, Way
from pagedkv import ops

GRAPH = " graph"  # It follows a storage of bench/engine.py, as in "int8 packed graph".


class _Eager(Engine):
    def __init__(self, device: Device, storage: str, data: Data, rotation: Rotation) -> None:
        super().__init__(storage, data, rotation, device.name, model_dtype(storage.split()[0]))
        self._device = device
        self._slots = torch.tensor(self._slots, device=device.name)

    def _make_layers(
        self, first: list[Tensor], rotation: Rotation, copy: Callable[[Tensor], Tensor]
    ) -> list[list[Tensor]]:
        return make_layers(first, rotation, copy)

    def output(self) -> Array:
        ops.synchronize(self._device.name)  # It reports the bad slots that a kernel has skipped.
        return to_array(self.out)

    def reset(self) -> None:
        """Spoils the new tokens too, since one that is missing hardly shows in a long context."""
        self.out.fill_(torch.nan)
        self._write(self._layers[-1], self._k, torch.full_like(self._v, torch.nan), self._slots)


class _Replayed(_Eager):
    """The plan holds other lengths in the capture and between runs, so a lost refill shows."""

    def __init__(self, device: Device, storage: str, data: Data, rotation: Rotation) -> None:
        super().__init__(device, storage, data, rotation)
        self._steps = rotation.steps
        self._first_step = self._starts, np.full_like(self._lengths, data.case.new), self._tables
        self._plan = ops.plan_attention(
            *self._first_step, self._size, max_tokens=len(self._q), max_blocks=self._tables.size
        )
        self._replay = device.capture(self._attend_all)

    def _attend_all(self) -> None:
        for layer in range(self._depth):
            self.attend(self._plan, layer)

    def run(self) -> None:
        for _ in range(self._steps):
            self._plan.refill(self._starts, self._lengths, self._tables)
            self._replay()

    def reset(self) -> None:
        super().reset()
        self._plan.refill(*self._first_step)


def _build(device: Device, storage: str, data: Data, rotation: Rotation) -> Runner:
    kind = _Replayed if storage.endswith(GRAPH) else _Eager
    engine = kind(device, storage.removesuffix(GRAPH), data, rotation)
    return Runner(engine.run, engine.output, engine.reset)


def way(device: Device, case: Case, storage: str) -> Way:
    format, layout = storage.split()[:2]
    # Only packed blocks hold scales beside their codes.
    bits = bits_per_value(case, format) if layout == "packed" else 8 if "float8" in format else 16
    return Way(storage, bits, functools.partial(_build, device, storage), tolerance(format))
