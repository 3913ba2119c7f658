"""Descriptions of a model's layers. The cache checks that their sizes fit together.

They are immutable, so threads may share them.
"""

import contextlib
import sys
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagedkv import _core
from pagedkv._errors import InvalidArgument

_ONLY_IN_TORCH = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def _is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor | torch.dtype)


def _dtype_name(dtype: Any) -> Any:
    """The name of a NumPy or torch dtype. Anything else is left for the checks to judge."""
    if _is_torch(dtype):
        return str(dtype).removeprefix("torch.")
    if isinstance(dtype, np.dtype | type):
        return np.dtype(dtype).name
    return dtype


def _frozen(values: Any) -> Any:
    """A list or a tensor as a tuple, which compares and hashes by value."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return tuple(values) if isinstance(values, Iterable) else values


def _real_numbers(given: Any, name: str, shape: Any) -> NDArray[Any]:
    """A list or a tensor as a NumPy array, which must have that shape."""
    if _is_torch(given):
        given = given.detach().cpu()
        given = (given.double() if given.is_floating_point() else given).numpy()
    values = None
    with contextlib.suppress(ValueError):  # A ragged list.
        values = np.asarray(given)
    if values is None or values.dtype.kind not in "biuf":
        raise InvalidArgument(f"{name} is {given!r:.60}; pass a tensor of real numbers")
    if values.shape != shape:
        raise InvalidArgument(f"{name} has shape {values.shape}; pass it with the shape {shape}")
    return values


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary position embedding, which the cache applies to queries and keys.

    Pair i of a token at position p turns by p * scale * frequencies[i].

    Attributes:
        theta: Gives frequencies[i] = theta ** (-2 * i / dim).
        scale: Multiplies the position.
        frequencies: dim / 2 values that replace those from `theta`.
        dim: The channels that turn: the leading ones, or the trailing ones of a latent layer.
            By default twice the `frequencies`, else the whole head, or all of a latent key that
            is not its value.
        interleaved: Pairs are (2i, 2i + 1), not (i, i + dim / 2).
        by_rank: Act as if the visible keys were numbered 0, 1, 2, ...

    Raises:
        InvalidArgument: For a value of the wrong type. `Cache` checks the rest.
    """

    theta: float = 10000.0
    scale: float = 1.0
    frequencies: Iterable[float] | None = None
    dim: int | None = None
    interleaved: bool = False
    by_rank: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "frequencies", _frozen(self.frequencies))
        _core.check_rope(self)


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One attention layer.

    Attributes:
        query_heads: A multiple of `kv_heads`.
        kv_heads: The heads of keys and of values.
        head_dim: The size of a query and of a key.
        format: How keys are stored: "float32", "float16", "bfloat16", "float8_e4m3",
            "float8_e5m2", "int8" or "int4".
        value_dim: The size of a value; `head_dim` by default.
        value_format: How values are stored; `format` by default.
        key_scale: For FP8 keys only: x / key_scale is stored. 1 by default.
        value_scale: The same for FP8 values.
        window: The most keys that a query sees, its own among them.
        rope: Has the cache rotate q and k. Without it, the caller has done so.
        latent: The value is the first `value_dim` of the key, and is stored once (MLA).
        shares: Reads that earlier layer's pages, and takes no keys or values.
        key_center: [kv_heads, head_dim], for int8, int4 and FP8 keys. What is rounded is
            (key - key_center) / key_spread, after `rope`. Attention and `read` undo it. It is
            copied as float32, and is 0 by default.
        key_spread: The same, positive, and 1 by default.
        chunk: A query sees only the keys of its own run of this many positions, and of its
            `window` if it has one.

    Raises:
        InvalidArgument: For a wrong type or shape, or an unknown format. `Cache` checks the rest.
    """

    query_heads: int
    kv_heads: int
    head_dim: int
    format: str
    value_dim: int | None = None
    value_format: str | None = None
    key_scale: float | None = None
    value_scale: float | None = None
    window: int | None = None
    rope: Rope | None = None
    latent: bool = False
    shares: int | None = None
    key_center: Any = field(default=None, repr=False)
    key_spread: Any = field(default=None, repr=False)
    chunk: int | None = None
    _key_center_bytes: bytes = field(default=b"", init=False, repr=False, compare=False)
    _key_spread_bytes: bytes = field(default=b"", init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", _dtype_name(self.format))
        object.__setattr__(self, "value_format", _dtype_name(self.value_format))
        if not isinstance(self.rope, Rope | None):
            raise InvalidArgument(f"Layer: rope is {self.rope!r}; pass a pagedkv.Rope or None")
        _core.check_layer(self)
        for name in ("key_center", "key_spread"):
            if (given := getattr(self, name)) is not None:
                shape = self.kv_heads, self.head_dim
                values = _real_numbers(given, f"Layer: {name}", shape).astype(np.float32)
                object.__setattr__(self, name, tuple(map(tuple, values.tolist())))
                object.__setattr__(self, f"_{name}_bytes", values.tobytes())


@dataclass(frozen=True, eq=False)
class State:
    """One recurrent tensor for each sequence.

    `Step.state` returns it as a torch tensor if `dtype` or `initial` comes from torch, if NumPy
    has no such dtype, or on a GPU; otherwise as a NumPy array.

    Attributes:
        shape: The shape for one sequence.
        dtype: A name such as "float32", or a NumPy or torch dtype.
        initial: The state of an empty sequence, of that shape; zeros by default. It is copied.

    Raises:
        InvalidArgument: For an unknown dtype, or an `initial` that does not fit.
    """

    shape: Iterable[int]
    dtype: Any
    _: KW_ONLY
    initial: Any = field(default=None, repr=False)
    _dtype_name: str = field(default="", init=False, repr=False)
    _in_torch: bool = field(default=False, init=False, repr=False)
    _initial_bytes: bytes = field(default=b"", init=False, repr=False)

    def __post_init__(self) -> None:
        shape = _frozen(self.shape)
        object.__setattr__(self, "shape", shape if isinstance(shape, tuple) else (shape,))
        name = _dtype_name(self.dtype)
        name = "float8_e4m3fn" if name == "float8_e4m3" else name
        in_torch = _is_torch(self.dtype) or _is_torch(self.initial) or name in _ONLY_IN_TORCH
        object.__setattr__(self, "_dtype_name", name)
        object.__setattr__(self, "_in_torch", in_torch)
        _core.check_state(self)
        if self.initial is not None:
            object.__setattr__(self, "_initial_bytes", self._encode_initial(name))

    def _encode_initial(self, dtype: str) -> bytes:
        values = _real_numbers(self.initial, "State: initial", self.shape)
        if dtype in _ONLY_IN_TORCH:
            import torch

            rounded = torch.from_numpy(values.astype(np.float64)).to(getattr(torch, dtype))
            return rounded.reshape(-1).view(torch.uint8).numpy().tobytes()
        stored = values.astype(dtype)
        if stored.dtype.kind != "f" and not np.array_equal(stored, values):
            raise InvalidArgument(f"State: initial has values that {dtype} cannot hold")
        return stored.tobytes()
