"""Decides which layers pagedkv serves, before their caches exist, and says so in vLLM's log."""

import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backend import AttentionType

import pagedkv
from _pagedkv_vllm import LOGGER
from _pagedkv_vllm.formats import format_of

ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)

# Subclasses do not count: their layers write to the cache themselves, or have a mask of their own.
_KNOWN_SPECS = (
    specs.FullAttentionSpec,
    specs.SlidingWindowSpec,
    specs.ChunkedLocalAttentionSpec,
    specs.CrossAttentionSpec,
)
# The first only holds other connectors. The second reads a cache that no attention layer uses.
_HARMLESS_CONNECTORS = ("MultiConnector", "ExampleHiddenStatesConnector")


def _connectors(name: str | None, options: Mapping[str, Any]) -> Iterator[str]:
    if name:
        yield name
    if name == "MultiConnector":
        for child in options.get("connectors", ()):
            yield from _connectors(
                child.get("kv_connector"), child.get("kv_connector_extra_config", {})
            )


def check_connectors(config: Any) -> None:
    """Refuses connectors, which index blocks by token, or keep them beyond this process."""
    if (transfer := config.kv_transfer_config) is None:
        return
    names = _connectors(transfer.kv_connector, transfer.kv_connector_extra_config)
    if refused := [name for name in names if name not in _HARMLESS_CONNECTORS]:
        raise pagedkv.InvalidArgument(
            f"pagedkv: the KV connector {', '.join(refused)} would misread pagedkv's blocks, whose "
            "layout is private to one CPU and release; remove the connector, or unset PAGEDKV_VLLM"
        )


def owner_of(layer: Any, layers: Mapping[str, Any]) -> Any:
    """The layer that writes the keys and values that `layer` reads."""
    while layer.kv_sharing_target_layer_name is not None:
        layer = layers[layer.kv_sharing_target_layer_name]
    return layer


def _reason_to_decline(owner: Any, config: Any) -> str | None:
    if owner.attn_type in ENCODERS:
        return None
    if owner.use_mm_prefix:
        return "image tokens that see one another; --language-model-only lifts this"
    spec = owner.get_kv_cache_spec(config)
    if type(spec) not in _KNOWN_SPECS:
        return f"a cache of the kind {type(spec).__name__}"
    if spec.tokens_per_state != 1:
        return "a cache that pools its tokens"
    return None


def _abridged(names: list[str]) -> str:
    """Writes a.0.b, a.1.b, a.2.b and a.5.b as a.{0-2,5}.b."""
    numbers = defaultdict(list)
    unnumbered = []
    for name in names:
        if match := re.fullmatch(r"(.*\.)(\d+)(\..*)", name):
            numbers[match[1], match[3]].append(int(match[2]))
        else:
            unnumbered.append(name)
    parts = []
    for (head, tail), indexes in numbers.items():
        runs = []
        for _, pairs in itertools.groupby(enumerate(sorted(indexes)), lambda p: p[1] - p[0]):
            run = [index for _, index in pairs]
            runs.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
        parts.append(f"{head}{{{','.join(runs)}}}{tail}")
    return ", ".join(parts + unnumbered)


def _listed(groups: Mapping[str, list[str]]) -> str:
    return ", ".join(f"{_abridged(names)} ({note})" for note, names in groups.items())


def choose_layers(layers: Mapping[str, Any], config: Any) -> set[str]:
    """The names of those of vLLM's `Attention` layers that pagedkv serves. Logs one line."""
    served: dict[str, list[str]] = defaultdict(list)
    declined: dict[str, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        owner = owner_of(layer, layers)  # Layers that share blocks must agree on their layout.
        if (reason := _reason_to_decline(owner, config)) is None:
            served["no cache" if owner.attn_type in ENCODERS else format_of(owner)].append(name)
        elif owner.kv_cache_dtype == "auto" or format_of(owner).startswith("float8"):
            declined[reason].append(name)
        else:
            raise pagedkv.InvalidArgument(
                f"pagedkv: --kv-cache-dtype is {owner.kv_cache_dtype}, which vLLM's own kernel "
                f"lacks, but {name} stays with that kernel ({reason}); pass auto"
            )
    chosen = {name for names in served.values() for name in names}
    line = f"pagedkv {pagedkv.__version__} is active for {len(chosen)} of {len(layers)} layers"
    line += f": {_listed(served)}." if served else "."
    if declined:
        line += f" vLLM's own kernel keeps {_listed(declined)}."
    logging.getLogger(LOGGER).log(logging.WARNING if declined else logging.INFO, line)
    return chosen
