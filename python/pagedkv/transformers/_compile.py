"""Keeps the adapter's bookkeeping out of torch.compile, and the model's own code inside it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.symbolic_convert import InstructionTranslator
from transformers.utils.import_utils import is_jit_tracing


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_full_graph() -> bool:
    return bool(InstructionTranslator.current_tx().one_graph)


def needs_one_graph() -> bool:
    """Whether the caller is being traced by something that allows no break in its graph."""
    if torch.compiler.is_dynamo_compiling():
        return bool(_is_full_graph())
    return torch.compiler.is_exporting() or bool(is_jit_tracing())


def _run_compiled(compiler: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before = set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(before)


@torch.compiler.disable(recursive=False)  # type: ignore[no-untyped-call,untyped-decorator]
def call_uncompiled(function: Callable[..., Any], stock: Callable[..., Any], *args: Any) -> Any:
    """Calls `function(stock, *args)`. Of all that it runs, the caller's compiler sees `stock`.

    torch.compiler.disable alone cannot do this, since nothing below it is compiled again.
    """
    compiler = set_eval_frame(None)
    try:
        if compiler is not None:
            importlib.import_module("pagedkv.torch")  # It lets attention be part of a graph.
            stock = functools.partial(_run_compiled, compiler, stock)
        return function(stock, *args)
    finally:
        set_eval_frame(compiler)
