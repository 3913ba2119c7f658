"""Takes over a model's calls, and sends each to pagedkv or to stock Transformers."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import Cache

import pagedkv
from pagedkv.transformers._adoption import check_adoptable, give_back, paged_part
from pagedkv.transformers._arguments import option
from pagedkv.transformers._compile import has_derivatives, needs_one_graph
from pagedkv.transformers._decoder import PagedDecoder
from pagedkv.transformers._dispatch import Call, current, misuse_in, routed, serving
from pagedkv.transformers._errors import ModelChanged, Unservable
from pagedkv.transformers._features import FeatureCache
from pagedkv.transformers._generation import (
    check_settings,
    generating,
    generation_of,
    replaced_arguments,
)
from pagedkv.transformers._hooks import drop_per_row_adapters
from pagedkv.transformers._patch import Invocation, Override, takes

_ONE_GRAPH = "it is traced as one graph, by `fullgraph=True`, torch.export or torch.jit.trace"
REFUSAL = "pagedkv cannot serve a call: {}. It cannot run as stock either, since "
_HELD = REFUSAL + "its `cache` is held by pagedkv; leave that out"

# By the id of the model, which an adapter keeps alive. The model's `forward` cannot tell: anyone
# may have wrapped that since.
_installed: "weakref.WeakValueDictionary[int, Adapter]" = weakref.WeakValueDictionary()


class Adapter:
    """The model's `forward` notes which outputs are read; the decoder's computes only those.

    Args:
        refusal: Makes a call that cannot be served an error. `{}` in it stands for the reason.
    """

    def __init__(self, model: Any, decoder: PagedDecoder, refusal: str | None = None) -> None:
        self.decoder = decoder
        # Enables the model anew, and so replaces this adapter.
        self.on_change: Callable[[], None] | None = None
        self.features: FeatureCache | None = None
        self._model, self._refusal = model, refusal
        self._config = decoder.module.config
        self._keeps_hidden = decoder.engine.hidden is not None
        self._has_encoder = bool(model.config.is_encoder_decoder)
        self._head_reads_all = not takes(model, "forward", "logits_to_keep")
        self._overrides: list[Override] = []
        self._warned: set[str] = set()
        self._stock_caches: weakref.WeakSet[Cache] = weakref.WeakSet()  # They had their warning.

    @staticmethod
    def of(model: Any) -> "Adapter | None":
        return _installed.get(id(model))

    @property
    def installed(self) -> bool:
        return bool(self._overrides)

    def install(self) -> None:
        model, decoder = self._model, self.decoder.module
        # generate() says which logits it reads only to a `forward` with this parameter.
        extra = "logits_to_keep"
        self._overrides = [
            Override(model, "forward", self._call_model, self._model_skips, extra),
            Override(decoder, "forward", self._call_decoder, self._decoder_skips, own_limit=True),
            Override(model, "generate", self._call_generate),
            *(() if self.features is None else self.features.overrides()),
        ]
        _installed[id(model)] = self

    def uninstall(self) -> None:
        if self.installed:
            del _installed[id(self._model)]
            while self._overrides:
                self._overrides.pop().remove()
            if self.decoder.scopes is not None:
                self.decoder.scopes.release()
            if self.features is not None:
                self.features.results.clear()

    def _model_skips(self, named: dict[str, Any]) -> bool:
        """True for training, which runs as it would without pagedkv, and for a whole graph."""
        if paged_part(named.get("cache")) is not None:
            return False
        if has_derivatives() or (named.get("labels") is not None and not self._keeps_hidden):
            return True
        return needs_one_graph() and _leave_graph_to_stock(id(self._model))

    def _decoder_skips(self, named: dict[str, Any]) -> bool:
        if needs_one_graph():
            return current.call is None or _leave_graph_to_stock(id(self._model))
        return current.call is None or current.call.owner is not self.decoder

    def _call_model(self, invocation: Invocation) -> Any:
        cache = invocation.named.get("cache")
        paged = paged_part(cache)
        if paged is not None and not (paged.columns or paged.recording):
            give_back(cache, self._config)  # It holds nothing, so stock could take it too.
            if self._model_skips(invocation.named):
                return invocation.proceed()
        is_paged = paged_part(cache) is not None
        try:
            if (call := self._served_call(invocation.named)) is not None:
                with routed(self._config), serving(call):
                    return self._noting_cache(invocation.proceed())
        except Unservable as obstacle:
            if isinstance(obstacle, ModelChanged) and self.on_change is not None and not is_paged:
                self.on_change()
                if (successor := Adapter.of(self._model)) is not None:
                    return successor._call_model(invocation)
            else:
                self._leave_to_stock(str(obstacle), is_paged)
        except pagedkv.Error:
            drop_per_row_adapters(self._model)
            raise
        except (AttributeError, TypeError) as error:  # Some inputs take paths that no trial did.
            if (reason := misuse_in(error)) is None:
                raise
            self._leave_to_stock(reason, is_paged)
        with serving(None):
            return self._noting_cache(invocation.proceed())

    def _noting_cache(self, output: Any) -> Any:
        cache = getattr(output, "cache", None)
        if isinstance(cache, Cache) and paged_part(cache) is None:
            self._stock_caches.add(cache)
        if (generation := generation_of(self._model)) is not None and cache is not None:
            generation.last_cache = cache
        return output

    def _served_call(self, named: dict[str, Any]) -> Call | None:
        """None for a call that is left to stock without a warning."""
        cache, mask = named.get("cache"), named.get("attention_mask")
        generation, paged = generation_of(self._model), paged_part(cache)
        if self._has_encoder:
            mask = named.get("decoder_attention_mask")
        if paged is not None:
            if has_derivatives():
                raise Unservable("gradients cannot flow through pages; use torch.no_grad()")
        elif self._is_stock(named) or (generation and generation.is_stock):
            return None
        elif "continuous_batching" in type(cache).__module__:
            raise Unservable("continuous batching has a paged cache of its own")
        elif not option(named, self._config, "use_cache", default=True):
            if generation is not None and generation.uses_cache:
                return None  # It is a call on the side, as when Whisper detects the language.
            raise Unservable("use_cache is False")
        check_adoptable(cache, self.decoder)
        if mask is not None and getattr(mask, "ndim", None) != 2:
            raise Unservable("`attention_mask` is a prepared mask, not one of [rows, columns]")
        if paged is None or not paged.columns:
            self.decoder.check_model()
        kept = named.get("logits_to_keep")
        if generation is None and self._head_reads_all:
            kept = 0  # The model ignores it, and so its caller gets every logit.
        elif (
            generation is not None
            and kept is None
            and not (self._keeps_hidden or self._has_encoder)
        ):
            self._check_signature()
        kept = kept if isinstance(kept, int | torch.Tensor) else 0
        # After an encoder's decoder comes only the head, which is spared the columns of a prompt.
        is_full_width = self._head_reads_all and not self._has_encoder
        return Call(self.decoder, mask, kept, is_full_width, self._has_encoder)

    def _is_stock(self, named: dict[str, Any]) -> bool:
        cache, mask = named.get("cache"), named.get("attention_mask")
        if isinstance(cache, Cache) and cache in self._stock_caches:
            return True
        if named.get("labels") is None:
            return False
        # A loss may include what stock predicts from padding.
        is_unpadded = mask is None or (torch.is_tensor(mask) and bool(mask.all()))
        return not (is_unpadded and option(named, self._config, "use_cache", default=True))

    def _check_signature(self) -> None:
        if not self._model._supports_logits_to_keep():
            self._warn(
                "pagedkv cannot reuse prefixes: a wrapper around the model's `forward` hides "
                "`logits_to_keep` from generate(); call enable() again"
            )

    def _call_decoder(self, invocation: Invocation) -> Any:
        assert current.call is not None
        generation = generation_of(self._model)
        return self.decoder.run(invocation.named, invocation.stock, current.call, generation)

    def _call_generate(self, invocation: Invocation) -> Any:
        named = invocation.named
        with generating(self._model, named) as generation:
            try:
                check_settings(self._model, named)
            except Unservable as obstacle:
                self._leave_to_stock(str(obstacle), paged_part(named.get("cache")) is not None)
                generation.is_stock = True
            output = invocation.proceed(**replaced_arguments(generation, named))
        if generation.is_assistant and getattr(output, "cache", None) is not None:
            # Whisper returns a copy, with which the next round of drafts could not be served.
            output.cache = generation.last_cache
        cache = paged_part(getattr(output, "cache", named.get("cache")))
        if cache is not None and not generation.is_assistant:
            cache.stop_recording()  # Transformers leaves it on, and all later tokens would be kept.
        return output

    def _leave_to_stock(self, reason: str, is_paged: bool = False) -> None:
        """Warns, or raises where stock would not do."""
        if self._refusal is None and not is_paged:
            self._warn(f"pagedkv leaves a call to stock Transformers: {reason}")
            return
        drop_per_row_adapters(self._model)
        raise pagedkv.InvalidArgument((self._refusal or _HELD).format(reason))

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=1)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _leave_graph_to_stock(model_id: int) -> bool:
    """A compiler runs this while it traces, and so the warning is no part of the graph."""
    _installed[model_id]._leave_to_stock(_ONE_GRAPH)
    return True
