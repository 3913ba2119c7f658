"""Turns the empty caches that Transformers makes into ones that pagedkv holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from pagedkv import InvalidArgument
from pagedkv.transformers._cache import Owner, PagedCache
from pagedkv.transformers._cross_cache import PagedEncoderDecoderCache
from pagedkv.transformers._errors import Unservable


def paged_part(cache: Any) -> PagedCache | None:
    """None if pagedkv does not hold this cache."""
    own = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
    return own if isinstance(own, PagedCache) else None


def check_adoptable(cache: Any, owner: Owner) -> None:
    if (paged := paged_part(cache)) is not None:
        if paged.owner is not owner:
            raise InvalidArgument(
                "`cache` was made by another model or an earlier enable(); leave it out"
            )
    elif cache is None:
        return
    elif type(cache) is EncoderDecoderCache:
        check_adoptable(cache.self_attention_cache, owner)
        check_adoptable(cache.cross_attention_cache, owner)
    elif type(cache) is not DynamicCache or cache.offloading:
        kind = type(cache).__name__ + " with offloading" * getattr(cache, "offloading", False)
        raise Unservable(f"its cache is a {kind}, from `cache` or `cache_implementation`")
    elif any(map(_is_filled, cache.layers)):
        raise Unservable(
            "its cache was filled without pagedkv, as by prefix tuning or a call with gradients"
        )


def _is_filled(layer: Any) -> bool:
    if hasattr(layer, "get_seq_length") and layer.get_seq_length():
        return True
    return any(getattr(layer, "has_previous_state", {}).values())


@contextmanager
def adopting(cache: Any, owner: Owner, layer_count: int) -> Iterator[PagedCache]:
    """Converts an empty cache in place, since its maker goes on using that object.

    An exception turns it back, so that stock Transformers can still fill it.
    """
    check_adoptable(cache, owner)
    if (paged := paged_part(cache)) is not None or cache is None:
        yield PagedCache(owner, layer_count) if paged is None else paged
        return
    is_pair = isinstance(cache, EncoderDecoderCache)
    own = cache.self_attention_cache if is_pair else cache
    recording = any(getattr(layer, "record_past", False) for layer in own.layers)
    before = dict(vars(own))
    own.__class__ = PagedCache
    PagedCache.__init__(own, owner, layer_count)
    own.recording = recording
    try:
        yield own
    except BaseException:
        own.__class__, own.__dict__ = DynamicCache, before
        raise
    if is_pair:
        cache.__class__ = PagedEncoderDecoderCache
        PagedEncoderDecoderCache.__init__(cache, own)


def give_back(cache: Any, config: Any) -> None:
    """Makes a cache that holds nothing a stock one again."""
    stock: Any = DynamicCache(config=config)
    if isinstance(cache, EncoderDecoderCache):
        give_back(cache.self_attention_cache, config)
        stock = EncoderDecoderCache(cache.self_attention_cache, stock)
    cache.__class__, cache.__dict__ = type(stock), vars(stock)
