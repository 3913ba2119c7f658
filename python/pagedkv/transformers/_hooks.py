"""Lets forward hooks watch a served call, and gives up a call that they change.

What a hook will do cannot be read from the model, so no prefix that it changed could be told from
one that it did not. The call is given up before its step commits, so none is ever stored. A
hook might also act on tokens that a cached prefix hides from it, so each set of hooks has its own
prefixes.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pagedkv.transformers._dispatch import current
from pagedkv.transformers._errors import Unservable
from pagedkv.transformers._members import Members


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return a.equal(b) or a.allclose(b, rtol=0, atol=0, equal_nan=True)


@dataclass
class _Watched:
    hook: Callable[..., Any]
    after_forward: bool
    obstacle: str | None = None  # Set once it has changed activations.

    def __call__(self, module: Any, *arguments: Any) -> Any:
        if not getattr(current.attender, "is_kept", False):
            return self.hook(module, *arguments)
        before = [tensor.clone() for tensor in tensors_in(arguments)]
        result = self.hook(module, *arguments)
        if result is None:
            after = tensors_in(arguments)
        else:  # Even after the module has run, its inputs may live on as a residual.
            after = tensors_in([arguments[:-1] if self.after_forward else (), result])
        if len(before) != len(after) or not all(map(_same, before, after)):
            self.obstacle = (
                f"a forward hook on {type(module).__name__} changes activations, so prefixes "
                "cannot be reused safely; call enable() with reuse=False"
            )
            raise Unservable(self.obstacle)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.hook, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.hook,)


def _is_users(hook: Any) -> bool:
    return not (getattr(hook, "__module__", None) or "").startswith("transformers.")


class HookGuard:
    """Covers global hooks, and those of the modules that are inside a decoder when it is made."""

    def __init__(self, members: Members) -> None:
        self._before, self._after = members.hooks_before, members.hooks_after

    def keys(self) -> list[int]:
        """A number for each hook, which torch gives to no other in this process."""
        tables = filter(None, self._before + self._after)
        return [key for table in tables for key, hook in list(table.items()) if _is_users(hook)]

    def watch(self) -> None:
        """Wraps the hooks that were added since the last call. Their handles still remove them."""
        for tables, after_forward in ((self._before, False), (self._after, True)):
            for table in filter(None, tables):
                for key, hook in list(table.items()):
                    if _is_users(hook) and not isinstance(hook, _Watched):
                        table[key] = _Watched(hook, after_forward)
                    elif isinstance(hook, _Watched) and hook.obstacle is not None:
                        raise Unservable(hook.obstacle)  # This saves starting another pass.

    def release(self) -> None:
        for table in filter(None, self._before + self._after):
            for key, hook in list(table.items()):
                if isinstance(hook, _Watched):
                    table[key] = hook.hook


def has_per_row_adapters(members: Members) -> bool:
    """PEFT hands them to its layers through hooks, by a row order that the adapter changes."""
    return any(
        module._forward_pre_hooks_with_kwargs and hasattr(module, "active_adapters")
        for module in members.adapters
    )


def drop_per_row_adapters(model: Any) -> None:
    """PEFT removes those hooks only if its call returns, so an error would leave them for good."""
    for module in model.modules():
        for key in list(module._forward_pre_hooks_with_kwargs):
            hook = module._forward_pre_hooks[key]
            function = getattr(hook.hook if isinstance(hook, _Watched) else hook, "func", None)
            if getattr(function, "__module__", "").startswith("peft."):
                del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
