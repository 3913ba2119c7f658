"""Runs a model in float32 whatever its dtype, without changing or copying it as a whole.

Rounding in 16 bits can flip a router and move logits by more than a real fault does. In float32,
one tight tolerance tells the two apart for every dtype.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_NARROW = (torch.float16, torch.bfloat16)
_LARGE_MATRIX = 1 << 20
_KEPT_COLUMNS = 64


def can_widen(decoder: Any) -> bool:
    """Quantised layers round in their own way."""
    return all(
        type(parameter.data) is torch.Tensor and parameter.dtype in (torch.float32, *_NARROW)
        for parameter in decoder.parameters()
    )


@contextmanager
def eager(config: Any) -> Iterator[None]:
    """Eager experts are plain linear layers, which can be widened one at a time."""
    chosen = config._attn_implementation, config._experts_implementation
    config._attn_implementation = config._experts_implementation = {"": "eager"}
    try:
        yield
    finally:
        config._attn_implementation, config._experts_implementation = ({"": x} for x in chosen)


def _is_wide(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_wide, value))
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def _widened(value: Any, tensors_too: bool) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_widened(item, tensors_too) for item in value)
    if isinstance(value, torch.dtype):
        return torch.float32 if value in _NARROW else value
    is_narrow = isinstance(value, torch.Tensor) and value.dtype in _NARROW
    return value.float() if is_narrow and tensors_too else value


class Widening(TorchFunctionMode):
    """Embeddings come out in float32, and a weight is converted when it meets such a tensor.

    With `thins`, a large linear layer reads only its first few columns. That makes another model
    with the same structure, which runs at a small part of the cost. `whole` has the ids of weights
    to leave alone.
    """

    def __init__(self, thins: bool, whole: Collection[int] = ()) -> None:
        super().__init__()
        self.has_thinned = False
        self._thins, self._whole = thins, whole

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding:
            return func(*args, **kwargs).float()
        if func is functional.linear and len(args) > 1:
            args = *self._thinned(*args[:2]), *args[2:]
        is_mixed = _is_wide([args, *kwargs.values()])
        name = getattr(func, "__name__", "")
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        first = 1 if is_in_place else 0  # A write must not go to a converted copy.
        args = *args[:first], *_widened(args[first:], is_mixed)
        return func(*args, **{key: _widened(value, is_mixed) for key, value in kwargs.items()})

    def _thinned(self, x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        columns = weight.shape[-1]
        is_large = weight.numel() > _LARGE_MATRIX and columns > _KEPT_COLUMNS
        if not (self._thins and is_large) or id(weight) in self._whole:
            return x, weight
        self.has_thinned = True
        # Folding keeps every channel of the input in play, and its size about the same.
        x = functional.pad(x, (0, -columns % _KEPT_COLUMNS))
        return torch.unflatten(x, -1, (-1, _KEPT_COLUMNS)).sum(dim=-2), weight[..., :_KEPT_COLUMNS]
