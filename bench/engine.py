"""The operators as a side: an engine's own blocks, planned, written and attended in each step.

A storage is a format and a layout, as in "float16 NHD". Like an engine's, its tensors and threads
are torch's, and it has the environment of the peers.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import pagedkv
from bench import ours
from bench.case import Array, Case, Data, Rotation
from bench.formats import TOLERANCE
from bench.peers.blocks import shuffled_tables
from bench.session import timed
from bench.side import Runner, Way
from pagedkv import ops

# None means one block for each request. Packed blocks are as large as the pages of a `Cache`.
_BLOCK_SIZES = {"NHD": 16, "HND": 16, "x-split": 16, "dense": None, "packed": 32}
_POOL_ALIGNMENT = 4096
_KV_CACHE_DTYPES = {"float8_e4m3": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}


def load(threads: int) -> str:
    torch.set_num_threads(threads)
    return pagedkv.__version__


def _caches(
    layout: str, zeros: Callable[..., Tensor], case: Case, blocks: int, size: int
) -> list[Tensor]:
    heads, dim, x = case.kv_heads, case.head_dim, 16 // zeros(0).itemsize
    if layout == "x-split":
        return [zeros(blocks, heads, dim // x, size, x), zeros(blocks, heads, dim, size)]
    if layout == "HND":
        return [zeros(blocks, heads, size, dim).swapaxes(1, 2) for _ in "kv"]
    return [zeros(blocks, size, heads, dim) for _ in "kv"]


def _aligned_copy(pool: Tensor) -> Tensor:
    """The manual asks this of a packed pool, and torch aligns only to 64 bytes."""
    room = pool.new_empty(pool.numel() + _POOL_ALIGNMENT)
    start = -room.data_ptr() % _POOL_ALIGNMENT
    return room[start : start + pool.numel()].view(pool.shape).copy_(pool)


class Engine:
    """Each layer of a rotation has blocks of its own, and all have the same tables.

    `dtype` is that of queries and outputs, and of the keys and values that get converted.
    """

    def __init__(
        self,
        storage: str,
        data: Data,
        rotation: Rotation,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._format, self._layout = storage.split()
        self._data, self._depth = data, rotation.depth
        case = data.case
        self._layer = ours.layer(case, self._format)
        self._size = size = _BLOCK_SIZES[self._layout] or max(case.lengths)
        tables, blocks = shuffled_tables(case, size)
        self._tables = np.stack(tables)
        self._starts = np.arange(len(tables) + 1) * case.new
        self._lengths = np.array(case.lengths)
        every = (self._tables[:, :, None] * size + np.arange(size)).reshape(len(tables), -1)
        slots = [row[:length] for row, length in zip(every, case.lengths, strict=True)]
        self._slots: Array | Tensor = np.concatenate([row[-case.new :] for row in slots])
        self._q = torch.from_numpy(data.q).to(device, dtype)
        self.out = self._q.new_zeros(*data.q.shape[:2], case.value_dim)

        packed = self._layout == "packed"
        self._kv_cache_dtype = _KV_CACHE_DTYPES.get(self._format, "auto")
        stored = torch.uint8
        if not packed and self._kv_cache_dtype == "auto":
            dtype = stored = getattr(torch, self._format)
        pool = torch.from_numpy(data.pool).to(device, dtype)
        self._k, self._v = (
            torch.from_numpy(data.new_tokens(rows)).to(device, dtype)
            for rows in (data.keys, data.values)
        )
        zeros = functools.partial(torch.zeros, dtype=stored, device=device)
        first = (
            [zeros(blocks, ops.packed_bytes(self._layer, size))]
            if packed
            else _caches(self._layout, zeros, case, blocks, size)
        )
        # The new tokens are left out, so a side that does not write them is wrong.
        for keys, values, row in zip(data.keys, data.values, slots, strict=True):
            self._write(first, pool[keys], pool[values], row[: -case.new])
        self._layers = self._make_layers(first, rotation, _aligned_copy if packed else torch.clone)

    def _make_layers(
        self, first: list[Tensor], rotation: Rotation, copy: Callable[[Tensor], Tensor]
    ) -> list[list[Tensor]]:
        return [[copy(t) for t in first] for _ in range(rotation.layers)]

    def _write(self, caches: list[Tensor], k: Tensor, v: Tensor, slots: Array | Tensor) -> None:
        if self._layout == "packed":
            ops.write_packed(self._layer, k, v, caches[0], slots)
        elif self._layout == "x-split":
            ops.reshape_and_cache(k, v, caches[0], caches[1], slots, self._kv_cache_dtype)
        else:
            ops.reshape_and_cache_flash(k, v, caches[0], caches[1], slots, self._kv_cache_dtype)

    def plan(self) -> ops.AttentionPlan:
        tables = self._starts, self._lengths, self._tables
        return ops.plan_attention(*tables, self._size, window=self._data.case.window)

    def attend(self, plan: ops.AttentionPlan, layer: int) -> None:
        caches = self._layers[layer]
        self._write(caches, self._k, self._v, self._slots)
        if self._layout == "packed":
            ops.packed_attention(plan, self._layer, self._q, caches[0], out=self.out)
        else:
            keys, values = caches
            ops.paged_attention(
                plan, self._q, keys, values, kv_cache_dtype=self._kv_cache_dtype, out=self.out
            )

    def run(self) -> None:
        for first in range(0, len(self._layers), self._depth):
            plan = self.plan()
            for layer in range(first, first + self._depth):
                self.attend(plan, layer)


def _build(storage: str, data: Data, rotation: Rotation) -> Runner:
    engine = Engine(storage, data, rotation)
    return Runner(engine.run, engine.out.numpy, engine.out.zero_)


def ways(case: Case, storage: str) -> list[Way]:
    format = storage.split()[0]
    build = functools.partial(_build, storage)
    return [Way(storage, ours.bits_per_value(case, format), build, TOLERANCE[format])]


def time_planning(case: Case, rounds: int) -> tuple[list[float], list[float], float]:
    """The seconds of a plan and of one layer in each round, and the error of the result."""
    data = Data(case)
    engine = Engine("float16 NHD", data, Rotation(1, 1))
    attend: Callable[[], None] = functools.partial(engine.attend, engine.plan(), 0)
    attend()
    seconds = [(timed(engine.plan), timed(attend)) for _ in range(rounds)]
    planning, attending = map(list, zip(*seconds, strict=True))
    return planning, attending, data.expected().error(engine.out.numpy())
