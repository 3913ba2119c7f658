"""Runs a model on caches made for the purpose, and compares what it predicts with each."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from pagedkv import InvalidArgument, Layer
from pagedkv.transformers._adapter import Adapter
from pagedkv.transformers._decoder import PagedDecoder
from pagedkv.transformers._engine import Engine, Observer, make_engine
from pagedkv.transformers._members import Members
from pagedkv.transformers._storage import with_formats

_CHUNK = 512  # Logits are held for no more tokens than this, however long the text is.


@dataclass(frozen=True)
class Loss:
    """What a cache's formats change in a model's predictions of each next token.

    Attributes:
        kl: The mean KL divergence from the predictions with a lossless cache, in nats.
        agreement: The share of the predictions whose top token is the same.
    """

    __module__ = "pagedkv.transformers"

    kl: float
    agreement: float


def compare(exact: Iterable[torch.Tensor], rounded: Iterable[torch.Tensor]) -> Loss:
    """Takes logits in chunks of [tokens, vocabulary]. NaN in `rounded` is an endless loss."""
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


class Trial:
    """Borrows an installed adapter. Its cache and its prefixes stay as they are."""

    def __init__(self, model: Any, adapter: Adapter) -> None:
        self._model, self._adapter = model, adapter
        self._decoder, self._engine = adapter.decoder.module, adapter.decoder.engine

    def lossless(self, format: str) -> list[Layer]:
        return [with_formats(layer, format, format) for layer in self._engine.layers]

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
        engine = self._engine_with(layers, observer)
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
                    use_cache=True,
                    return_dict=True,
                )
            finally:
                self._adapter.decoder = usual
            cache = output.cache
            if getattr(cache, "owner", None) is not paged:
                raise InvalidArgument("the model's call was left to stock Transformers")
            yield output.logits[0, -last:]

    def _engine_with(self, layers: list[Layer], observer: Observer | None) -> Engine:
        usual = self._engine
        engine = make_engine(self._decoder, usual.layout, layers)
        # Keys that are out of range are part of what is measured, and no error.
        return replace(
            engine, window=usual.window, sinks=usual.sinks, ranges=None, observer=observer
        )
