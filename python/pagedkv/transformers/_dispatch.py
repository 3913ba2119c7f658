"""The attention and mask functions that Transformers calls.

Transformers picks them by a name in the model's config. That name is ours only during a served
call, so whatever reads, copies or saves the config in between finds a plain model. Other models and
threads may share the config, so the functions are stock on a thread that is not inside such a call.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from pagedkv import InvalidArgument
from pagedkv.transformers._compile import needs_one_graph
from pagedkv.transformers._masks import CausalMask, OtherMask, stand_in

_PREFIX = "pagedkv_over_"
_SETTING = "_attn_implementation_internal"


class PagedLayer:
    """Stands for a layer of Transformers' cache."""

    def __getattr__(self, name: str) -> NoReturn:
        message = f"this cache has no `{name}`: its tensors are held in pagedkv's pages"
        raise AttributeError(message, name=name, obj=self)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            self.__getattr__(name)
        super().__setattr__(name, value)


@dataclass(frozen=True)
class _ByRow:
    read: Callable[[int], tuple[torch.Tensor, ...]]
    part: int

    def __getitem__(self, row: int) -> torch.Tensor:
        return self.read(row)[self.part]


class ReadableLayer:
    """One whose `keys[row]` and `values[row]` give copies, as [heads, tokens, dim].

    Whisper's `generate` takes its cache apart in this way, to return it. No one else gets such a
    layer, since a write to a copy would be lost.
    """

    def __init__(self, read: Callable[[int], tuple[torch.Tensor, ...]]) -> None:
        self.keys, self.values = _ByRow(read, 0), _ByRow(read, 1)


def misuse_in(error: BaseException) -> str | None:
    """The reason, if the error came from taking one of those stand-ins for the real thing."""
    if isinstance(error, AttributeError) and isinstance(error.obj, PagedLayer):
        return "its layers reach into the tensors of their cache"
    names = CausalMask.__name__, OtherMask.__name__
    if isinstance(error, AttributeError | TypeError) and any(x in str(error) for x in names):
        return "it computes attention with code of its own"
    return None


@dataclass(frozen=True)
class Call:
    """What the decoder cannot see of the call to the whole model."""

    owner: object
    attention_mask: torch.Tensor | None = None
    logits_to_keep: int | torch.Tensor = 0  # 0 means all.
    head_reads_all: bool = False  # The model's head takes every column, wanted or not.
    has_encoder: bool = False  # It may share the decoder's config, and needs real masks.


class Attender(Protocol):
    def attend(
        self,
        module: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: Any,
        options: dict[str, Any],
    ) -> torch.Tensor:
        """Takes [rows, heads, tokens, dim] and returns [rows, tokens, heads, dim]."""


class _Current(threading.local):
    call: Call | None = None
    attender: Attender | None = None


current = _Current()


@contextmanager
def serving(call: Call | None, attender: Attender | None = None) -> Iterator[None]:
    before = current.call, current.attender
    current.call, current.attender = call, attender
    try:
        yield
    finally:
        current.call, current.attender = before


def _attention(
    stock: str,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    attender = current.attender
    if attender is not None:
        return attender.attend(module, query, key, value, attention_mask, options), None
    function = _eager_attention(module) if stock == "eager" else ALL_ATTENTION_FUNCTIONS[stock]
    return function(module, query, key, value, attention_mask, **options)


def _eager_attention(module: Any) -> Any:
    """Each model file has its own, which is not registered anywhere."""
    for base in type(module).__mro__:
        if function := getattr(sys.modules[base.__module__], "eager_attention_forward", None):
            return function
    raise InvalidArgument(f"{type(module).__name__} has no eager attention; call disable() first")


def _mask(stock: str, **options: Any) -> Any:
    call = current.call
    if call is None or (current.attender is None and (call.has_encoder or needs_one_graph())):
        return ALL_MASK_ATTENTION_FUNCTIONS[stock](**options)
    return stand_in(options)


def routed_name(name: str | None) -> str:
    """The attention implementation that stands in for `name`."""
    return _PREFIX + stock_name(name)


def stock_name(name: str | None) -> str:
    return (name or "eager").removeprefix(_PREFIX)


_routing = threading.Lock()
_calls: Counter[int] = Counter()  # By the id of the config.


@contextmanager
def routed(config: Any) -> Iterator[None]:
    """Routes the attention of the models that use `config` through this module."""
    settings = vars(config)  # Its attributes are slow, and this comes before every token.
    with _routing:
        stock = stock_name(settings.get(_SETTING))
        if (name := _PREFIX + stock) not in AttentionInterface._global_mapping:
            AttentionInterface.register(name, partial(_attention, stock))
            AttentionMaskInterface.register(name, partial(_mask, stock))
        settings[_SETTING] = name
        _calls[id(config)] += 1
    try:
        yield
    finally:
        with _routing:
            _calls[id(config)] -= 1
            if not _calls[id(config)]:
                del _calls[id(config)]
                settings[_SETTING] = stock_name(settings[_SETTING])
