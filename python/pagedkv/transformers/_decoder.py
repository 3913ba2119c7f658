"""Serves a call of the decoder: checks it, finds its scope, and runs it as a request."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache
from transformers.utils.generic import is_flash_attention_requested

from pagedkv.transformers._adoption import adopting
from pagedkv.transformers._arguments import DecoderArguments, option
from pagedkv.transformers._batch import Batch
from pagedkv.transformers._cache import PagedCache, Row
from pagedkv.transformers._cross_cache import PagedEncoderDecoderCache
from pagedkv.transformers._device import device_of
from pagedkv.transformers._dispatch import Call, routed, serving
from pagedkv.transformers._engine import Engine
from pagedkv.transformers._errors import ModelChanged, Unservable
from pagedkv.transformers._generation import Generation, right_padding
from pagedkv.transformers._hooks import HookGuard, has_per_row_adapters
from pagedkv.transformers._masks import CausalMask, OtherMask
from pagedkv.transformers._members import Members
from pagedkv.transformers._outputs import Reads
from pagedkv.transformers._patch import parameters_of
from pagedkv.transformers._request import Request
from pagedkv.transformers._scopes import FixedScopes, Scope
from pagedkv.transformers._training import without_noise


def _in_inference_mode(forward: Callable[..., Any], **inputs: Any) -> Any:
    """It makes each of torch's calls cheaper. Autograd refuses its tensors, so none may get out."""
    with torch._C._InferenceMode(True):
        output = forward(**inputs)
    output.last_hidden_state = output.last_hidden_state.clone()
    return output


