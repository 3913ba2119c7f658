"""What a call of `generate` tells the calls of the model that it makes."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from pagedkv.transformers._errors import Unservable
from pagedkv.transformers._scopes import Outlook


@dataclass
class Generation:
    model: Any
    outlook: Outlook
    is_assistant: bool
    uses_cache: bool
    is_stock: bool = False  # All its calls are left to stock Transformers.
    runs_only_stock_code: bool = False  # The decoder was found to have no foreign module.
    last_cache: Any = None  # What the latest call of the model returned.


class _Current(threading.local):
    generation: Generation | None = None


_current = _Current()


def is_generating() -> bool:
    return _current.generation is not None


def generation_of(model: Any) -> Generation | None:
    """The innermost call of `generate` on this thread, if it is this model's."""
    generation = _current.generation
    return generation if generation is not None and generation.model is model else None


def _setting(model: Any, named: dict[str, Any], name: str) -> Any:
    if name in named:
        return named[name]
    value = getattr(named.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if value is None else value


def check_settings(model: Any, named: dict[str, Any]) -> None:
    """Finds the obstacles that the first call of the model would not show."""
    if named.get("cache_implementation") == "paged":
        raise Unservable("cache_implementation='paged' is Transformers' own cache")
    if _setting(model, named, "assistant_early_exit") is not None:
        raise Unservable(
            "`assistant_early_exit` skips layers that pagedkv must fill; use an `assistant_model`"
        )
    mask = named.get("decoder_" * model.config.is_encoder_decoder + "attention_mask")
    is_chunked = _setting(model, named, "prefill_chunk_size") is not None
    if is_chunked and mask is not None and mask.ndim == 2 and mask[mask[:, -1] == 0].any():
        raise right_padding()


def right_padding() -> Unservable:
    return Unservable(
        "`attention_mask` has right padding, so the next token would be predicted from padding; "
        "tokenize with padding_side='left'"
    )


class _Streamer:
    """Its reader may change the weights as soon as it has the text, before `generate` returns."""

    def __init__(self, streamer: Any, afterwards: ExitStack) -> None:
        self._streamer, self._afterwards = streamer, afterwards

    def put(self, value: Any) -> None:
        self._streamer.put(value)
        self._afterwards.close()  # What was put off has waited for the first token.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)


def replaced_arguments(generation: Generation, named: dict[str, Any]) -> dict[str, Any]:
    replaced: dict[str, Any] = {}
    afterwards, ids = generation.outlook.afterwards, named.get("input_ids")
    if afterwards is not None and named.get("streamer") is not None:
        replaced["streamer"] = _Streamer(named["streamer"], afterwards)
    if generation.is_assistant and ids is not None and named.get("attention_mask") is None:
        # The main model has no padding, but an assistant would guess some from any pad token that
        # has been generated, and so hide keys that it has already cached.
        replaced["attention_mask"] = torch.ones_like(ids)
    return replaced


@contextmanager
def generating(model: Any, named: dict[str, Any]) -> Iterator[Generation]:
    outer = _current.generation
    with ExitStack() as afterwards:
        outlook = Outlook(_setting(model, named, "max_new_tokens"), afterwards)
        if _setting(model, named, "prefill_chunk_size") is not None:
            outlook = Outlook(None, None)  # The first chunk says too little about the prompt.
        is_assistant = bool(_setting(model, named, "is_assistant"))
        uses_cache = _setting(model, named, "use_cache") is not False
        generation = Generation(model, outlook, is_assistant, uses_cache)
        generation.is_stock = outer is not None and outer.model is model and outer.is_stock
        _current.generation = generation
        try:
            yield generation
        finally:
            _current.generation = outer
