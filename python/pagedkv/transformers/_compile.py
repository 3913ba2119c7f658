"""Keeps the adapter's bookkeeping out of torch.compile, and the model's own code inside it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.autograd import forward_ad
from transformers.utils.import_utils import is_jit_tracing

_Function = TypeVar("_Function", bound=Callable[..., Any])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_full_graph() -> bool:
    return bool(InstructionTranslator.current_tx().one_graph)


def needs_one_graph() -> bool:
    """Whether the caller is being traced by something that allows no break in its graph."""
    if torch.compiler.is_dynamo_compiling():
        return bool(_is_full_graph())
    return torch.compiler.is_exporting() or bool(is_jit_tracing())


def has_derivatives() -> bool:
    """Forward-mode derivatives and torch.func's transforms go on under torch.no_grad()."""
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return True
    return torch._C._are_functorch_transforms_active()


class Variable:
    """A count that a compiler takes as an input. It would compile anew for each plain integer."""

    _SHIFT = 2  # Sizes of 0 and 1 get graphs of their own.

    def __init__(self, value: int) -> None:
        self._axis = torch.empty((value + self._SHIFT, 0), device="cpu")
        torch._dynamo.maybe_mark_dynamic(self._axis, 0)

    @property
    def value(self) -> int:
        return self._axis.shape[0] - self._SHIFT


@functools.lru_cache(maxsize=4096)
def variable(value: int) -> Variable:
    """Making one is slow, and texts pass through the same counts again and again."""
    with torch.inference_mode(False):  # It may be used in either mode.
        return Variable(value)


def begins_no_graph(function: _Function) -> _Function:
    """A compiler may still trace the function as part of its caller, or compile what it calls.

    torch.compiler.disable(recursive=False) is much the same, but takes a millisecond for each call.
    """
    skip_code(function.__code__)
    return function


@begins_no_graph
def call_uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function(compiler, *args)` with the caller's compiler, if any, suspended.

    torch.compiler.disable would not do, since nothing below it is compiled again.
    """
    compiler = set_eval_frame(None)
    try:
        return function(compiler, *args)
    finally:
        set_eval_frame(compiler)


def resuming(compiler: Any, function: Callable[..., Any], own_limit: bool) -> Callable[..., Any]:
    """Lets a suspended compiler see `function`.

    A compiler keeps only a few graphs for each piece of code, and a model and its decoder share the
    code of their decorators. With `own_limit`, the function's graphs are counted apart.
    """
    if compiler is None:
        return function
    importlib.import_module("pagedkv.torch")  # It lets attention be part of a graph.
    functions = (_begin_graph, function) if own_limit else (function,)
    return functools.partial(_run_compiled, compiler, *functions)


def _begin_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _run_compiled(compiler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(before)
