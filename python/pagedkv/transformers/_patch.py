"""Replaces a method of one module, in a way that copies, pickles and compilers cope with."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch._dynamo import graph_break
from torch.compiler import is_compiling

from pagedkv.transformers._compile import begins_no_graph, call_uncompiled, resuming

_OLD_NAMES = {"past_key_values": "cache", "cache_params": "cache"}


@dataclass(slots=True)
class Invocation:
    """One call of a replaced method."""

    stock: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    positional: list[str]  # The names of the method's parameters.
    named: dict[str, Any]  # All the arguments, under today's names.

    def proceed(self, **replaced: Any) -> Any:
        args = self.args
        if replaced:
            given = dict(zip(self.positional, args, strict=False))
            args = tuple(replaced.pop(name, value) for name, value in given.items())
        return self.stock(*args, **self.kwargs | replaced)


class Override:
    """Sends a method's calls to `serve`. A copy of the module gets the plain method.

    Args:
        skips: Tells from the named arguments that a call needs no `serve`. A compiler traces it,
            so such a call stays in one graph.
        extra: A keyword to show in the signature. The method gets it only if it takes it.
        own_limit: See `resuming`.
    """

    def __init__(
        self,
        module: Any,
        name: str,
        serve: Callable[[Invocation], Any],
        skips: Callable[[dict[str, Any]], bool] | None = None,
        extra: str | None = None,
        own_limit: bool = False,
    ) -> None:
        self._module, self._name, self._own_limit = module, name, own_limit
        self._earlier: Any = vars(module).get(name)  # Someone else's replacement.
        functools.update_wrapper(self, self.stock, updated=())  # generate() reads the signature.
        self._positional = parameters_of(module, name)
        self._withheld = None if extra is None or takes(module, name, extra) else extra
        self._handlers: tuple[Any, Any] | None = serve, skips
        self.__signature__ = _with_keyword(inspect.signature(self.stock), extra)
        setattr(module, name, self)

    @property
    def stock(self) -> Any:
        """The class's method is looked up for each use, since the class may be patched later."""
        if self._earlier is not None:
            return self._earlier
        return MethodType(getattr(type(self._module), self._name), self._module)

    @begins_no_graph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            invocation = self._invocation(args, kwargs)
            if self._server_of(invocation) is None:
                return invocation.proceed()
            graph_break()
        return call_uncompiled(self._dispatch, args, kwargs)

    def _dispatch(self, compiler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        invocation = self._invocation(args, kwargs)
        serve = self._server_of(invocation)
        invocation.stock = resuming(compiler, invocation.stock, self._own_limit)
        return invocation.proceed() if serve is None else serve(invocation)

    def _invocation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        named = dict(zip(self._positional, args, strict=False))
        named.update({_OLD_NAMES.get(name, name): value for name, value in kwargs.items()})
        if self._withheld is not None:
            kwargs = {name: value for name, value in kwargs.items() if name != self._withheld}
        stock = self._earlier
        if stock is None:  # A compiler would take a bound method for this object again.
            stock = functools.partial(getattr(type(self._module), self._name), self._module)
        return Invocation(stock, args, kwargs, self._positional, named)

    def _server_of(self, invocation: Invocation) -> Any:
        if (handlers := self._handlers) is None:
            return None
        serve, skips = handlers
        return None if skips is not None and skips(invocation.named) else serve

    def remove(self) -> None:
        self._handlers = None  # This lets go of the cache without waiting for the collector.
        if vars(self._module).get(self._name) is self:  # Else someone has wrapped it since.
            delattr(self._module, self._name)
            if self._earlier is not None:
                setattr(self._module, self._name, self._earlier)

    @property
    def __code__(self) -> Any:
        """torch.export reads it."""
        return self.stock.__code__

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate binds this anew, and a deep copy of the module then calls it with itself."""
        plain = self.stock.__func__

        def function(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if module is self._module:
                return self(*args, **kwargs)
            kwargs.pop(self._withheld or "", None)
            return plain(module, *args, **kwargs)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [first, *self.__signature__.parameters.values()]
        function.__name__ = self._name
        vars(function)["__signature__"] = self.__signature__.replace(parameters=parameters)
        return function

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


def _with_keyword(signature: inspect.Signature, name: str | None) -> inspect.Signature:
    if name is None or name in signature.parameters:
        return signature
    added = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=0)
    parameters = sorted([*signature.parameters.values(), added], key=lambda each: each.kind)
    return signature.replace(parameters=parameters)
