"""Notices keys and values that are too large for the format that stores them."""

import math
import warnings
from dataclasses import dataclass

import torch

from pagedkv import InvalidArgument, Layer

_LARGEST = {"float16": 65504.0, "float8_e4m3": 448.0, "float8_e5m2": 57344.0}


@dataclass(frozen=True)
class _Limit:
    what: str
    format: str
    largest: float

    @staticmethod
    def of(what: str, format: str, scale: float | None) -> "_Limit":
        return _Limit(what, format, _LARGEST.get(format, math.inf) * (scale or 1))


class RangeGuard:
    """Float16 would turn them into infinity, which is an error. FP8 clips them, which warns."""

    def __init__(self, layers: list[Layer]) -> None:
        layer = layers[0]  # All have the same formats and scales.
        # Rotating a pair of channels can make one of them this much larger.
        growth = math.sqrt(2) if any(each.rope for each in layers) else 1
        keys = _Limit.of("key", layer.format, layer.key_scale)
        self._limits = (
            _Limit(keys.what, keys.format, keys.largest / growth),
            _Limit.of("value", layer.value_format or layer.format, layer.value_scale),
        )
        self._warned: set[_Limit] = set()

    @property
    def is_needed(self) -> bool:
        return any(limit.largest < math.inf for limit in self._limits)

    def check(self, written: list[tuple[int, torch.Tensor, torch.Tensor | None]]) -> None:
        """Takes the (layer, keys, values) of a whole pass, so that no layer waits for a GPU."""
        for side, limit in enumerate(self._limits):
            tensors = {layer: x for layer, *pair in written if (x := pair[side]) is not None}
            widest = max((torch.finfo(x.dtype).max for x in tensors.values()), default=0)
            if widest <= limit.largest or limit in self._warned:
                continue
            joined = torch.cat([x.flatten(1) for x in tensors.values()], dim=1)
            if not float(joined.abs_().max()) <= limit.largest:
                self._report(limit, tensors)

    def _report(self, limit: _Limit, tensors: dict[int, torch.Tensor]) -> None:
        for layer, tensor in tensors.items():
            # What is not finite came from the model, or from an overflow in an earlier layer.
            found = float(tensor.nan_to_num(0, 0, 0).abs().max())
            if found <= limit.largest:
                continue
            problem = (
                f"attention layer {layer} has a {limit.what} of magnitude {found:.6g}, and "
                f"{limit.format} holds at most {limit.largest:.6g}"
            )
            option = "format" if limit.what == "key" else "value_format"
            if limit.format == "float16":
                raise InvalidArgument(f"{problem}; call enable() with {option}='bfloat16'")
            self._warned.add(limit)
            warnings.warn(
                f"{problem}, so it is clipped; call enable() with {option}='int8', or with a "
                f"larger {limit.what}_scale",
                stacklevel=1,
            )
            return
