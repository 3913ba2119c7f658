"""How each of a model's attention layers is stored."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pagedkv import InvalidArgument, Layer, Rope, ops
from pagedkv.transformers._layout import Layout

#: The formats whose keys take a `key_center` and a `key_spread`.
COMPRESSED = ("int8", "int4", "float8_e4m3", "float8_e5m2")
_SCALED = {"key_scale": "format", "value_scale": "value_format"}


def make_layers(layout: Layout, ropes: list[Rope | None] | None, **storage: Any) -> list[Layer]:
    """`format` and `value_format` may be lists. Scales go to the layers whose format takes them."""
    count = len(layout.attention_calls)
    formats = _for_each_layer("format", storage["format"], count)
    value_formats = _for_each_layer("value_format", storage.get("value_format"), count)
    layers = [
        call.layer(rope, format=keys, value_format=keys if values is None else values)
        for call, rope, keys, values in zip(
            layout.attention_calls, ropes or [None] * count, formats, value_formats, strict=True
        )
    ]
    for name, side in _SCALED.items():
        takers = [i for i, layer in enumerate(layers) if getattr(layer, side).startswith("float8")]
        scale: dict[str, Any] = {name: storage.get(name)}
        for index in takers or range(count):  # Without takers, the cache will refuse the scale.
            layers[index] = replace(layers[index], **scale)
    return layers


def _for_each_layer(name: str, given: Any, count: int) -> list[Any]:
    if not isinstance(given, list | tuple):
        given = [given] * count
    elif len(given) != count:
        raise InvalidArgument(
            f"{name} is a list of {len(given)}, but the model has {count} attention layers; "
            "give one format for each, or a single one for all"
        )
    return ["float8_e4m3" if str(each).endswith("float8_e4m3fn") else each for each in given]


def owner_of(layers: list[Layer], index: int) -> int:
    """The layer that stores the keys that this one reads."""
    while (shared := layers[index].shares) is not None:
        index = shared
    return index


def with_formats(layer: Layer, keys: str, values: str | None = None) -> Layer:
    """Without `values`, those stay as they are. What the new formats do not take is left out."""
    changes: dict[str, Any] = {"format": keys, "key_scale": None}
    if values is not None or layer.latent:
        changes |= {"value_format": keys if layer.latent else values, "value_scale": None}
    if keys not in COMPRESSED:
        changes |= {"key_center": None, "key_spread": None}
    return replace(layer, **changes)


def with_key_formats(layers: list[Layer], formats: dict[int, str]) -> list[Layer]:
    """`formats` names layers that store keys. Those that share them follow."""
    changed = (formats.get(owner_of(layers, index)) for index in range(len(layers)))
    pairs = zip(layers, changed, strict=True)
    return [layer if format is None else with_formats(layer, format) for layer, format in pairs]


def bits_per_value(layers: Collection[Layer]) -> float:
    """On average, with the scales and zero points."""
    size = values = 0
    for layer in layers:
        if layer.shares is None:
            size += ops.packed_bytes(replace(layer, rope=None), 1)
            own_values = 0 if layer.latent else layer.value_dim or layer.head_dim
            values += layer.kv_heads * (layer.head_dim + own_values)
    return 8 * size / values
