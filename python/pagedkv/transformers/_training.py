"""A model in training mode is served unless it draws random numbers, as dropout does."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pagedkv.transformers._errors import Unservable
from pagedkv.transformers._members import Members


class _NoNoise(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Gives up before a number is drawn, so that stock then draws what it would have anyway."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags and not _is_idle_dropout(func, args):
            raise Unservable(
                "the model is in training mode, and has dropout or other noise; call model.eval()"
            )
        return func(*args, **kwargs or {})


def _is_idle_dropout(func: Any, args: Any) -> bool:
    """In inference mode, even a dropout that is switched off comes this far."""
    return func is torch.ops.aten.dropout.default and not (args[1] and args[2])


def without_noise(forward: Callable[..., Any], members: Members) -> Callable[..., Any]:
    if not any(module.training for module in members.modules):
        return forward

    def checked(**inputs: Any) -> Any:
        with _NoNoise():  # type: ignore[no-untyped-call]
            return forward(**inputs)

    return checked
