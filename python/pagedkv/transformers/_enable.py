"""`enable`: checks a model, makes its cache and installs the adapter."""

import inspect
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

import torch
from transformers import PreTrainedModel

from pagedkv import Cache, InvalidArgument
from pagedkv.transformers._adapter import REFUSAL, Adapter
from pagedkv.transformers._decoder import PagedDecoder
from pagedkv.transformers._engine import make_engine
from pagedkv.transformers._features import FeatureCache
from pagedkv.transformers._formats import checked_layers, needs_measuring
from pagedkv.transformers._identity import model_id
from pagedkv.transformers._inspection import checked_decoder, inspected, naming
from pagedkv.transformers._layout import FORMATS, Layout, vocabulary_size
from pagedkv.transformers._members import Members
from pagedkv.transformers._rotary import has_rotary_embedding
from pagedkv.transformers._scopes import Scopes
from pagedkv.transformers._storage import make_layers
from pagedkv.transformers._trial import Loss, Trial, compare, evaluating, run_trial
from pagedkv.transformers._weight_watch import WeightWatch

_STORAGE_OPTIONS = ("value_format", "key_scale", "value_scale")
_CACHE_OPTIONS = set(inspect.signature(Cache).parameters) - {"layers", "states", "memory", "device"}
_DEFAULT_SINKS = 4
# With `window`, Transformers gives no notice that tokens are drafts, so some can always be undone.
_ENDLESS_REWIND = 64
_FEATURE_SHARE = 4  # What towers have computed takes up to `memory` over this, on top of it.


class Handle:
    """Controls a model that runs on pagedkv. `enable` returns it.

    Any thread may use it. As a context manager, it calls `disable` at the end of the block.
    """

    __module__ = "pagedkv.transformers"

    def __init__(self, model: Any, adapter: Adapter) -> None:
        self._model, self._adapter, self._cache = model, adapter, adapter.decoder.engine.cache

    def __repr__(self) -> str:
        state = "enabled" if self._adapter.installed else "disabled"
        return f"<pagedkv.transformers.Handle, {state}, with {self._cache!r}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.disable()

    @property
    def cache(self) -> Cache:
        """The cache that holds the model's keys, values and recurrent states."""
        return self._cache

    def check(self, input_ids: Any) -> Loss:
        """Measures how much the cache's formats change the model's predictions on a text.

        It runs the text twice in float32, on caches of its own: one in those formats and one
        lossless. No call of the model may be under way.

        Args:
            input_ids: The token ids, as [tokens] or as [texts, tokens] without padding.

        Raises:
            InvalidArgument: For bad ids, for a model with an encoder, or once the model is
                disabled.
        """
        if not self._adapter.installed:
            raise InvalidArgument("check: the handle is disabled; call enable() again")
        if self._model.config.is_encoder_decoder:
            raise InvalidArgument(
                "check: the model has an encoder, so a text alone is no input for it; compare its "
                "outputs with those in the default format"
            )
        texts = _checked_ids(input_ids, self._adapter.decoder.module)
        layers = self._adapter.decoder.engine.layers

        def measure(trial: Trial) -> Loss:
            return compare(
                (chunk for ids in texts for chunk in trial.logits(trial.lossless, ids)),
                (chunk for ids in texts for chunk in trial.logits(layers, ids)),
            )

        return run_trial(self._model, self._adapter, measure)

    def disable(self) -> None:
        """Restores the model and gives back the memory kept for reuse. Calling it twice is fine.

        No call of the model may be under way. A GPU gets its memory back once this handle and the
        caches that the model has returned are dropped.
        """
        self._adapter.uninstall()
        self._cache.flush()
        self._cache.drop_cached()


