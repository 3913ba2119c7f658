"""A model in training mode is served unless it draws random numbers, as dropout does."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.dropout import _DropoutNd

from pagedkv.transformers._errors import Unservable
from pagedkv.transformers._members import Members

_REASON = "the model is in training mode, and has dropout or other noise; call model.eval()"


def without_noise(forward: Callable[..., Any], members: Members) -> Callable[..., Any]:
    """Makes `forward` give up, and leave the generator as it was, if it draws random numbers."""
    training = [module for module in members.modules if module.training]
    if not training:
        return forward
    if any(isinstance(module, _DropoutNd) and module.p for module in training):
        raise Unservable(_REASON)
    device = members.decoder.device
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators += torch.cuda.default_generators[device.index : device.index + 1]

    def checked(**inputs: Any) -> Any:
        states = [(generator, generator.get_state()) for generator in generators]
        try:
            return forward(**inputs)
        finally:
            drawn = [pair for pair in states if not pair[0].get_state().equal(pair[1])]
            for generator, state in drawn:
                generator.set_state(state)
            if drawn:
                raise Unservable(_REASON)

    return checked
