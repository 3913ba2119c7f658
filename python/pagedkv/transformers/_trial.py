"""Runs a model on caches made for the purpose, and compares what it predicts with each."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from pagedkv import InvalidArgument, Layer
from pagedkv.transformers._adapter import Adapter
from pagedkv.transformers._adoption import paged_part
from pagedkv.transformers._decoder import PagedDecoder
from pagedkv.transformers._engine import Engine, Observer, make_engine
from pagedkv.transformers._layout import FORMATS, Layout
from pagedkv.transformers._members import Members
from pagedkv.transformers._probe import probe
from pagedkv.transformers._storage import with_formats
from pagedkv.transformers._widening import Widening, can_widen, eager

Result = TypeVar("Result")

_CHUNK = 512  # Logits are held for no more tokens than this, however long the text is.


@dataclass(frozen=True)
class Loss:
    """How much a cache's formats change a model's predictions. `Handle.check` returns it.

    Attributes:
        kl: The mean KL divergence from the predictions with a lossless cache, in nats.
        agreement: The share of the predictions whose top token is the same.
    """

    __module__ = "pagedkv.transformers"

    kl: float
    agreement: float


def compare(exact: Iterable[torch.Tensor], rounded: Iterable[torch.Tensor]) -> Loss:
    """Takes logits in chunks of [tokens, vocabulary]. NaN in `rounded` is an infinite loss."""
    divergence = agreed = count = 0.0
    for want, got in zip(exact, rounded, strict=True):
        if want.isnan().any():
            raise InvalidArgument("the model's logits are NaN even with a lossless cache")
        agreed += int((want.argmax(-1) == got.argmax(-1)).sum())
        p, q = want.float().log_softmax(-1), got.float().log_softmax(-1)
        # A head may forbid a token with minus infinity.
        divergence += float((p.exp() * (p - q)).masked_fill_(p == -math.inf, 0).sum())
        count += len(want)
    return Loss(math.inf if math.isnan(divergence) else max(divergence, 0) / count, agreed / count)


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module in training:
            module.training = True


def trial_engine(decoder: Any, layout: Layout, layers: list[Layer], tokens: int) -> Engine:
    """Its cache has ample room for one text and no more, since a GPU reserves all of it at once."""
    token_bytes = sum(
        4 * each.kv_heads * (each.head_dim + (each.value_dim or 0)) for each in layers
    )
    state_bytes = sum(state.nbytes for state in layout.states.values())
    memory = (tokens + 2 * _CHUNK) * token_bytes + 16 * state_bytes + (64 << 20)
    return make_engine(decoder, layout, layers, memory=memory)


class Trial:
    """Borrows an installed adapter, whose cache stays as it is. `run_trial` makes it."""

    def __init__(self, model: Any, adapter: Adapter) -> None:
        self._model, self._adapter = model, adapter
        self._decoder, self._engine = adapter.decoder.module, adapter.decoder.engine
        # Recurrent states must have the type that the trial computes in.
        self._layout = probe(self._decoder) if self._engine.layout.states else self._engine.layout
        self.lossless = [with_formats(layer, "float32", "float32") for layer in self._engine.layers]

    def logits(
        self,
        layers: list[Layer],
        ids: torch.Tensor,
        *,
        positions: torch.Tensor | None = None,
        last: int = 0,
        observer: Observer | None = None,
    ) -> Iterator[torch.Tensor]:
        """Those of one text, chunk by chunk. With `last`, only so many of each chunk."""
        engine = self._engine_with(layers, len(ids), observer)
        paged = PagedDecoder(Members(self._decoder), engine, None)
        ids, cache = ids[None].to(self._decoder.device), None
        positions = (torch.arange(ids.shape[1]) if positions is None else positions).to(ids.device)
        for start in range(0, ids.shape[1], _CHUNK):
            stop = start + _CHUNK
            usual, self._adapter.decoder = self._adapter.decoder, paged
            try:
                output = self._model(
                    input_ids=ids[:, start:stop],
                    attention_mask=torch.ones_like(ids[:, :stop]),
                    position_ids=positions[None, start:stop],
                    cache=cache,
                    logits_to_keep=last,
                    output_attentions=False,
                    use_cache=True,
                    return_dict=True,
                )
            finally:
                self._adapter.decoder = usual
            cache = output.cache
            if getattr(paged_part(cache), "owner", None) is not paged:
                raise InvalidArgument("the model's call was left to stock Transformers")
            yield output.logits[0, -last:]

    def _engine_with(self, layers: list[Layer], tokens: int, observer: Observer | None) -> Engine:
        usual = self._engine
        engine = trial_engine(
            self._decoder, self._layout, list(map(self._as_exact, layers)), tokens
        )
        # Keys that are out of range are part of what is measured, and no error.
        return replace(
            engine, window=usual.window, sinks=usual.sinks, ranges=None, observer=observer
        )

    def _as_exact(self, layer: Layer) -> Layer:
        """A format that holds the model's own type loses nothing, even if the trial is wider."""
        dtype = FORMATS[self._decoder.dtype]
        exact = (dtype, "float16") if dtype == "bfloat16" else (dtype,)
        names = [name for name in ("format", "value_format") if getattr(layer, name) in exact]
        changes: dict[str, Any] = dict.fromkeys(names, "float32")
        return replace(layer, **changes) if changes else layer


def run_trial(model: Any, adapter: Adapter, work: Callable[[Trial], Result]) -> Result:
    """Computes in float32 if the model can. In 16 bits, any change to a key also changes how all
    later sums round, and that can move the logits more than the format does.
    """
    decoder = adapter.decoder.module
    with evaluating(model), torch.autocast(decoder.device.type, enabled=False):
        if decoder.dtype != torch.float32 and can_widen(decoder):
            # Some kernels take only 16 bits, and a GPU may have no room for a widened weight.
            refusals = RuntimeError, AssertionError, TypeError, ValueError
            with suppress(*refusals), eager(decoder.config), Widening(thins=False):
                return work(Trial(model, adapter))
        return work(Trial(model, adapter))