def enable(
    model: torch.nn.Module,
    *,
    format: str | Sequence[str] | None = None,
    memory: int | str | None = None,
    window: int | None = None,
    sinks: int | None = None,
    reuse: bool = True,
    keep_hidden: bool = False,
    frozen: bool = False,
    calibrate: bool | None = None,
    **options: Any,
) -> Handle:
    """Makes plain `model.generate(...)` run on pagedkv. It replaces an earlier `enable`.

    No call of the model may be under way. Afterwards, any threads may call it at once. A call that
    pagedkv cannot serve runs as it would have, with one warning.

    Args:
        model: A Transformers model on the CPU or on one GPU, or a wrapper around one.
        format: The format in which keys and values are stored; see `pagedkv.Layer`. The default is
            the model's dtype, which loses nothing. A list gives one for each attention layer.
        memory: The cache's budget, in bytes or as text such as "4GiB". The default is a quarter of
            the memory that the process may use, touched only as it is needed. On a GPU it is half
            of what is free there, reserved at once.
        window: Turns on endless generation. Each token then sees at most this many tokens, which
            get the positions 0, 1, 2, ...
        sinks: How many tokens of the `window` are the first ones of the text. The default is 4.
        reuse: Whether later calls reuse the prefixes of earlier ones.
        keep_hidden: Also keeps each token's last hidden state, so that a call that reads every
            logit reuses its prefix too.
        frozen: Promises that the weights will not change, so that calls need not check them.
        calibrate: Whether int8, int4 and FP8 keys get a `key_center` and a `key_spread`, measured
            on sample tokens. By default they do only if the formats would otherwise change the
            model's predictions much. If the change stays large, a few layers get keys in a wider
            format, and if that does not help there is a warning. False turns all of this off.
        **options: `value_format`, which may be a list too, `key_scale` and `value_scale` go to each
            `pagedkv.Layer`. The rest, such as `page_size` and `threads`, go to `pagedkv.Cache`.
            With `stores`, the default `model_id` is a digest of the weights, the adapters and the
            configuration.

    Returns:
        A handle with the `cache`, which can also `disable` the model again.

    Raises:
        InvalidArgument: For a model or an option that cannot be served exactly. The model is
            left as it was.
    """
    sinks = _checked_sinks(window, sinks)
    if not isinstance(calibrate, bool | None):
        raise InvalidArgument(f"calibrate is {calibrate!r:.60}; pass True, False or None")
    if "device" in options:
        raise InvalidArgument("the cache follows the model's device; leave `device` out")
    known = sorted(_CACHE_OPTIONS.union(_STORAGE_OPTIONS))
    if unknown := sorted(options.keys() - known):
        raise InvalidArgument(f"enable has no option `{unknown[0]}`; it passes on {known}")
    has_stores = bool(options.get("stores"))
    for name, is_given in ("stores", has_stores), ("keep_hidden", keep_hidden):
        if is_given and not reuse:
            raise InvalidArgument(f"reuse=False would leave `{name}` unused; give one or the other")
    root = _language_model(model)
    earlier = Adapter.of(root)
    if earlier is not None:
        earlier.uninstall()
    try:
        with naming(root), evaluating(root):
            decoder = checked_decoder(root, window)
            layout, ropes = inspected(root, decoder, window)
            if root.config.is_encoder_decoder:
                _warn_of_unused_stores(root, has_stores)
                reuse = keep_hidden = has_stores = False
                options.pop("stores", None)
            if has_stores and options.get("model_id") is None:
                options["model_id"] = model_id(decoder)
        storage = {name: options.pop(name) for name in _STORAGE_OPTIONS if name in options}
        storage["format"] = FORMATS[decoder.dtype] if format is None else format
        layers = make_layers(layout, ropes, **storage)
        slide: dict[str, Any] = {"window": window, "sinks": sinks}
        is_measured = needs_measuring(decoder, layers, calibrate)
        if is_measured:
            may_widen = not isinstance(format, list | tuple)
            layers = checked_layers(root, decoder, layout, layers, calibrate, may_widen, **slide)
        if window is not None and not layout.forgets:
            options.setdefault("rewind", _ENDLESS_REWIND)
        engine = make_engine(
            decoder, layout, layers, memory=memory, keep_hidden=keep_hidden, **options
        )
        members = Members(decoder)
        scopes = Scopes(members, frozen=frozen, has_stores=has_stores) if reuse else None
        paged = PagedDecoder(members, replace(engine, **slide), scopes)
        paged.on_request = WeightWatch(members).check if is_measured else None
        adapter = Adapter(
            root, paged, None if window is None else REFUSAL + "stock has no `window`"
        )
        if reuse:
            budget = engine.cache.stats().free_bytes // _FEATURE_SHARE
            adapter.features = FeatureCache(root, decoder, budget=budget, frozen=frozen)
            engine.cache._on_drop = adapter.features.results.clear
        _warn_of_cut_keys(root, layout)
    except BaseException:
        if earlier is not None:
            earlier.install()
        raise
    adapter.install()
    return Handle(root, adapter)


def _checked_sinks(window: int | None, sinks: int | None) -> int:
    if window is None:
        if sinks is not None:
            raise InvalidArgument(f"sinks={sinks!r} needs a `window`; give both or neither")
        return 0
    sinks = _DEFAULT_SINKS if sinks is None else sinks
    if type(window) is not int or type(sinks) is not int or not 0 <= sinks < window:
        raise InvalidArgument(
            f"window={window!r} with sinks={sinks!r}: give integers with 0 <= sinks < window"
        )
    return sinks


def _checked_ids(given: Any, decoder: Any) -> torch.Tensor:
    ids = None
    with suppress(TypeError, ValueError, RuntimeError, KeyError):
        ids = torch.as_tensor(given)
    if ids is None or ids.ndim not in (1, 2) or not ids.numel() or ids.is_floating_point():
        raise InvalidArgument(
            f"check: input_ids is {given!r:.60}; pass token ids as [tokens] or [texts, tokens]"
        )
    ids, vocabulary = ids.long().reshape(-1, ids.shape[-1]), vocabulary_size(decoder)
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise InvalidArgument(
            f"check: input_ids holds {int(outside[0])}; each must be from 0 to {vocabulary - 1}"
        )
    most = getattr(decoder.config, "max_position_embeddings", None)
    if most and ids.shape[1] > most and not has_rotary_embedding(decoder):
        raise InvalidArgument(
            f"check: input_ids has {ids.shape[1]} tokens, but the model has positions for {most}; "
            "pass them as several shorter texts"
        )
    return ids


def _language_model(model: Any) -> Any:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    root = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if root is None or not root.can_generate():
        raise InvalidArgument(
            f"`model` is a {type(model).__name__}, which is not a Transformers model that "
            "generates; load it with a class such as AutoModelForCausalLM"
        )
    return root


def _warn_of_unused_stores(model: Any, has_stores: bool) -> None:
    if has_stores:
        warnings.warn(
            f"pagedkv leaves `stores` unused: {type(model).__name__} has an encoder, so each of "
            "its inputs has prefixes of its own, and they are not kept",
            stacklevel=3,
        )


def _warn_of_cut_keys(model: Any, layout: Layout) -> None:
    if layout.cut_window is not None:
        warnings.warn(
            f"{type(model).__name__} has sliding_window={layout.cut_window} in its config, but its "
            "attention mask has no such window. Stock's generate() drops the older keys from its "
            "cache all the same. pagedkv keeps them, as a pass without a cache does, so longer "
            "texts will differ from stock's",
            stacklevel=3,
        )
