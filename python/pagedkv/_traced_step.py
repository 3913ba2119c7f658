"""Lets torch.compile trace the calls that a model makes on a step.

A graph cannot hold a step, so each step gets a ticket: a tensor with a number that finds it again.
While a model is traced, the step's methods become private operators that take the ticket. Every one
of them declares that it writes the ticket, even if it only reads the step. Otherwise the compiler
would drop or reorder calls whose effects it cannot see. The ticket is an input of the graph, so one
graph serves every step.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pagedkv._cache import Cache
from pagedkv._core import Step

_open_step: Any = Cache.step
_native: dict[str, Any] = dict(vars(Step))
_steps: weakref.WeakValueDictionary[int, Step] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _step_attend(
    ticket: Tensor,
    layer: int,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sink_logits: Tensor | None,
    alibi_slopes: Tensor | None,
    ignore_bidirectional: bool,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    options = {"scale": scale, "softcap": softcap, "sink_logits": sink_logits, "out": out}
    options |= {"alibi_slopes": alibi_slopes, "ignore_bidirectional": ignore_bidirectional}
    step = _steps[int(ticket)]
    result = _native["attend"](step, layer, q, k, v, **options, return_lse=lse is not None)
    if lse is not None:
        lse.copy_(result[1])


def _step_write(ticket: Tensor, layer: int, k: Tensor, v: Tensor | None) -> None:
    _steps[int(ticket)].write(layer, k, v)


def _step_positions(ticket: Tensor, out: Tensor) -> None:
    out.copy_(torch.from_numpy(_steps[int(ticket)].positions))


def _step_state(ticket: Tensor, i: int, out: Tensor) -> None:
    out.copy_(torch.as_tensor(_steps[int(ticket)].state(i), device=out.device))


def _step_set_state(ticket: Tensor, i: int, values: Tensor) -> None:
    _steps[int(ticket)].set_state(i, values)


OPERATORS: dict[Callable[..., None], str] = {
    _step_attend: "(Tensor(a!) ticket, SymInt layer, Tensor q, Tensor? k, Tensor? v, float? scale,"
    " float? softcap, Tensor? sink_logits, Tensor? alibi_slopes, bool ignore_bidirectional,"
    " Tensor(b!) out, Tensor(c!)? lse) -> ()",
    _step_write: "(Tensor(a!) ticket, SymInt layer, Tensor k, Tensor? v) -> ()",
    _step_positions: "(Tensor(a!) ticket, Tensor(b!) out) -> ()",
    _step_state: "(Tensor(a!) ticket, SymInt i, Tensor(b!) out) -> ()",
    _step_set_state: "(Tensor(a!) ticket, SymInt i, Tensor values) -> ()",
}


def _traceable(step: Any, *tensors: Any) -> bool:
    """Other calls break the graph and run as usual, which also words their errors."""
    for tensor in tensors:
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor) or (tensor.requires_grad and torch.is_grad_enabled()):
            return False
    return hasattr(step, "_ticket")


def _attend(
    self: Any,
    layer: int,
    q: Any,
    k: Any = None,
    v: Any = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Any = None,
    alibi_slopes: Any = None,
    ignore_bidirectional: bool = False,
    out: Any = None,
    return_lse: bool = False,
) -> Any:
    if not (
        is_dynamo_compiling()
        and _traceable(self, q, k, v, sink_logits, alibi_slopes, out)
        and isinstance(ignore_bidirectional, bool)
        and 0 <= layer < len(self._layers)
    ):
        return _native["attend"](
            self,
            layer,
            q,
            k,
            v,
            scale=scale,
            softcap=softcap,
            sink_logits=sink_logits,
            alibi_slopes=alibi_slopes,
            ignore_bidirectional=ignore_bidirectional,
            out=out,
            return_lse=return_lse,
        )
    if out is None:
        shape = self._layers[layer]
        out = q.new_empty((*q.shape[:2], shape.value_dim or shape.head_dim))
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    options = scale, softcap, sink_logits, alibi_slopes, ignore_bidirectional
    torch.ops.pagedkv._step_attend(self._ticket, layer, q, k, v, *options, out, lse)
    return (out, lse) if return_lse else out


def _write(self: Any, layer: int, k: Any, v: Any = None) -> None:
    if is_dynamo_compiling() and _traceable(self, k, v):
        torch.ops.pagedkv._step_write(self._ticket, layer, k, v)
    else:
        _native["write"](self, layer, k, v)


def _positions(self: Any) -> Any:
    if not (is_dynamo_compiling() and _traceable(self)):
        return _native["positions"].fget(self)
    out = self._ticket.new_empty(self._token_axis.shape[0])
    torch.ops.pagedkv._step_positions(self._ticket, out)
    return out.numpy()


def _state(self: Any, i: int) -> Any:
    if not (is_dynamo_compiling() and _traceable(self) and 0 <= i < len(self._states)):
        return _native["state"](self, i)
    state = self._states[i]
    shape = self._sequence_axis.shape[0], *state.shape
    out = self._ticket.new_empty(
        shape, dtype=getattr(torch, state._dtype_name), device=self._device
    )
    torch.ops.pagedkv._step_state(self._ticket, i, out)
    return out if state._in_torch or self._device != "cpu" else out.numpy()


def _set_state(self: Any, i: int, values: Any) -> None:
    if is_dynamo_compiling() and _traceable(self, values):
        torch.ops.pagedkv._step_set_state(self._ticket, i, values)
    else:
        _native["set_state"](self, i, values)


@functools.lru_cache(maxsize=256)
def _axis(size: int) -> Tensor:
    """A count as the size of an empty tensor, which the compiler can treat as a variable."""
    return torch.empty((size, 0), device="cpu")


@functools.wraps(_open_step)
def _step(self: Cache, batch: Any, **options: Any) -> Any:
    step = _open_step(self, batch, **options)
    number = next(_numbers)
    _steps[number] = step
    step._ticket = torch.full((), number, dtype=torch.int64, device="cpu")
    step._token_axis, step._sequence_axis = _axis(len(step.positions)), _axis(len(batch))
    step._layers, step._states, step._device = self._layers, self._states, self._device
    return step


def install() -> None:
    """Puts Python in front of the compiled methods, which the compiler cannot look into."""
    methods = {"attend": _attend, "write": _write, "state": _state, "set_state": _set_state}
    for name, method in methods.items():
        method.__doc__, method.__qualname__ = _native[name].__doc__, f"Step.{name}"
        setattr(Step, name, method)
    Step.positions = property(_positions, doc=_native["positions"].__doc__)  # type: ignore[assignment,method-assign]
    Cache.step = _step  # type: ignore[method-assign]