class PagedDecoder:
    """Without `scopes`, nothing is reused."""

    def __init__(self, members: Members, engine: Engine, scopes: FixedScopes | None) -> None:
        self.module, self.engine, self.scopes = members.decoder, engine, scopes
        self.on_tokens: Callable[[int, int], None] | None = None  # Gets those computed and reused.
        self.on_request: Callable[[Members], None] | None = None
        self._members = members
        self._has_warned_of_gaps = False
        self._stock = self.module.forward
        self._parameters = frozenset(parameters_of(self.module, "forward"))
        self._dtype, self._device = self.module.dtype, self.module.device
        # A store may hold what a process with a wider window computed.
        self._variant = f"/{engine.window}/{engine.sinks}" + "/by column" * engine.layout.by_column

    def check_model(self) -> None:
        """Comes before each new request."""
        if not self._members.are_current():
            self._members = Members(self.module)
        dtype, device = self.module.dtype, device_of(self._members.parameters)
        if (dtype, device) != (self._dtype, self._device):
            raise ModelChanged(
                f"the model moved from {self._dtype} on {self._device} to {dtype} on {device}"
            )
        if is_flash_attention_requested(self.module.config):
            raise ModelChanged("the model was set to FlashAttention")
        if has_per_row_adapters(self._members):
            raise Unservable("its adapters differ by row or by token, as with `adapter_names`")
        if self.on_request is not None:
            self.on_request(self._members)

    def run(
        self,
        named: dict[str, Any],
        forward: Callable[..., Any],
        call: Call,
        generation: Generation | None,
    ) -> Any:
        config, layout = self.module.config, self.engine.layout
        arguments = DecoderArguments.of(named, self._parameters, config, bool(layout.cross_layers))
        all_layers = bool(arguments.options["output_hidden_states"])
        mask = made = named.get("attention_mask")
        if isinstance(made, dict | CausalMask | OtherMask):  # A multimodal wrapper has made them.
            mask = call.attention_mask
        # Else a compiler or someone's wrapper is in between.
        is_direct = getattr(forward, "func", None) is type(self.module).forward
        forward = functools.partial(forward, **arguments.options)
        given, encoded = named.get("cache"), arguments.encoded
        with adopting(given, self, layout.layer_count) as cache:
            cache.settle()
            batch = Batch(arguments.inputs, mask, cache, layout)
            if made is not mask:
                batch.read_masks(made, layout.masks)
            is_count = isinstance(call.logits_to_keep, int)
            count = int(call.logits_to_keep) if is_count else 0
            if count == 1 and batch.has_right_padding:
                raise right_padding()
            if generation is not None and count > 1 and batch.has_span_in_last(count - 1):
                raise Unservable("its drafts and its prompt see each other, so none can be undone")
            self._check_gaps(batch)
            if all_layers or self.module._forward_hooks:  # A hook may read any column.
                reads = Reads.of(0, batch, full_width=True)
            else:
                reads = Reads.of(call.logits_to_keep, batch, call.head_reads_all)
            if not cache.columns:
                cache.is_assistants = generation is not None and generation.is_assistant
                forward = without_noise(forward, self._members)
            elif is_direct and not all_layers and self._is_unwatched(generation):
                forward = functools.partial(_in_inference_mode, forward)
            inner = all_layers or bool(self.engine.hidden and HookGuard(self._members).keys())
            request = Request(self.engine, cache, batch, reads, forward, inner, encoded)
            scope = None  # After an encoder, the tokens are few and each input has its own.
            if encoded is None:
                scope = self._scope(cache, request, self._variant + arguments.variant, generation)
            last, *others = request.run(scope, drafted=min(count or batch.width, batch.width))
        if self.on_tokens is not None:
            self.on_tokens(request.computed, sum(map(len, batch.real)) - request.computed)
        if not isinstance(given, EncoderDecoderCache):
            given = cache if encoded is None else PagedEncoderDecoderCache(cache)
        output = layout.output_type(
            last_hidden_state=last, cache=given, hidden_states=tuple(others) or None
        )
        return output if option(named, config, "return_dict", default=True) else output.to_tuple()

    def _check_gaps(self, batch: Batch) -> None:
        layout, mask = self.engine.layout, batch.mask
        if mask is None or self._has_warned_of_gaps or not layout.forgets:
            return
        is_past_window = any(each.reach and each.reach < mask.shape[1] for each in layout.masks)
        if (layout.states or is_past_window) and batch.has_gaps:
            self._has_warned_of_gaps = True
            warnings.warn(
                "pagedkv skips the padding between a row's tokens. Stock Transformers counts it "
                "towards a window or a chunk, and runs it through recurrent layers, so its "
                "results differ",
                stacklevel=1,
            )

    def _is_unwatched(self, generation: Generation | None) -> bool:
        """A logits processor may well add a hook, but within `generate` no module is replaced."""
        is_stock_code = generation is not None and generation.runs_only_stock_code
        if not is_stock_code:
            is_stock_code = self._members.run_only_stock_code()
            if generation is not None:
                generation.runs_only_stock_code = is_stock_code
        return is_stock_code and not self._members.have_hooks()

    def _scope(
        self, cache: PagedCache, request: Request, variant: str, generation: Generation | None
    ) -> Scope | None:
        if self.scopes is None:
            return None
        if cache.columns:
            holds = cache.scope is not None and self.scopes.holds(cache.scope, variant)
            return cache.scope if holds else None
        outlook = None if generation is None else generation.outlook
        return self.scopes.open(self._members, request.segments, variant, outlook)

    @torch.no_grad()
    def recompute(self, history: list[tuple[int, int]], scope: Scope | None) -> list[Row]:
        config = self.module.config
        cache = PagedCache(self, self.engine.layout.layer_count)
        ids, positions = torch.tensor(history, device=self._device).T[:, None]
        batch = Batch(
            {"input_ids": ids, "position_ids": positions}, None, cache, self.engine.layout
        )
        if self.scopes is None or (scope and not self.scopes.holds(scope, self._variant)):
            scope = None
        forward = functools.partial(self._stock, use_cache=True, return_dict=True)
        reads = Reads.of(1, batch, full_width=False)
        with routed(config), serving(Call(self)):
            Request(self.engine, cache, batch, reads, forward).run(scope)
        return cache.rows
