"""vLLM's types of KV cache as pagedkv's formats, and the room that they take."""

import dataclasses
from typing import Any

from vllm.v1.kv_cache_interface import KVQuantMode

import pagedkv
from pagedkv import ops

# The values of --kv-cache-dtype. With "auto", the cache has the model's type.
FORMATS = {
    "float16": "float16",
    "bfloat16": "bfloat16",
    "fp8": "float8_e4m3",
    "fp8_e4m3": "float8_e4m3",
    "fp8_e5m2": "float8_e5m2",
    "int8_per_token_head": "int8",
    "int4_per_token_head": "int4",
}
# These keep a scale and a zero beside each row. The others take the room that vLLM expects.
INTEGER_FORMATS = {KVQuantMode.INT8_PER_TOKEN_HEAD: "int8", KVQuantMode.INT4_PER_TOKEN_HEAD: "int4"}


def format_of(layer: Any) -> str:
    """The format in which one of vLLM's `Attention` layers stores its keys and values."""
    if layer.kv_cache_dtype == "auto":
        return str(layer.kv_cache_torch_dtype).removeprefix("torch.")
    if layer.kv_cache_dtype not in FORMATS:
        raise pagedkv.InvalidArgument(
            f"pagedkv: --kv-cache-dtype is {layer.kv_cache_dtype}; pass auto, {', '.join(FORMATS)}"
        )
    return FORMATS[layer.kv_cache_dtype]


def describe(owner: Any, query_heads: int) -> pagedkv.Layer:
    """The blocks that the layer `owner` writes, for a reader with that many heads."""
    format = format_of(owner)
    scaled = format.startswith("float8")
    return pagedkv.Layer(
        query_heads=query_heads,
        kv_heads=owner.num_kv_heads,
        head_dim=owner.head_size,
        value_dim=owner.head_size_v,
        format=format,
        key_scale=owner._k_scale_float if scaled else None,
        value_scale=owner._v_scale_float if scaled else None,
    )


def with_packed_size(spec: Any) -> Any:
    """vLLM's description of a layer's cache, with blocks of the size that pagedkv needs."""
    if spec.kv_quant_mode not in INTEGER_FORMATS:
        return spec
    head = pagedkv.Layer(
        query_heads=1,
        kv_heads=1,
        head_dim=spec.head_size,
        value_dim=spec.head_size_v,
        format=INTEGER_FORMATS[spec.kv_quant_mode],
    )
    return dataclasses.replace(spec, state_content_bytes=ops.packed_bytes(head, 1))
