"""Notices keys and values that are too large for the format that stores them."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from pagedkv import InvalidArgument, Layer

_LARGEST = {"float16": 65504.0, "float8_e4m3": 448.0, "float8_e5m2": 57344.0}


@dataclass(frozen=True)
class _Limit:
    what: str
    format: str
    largest: float
    is_calibrated: bool = False  # If so, the limit holds for (key - center) / spread.

    @staticmethod
    def of(what: str, format: str, scale: float | None) -> "_Limit":
        return _Limit(what, format, _LARGEST.get(format, math.inf) * (scale or 1))


class _Group:
    """The layers whose keys, or whose values, have one limit."""

    def __init__(self, limit: _Limit, layers: dict[int, Layer]) -> None:
        self._limit, self._layers = limit, layers
        self._has_warned = False
        self._constants: torch.Tensor | None = None  # [center, spread][all layers' channels]
        if limit.is_calibrated:
            self._constants = torch.cat(list(map(_constants_of, layers.values())), dim=1)

    def check(self, written: list[tuple[int, torch.Tensor, Any]]) -> None:
        limit = self._limit
        tensors = [k if limit.what == "key" else v for i, k, v in written if i in self._layers]
        widest = max(torch.finfo(x.dtype).max for x in tensors)
        if self._has_warned or (widest <= limit.largest and not limit.is_calibrated):
            return
        joined = torch.cat([x.flatten(1) for x in tensors], dim=1)
        if self._constants is not None:
            self._constants = center, spread = self._constants.to(joined.device)
            joined = (joined - center).div_(spread)
        if not float(joined.abs_().max()) <= limit.largest:
            self._report(torch.split(joined, [x[0].numel() for x in tensors], dim=1))

    def _report(self, magnitudes: Iterable[torch.Tensor]) -> None:
        limit = self._limit
        for layer, tensor in zip(self._layers, magnitudes, strict=True):
            # What is not finite came from the model, or from an overflow in an earlier layer.
            found = float(tensor.nan_to_num(0, 0, 0).max())
            if found <= limit.largest:
                continue
            what = "calibrated key" if limit.is_calibrated else limit.what
            problem = (
                f"attention layer {layer} has a {what} of magnitude {found:.6g}, and "
                f"{limit.format} holds at most {limit.largest:.6g}"
            )
            option = "format" if limit.what == "key" else "value_format"
            if limit.format == "float16":
                raise InvalidArgument(f"{problem}; call enable() with {option}='bfloat16'")
            self._has_warned = True
            # Calibration fills the same share of the range whatever the scale is.
            scale = "" if limit.is_calibrated else f", or with a larger {limit.what}_scale"
            warnings.warn(
                f"{problem}, so it is clipped; call enable() with {option}='int8'{scale}",
                stacklevel=1,
            )
            return


def _constants_of(layer: Layer) -> torch.Tensor:
    constants = [layer.key_center, layer.key_spread]
    return torch.tensor(constants, dtype=torch.float32, device="cpu").flatten(1)


class RangeGuard:
    """Float16 would turn them into infinity, which is an error. FP8 clips them, which warns."""

    def __init__(self, layers: list[Layer]) -> None:
        # Rotating a pair of channels can make one of them this much larger.
        growth = math.sqrt(2) if any(each.rope for each in layers) else 1
        members: dict[_Limit, dict[int, Layer]] = {}
        for index, layer in enumerate(layers):
            keys = _Limit.of("key", layer.format, (layer.key_scale or 1) / growth)
            limits = [replace(keys, is_calibrated=layer.key_center is not None)]
            if not layer.latent:
                limits += [
                    _Limit.of("value", layer.value_format or layer.format, layer.value_scale)
                ]
            for limit in limits:
                if layer.shares is None and limit.largest < math.inf:
                    members.setdefault(limit, {})[index] = layer
        self._groups = [_Group(limit, chosen) for limit, chosen in members.items()]

    @property
    def is_needed(self) -> bool:
        return bool(self._groups)

    def check(self, written: list[tuple[int, torch.Tensor, torch.Tensor | None]]) -> None:
        """Takes the (layer, keys, values) of a whole pass, so that no layer waits for a GPU."""
        for group in self._groups:
            group.check(written)
