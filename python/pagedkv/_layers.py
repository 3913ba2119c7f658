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
    """Rotary position embedding (RoPE), which the cache applies to queries and keys.

    Channel pair i of a token at position p is rotated by the angle `p * scale * frequencies[i]`.

    Attributes:
        theta: The base of the frequencies: `frequencies[i] = theta ** (-2 * i / dim)`.
        scale: Multiplies the position.
        frequencies: Replaces the frequencies from `theta` with these dim / 2 values.
        dim: How many channels are rotated: the leading ones, or the trailing ones of a latent
            layer. The default is twice the number of `frequencies` if they are given. Otherwise it
            is the whole head, or in a latent layer the part of the key that is not the value.
        interleaved: Pairs channels as (2i, 2i + 1), not as (i, i + dim / 2).
        by_rank: Numbers the keys that a query sees 0, 1, 2, ..., so hidden tokens leave no gap.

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
    """Describes one attention layer.

    Attributes:
        query_heads: The number of query heads, a multiple of `kv_heads`.
        kv_heads: The number of key and value heads.
        head_dim: The channels of one head of a query or a key.
        format: The format in which keys are stored: "float32", "float16", "bfloat16",
            "float8_e4m3", "float8_e5m2", "int8" or "int4".
        value_dim: The channels of one head of a value, `head_dim` by default.
        value_format: The format in which values are stored, `format` by default.
        key_scale: For FP8 keys only: key / key_scale is stored. The default is 1.
        value_scale: For FP8 values only: value / value_scale is stored. The default is 1.
        window: The most keys that a query sees, counting its own. By default it sees all earlier
            keys.
        rope: Has the cache rotate queries and keys. Without it, the cache takes them as they are.
        latent: Makes the value the first `value_dim` channels of the key, so that it is stored
            once (MLA).
        shares: The index of an earlier layer whose keys and values this one reads. It then takes
            none of its own. Every other field but `query_heads` must be the same as in that layer.
        key_center: For int8, int4 and FP8 keys: (key - key_center) / key_spread is what is rounded,
            after `rope`. Attention and `Sequence.read` undo it. It is [kv_heads, head_dim], is
            copied as float32, and is 0 by default.
        key_spread: The positive divisors that go with `key_center`, of the same shape. The default
            is 1.
        chunk: Splits the positions into runs of this many. A query then sees only keys of its own
            run, and `window` applies too. By default there are no chunks.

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
    """Describes a recurrent tensor of which each sequence has one, such as a Mamba layer's state.

    `Step.state` returns it as a torch tensor if `dtype` or `initial` comes from torch, if NumPy
    has no such dtype, or on a GPU; otherwise as a NumPy array.

    Attributes:
        shape: The shape for one sequence.
        dtype: The element type: a name such as "float32", or a NumPy or torch dtype.
        initial: The state of an empty sequence, of that shape. It is copied. The default is zeros.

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
