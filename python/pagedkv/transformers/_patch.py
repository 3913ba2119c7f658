"""Replaces a method of one module, in a way that copies, pickles and compilers cope with."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pagedkv.transformers._compile import call_uncompiled

_OLD_NAMES = {"past_key_values": "cache", "cache_params": "cache"}


@dataclass(slots=True)
class Invocation:
    """One call of a replaced method."""

    stock: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]  # All the arguments, under today's names.

    def proceed(self, **more: Any) -> Any:
        return self.stock(*self.args, **self.kwargs | more)


class Override:
    """Sends a method's calls to `serve`. A copy of the module gets the plain method.

    Args:
        skips: Tells from the named arguments that a call needs no `serve`. A compiler traces it,
            so such a call stays in one graph.
        extra: A keyword to show in the signature. The method gets it only if it takes it.
    """

    def __init__(
        self,
        module: Any,
        name: str,
        serve: Callable[[Invocation], Any],
        skips: Callable[[dict[str, Any]], bool] | None = None,
        extra: str | None = None,
    ) -> None:
        self.stock = getattr(module, name)
        functools.update_wrapper(self, self.stock, updated=())  # generate() reads the signature.
        self._positional = parameters_of(module, name)
        self._module, self._name = module, name
        self._withheld = None if extra is None or takes(module, name, extra) else extra
        self._handlers: tuple[Any, Any] | None = serve, skips
        self._was_overridden = name in vars(module)
        if extra is not None:
            self.__signature__ = _with_keyword(inspect.signature(self.stock), extra)
        setattr(module, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self._positional, args, strict=False))
        named.update({_OLD_NAMES.get(name, name): value for name, value in kwargs.items()})
        if self._withheld is not None:
            kwargs.pop(self._withheld, None)
        if (handlers := self._handlers) is None:
            return self.stock(*args, **kwargs)
        serve, skips = handlers
        if skips is not None and skips(named):
            return self.stock(*args, **kwargs)
        return call_uncompiled(_invoke, self.stock, serve, args, kwargs, named)

    def remove(self) -> None:
        self._handlers = None  # This lets go of the cache without waiting for the collector.
        if vars(self._module).get(self._name) is self:  # Else someone has wrapped it since.
            delattr(self._module, self._name)
            if self._was_overridden:
                setattr(self._module, self._name, self.stock)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.stock, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.stock,)


def parameters_of(module: Any, name: str) -> list[str]:
    """Taken from the class, since a wrapper on the instance may show only *args and **kwargs."""
    return list(inspect.signature(getattr(type(module), name)).parameters)[1:]


def takes(module: Any, name: str, keyword: str) -> bool:
    """Whether the class's method has this parameter, and any wrapper lets it through."""
    shown = inspect.signature(getattr(module, name)).parameters
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in shown.values())
    return keyword in shown or (is_open and keyword in parameters_of(module, name))


def _invoke(stock: Callable[..., Any], serve: Callable[[Invocation], Any], *call: Any) -> Any:
    return serve(Invocation(stock, *call))


def _with_keyword(signature: inspect.Signature, name: str) -> inspect.Signature:
    if name in signature.parameters:
        return signature
    added = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=0)
    parameters = sorted([*signature.parameters.values(), added], key=lambda each: each.kind)
    return signature.replace(parameters=parameters)
