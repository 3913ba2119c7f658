"""The attention back end. Each class extends vLLM's own, which runs the layers that are declined.

Writing stays a call of its own, as in vLLM's back end. Joining it to `forward` would change the
compiled graph, and vLLM's cache of graphs does not know which back end a graph was made for.
"""

import dataclasses
from typing import Any

import torch
from vllm.config import get_current_vllm_config, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends import cpu_attn

import pagedkv
from _pagedkv_vllm import accuracy, formats, plans, selection
from pagedkv import ops


@dataclasses.dataclass
class PagedKVMetadata(cpu_attn.CPUAttentionMetadata):
    # One plan for each window, since windowed and full layers may have the same blocks.
    plans: dict[int | None, ops.AttentionPlan] = dataclasses.field(default_factory=dict)
    sample: slice | None = None  # Tokens on which to measure what a compressed format costs.


class PagedKVImpl(cpu_attn.CPUAttentionBackendImpl):
    """One layer's attention."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        config = get_current_vllm_config()
        selection.check_connectors(config)  # Connectors start before the first builder does.
        self.served: bool | None = None  # The first builder decides.
        self.watch: accuracy.AccuracyWatch | None = None
        self.window: int | None = self.sliding_window if self.sliding_window > 0 else None
        self.is_encoder = self.attn_type in selection.ENCODERS
        self._softcap = self.logits_soft_cap or None
        self._layers = config.compilation_config.static_forward_context
        self._kv_cache: torch.Tensor | None = None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        super().process_weights_after_loading(act_dtype)
        self._kv_cache = None  # New weights may bring new FP8 scales.

    def _bind(self, layer: Any, kv_cache: torch.Tensor) -> None:
        self._layer = formats.describe(selection.owner_of(layer, self._layers), self.num_heads)
        blocks, _, block_size, _ = kv_cache.shape
        # The view keeps any padding between blocks. An array is quicker to pass than a tensor.
        self._pool = kv_cache.view(torch.uint8).view(blocks, -1).numpy()
        if (size := ops.packed_bytes(self._layer, block_size)) != self._pool.shape[1]:
            raise pagedkv.InvalidArgument(
                f"pagedkv: vLLM gave {layer.layer_name} blocks of {self._pool.shape[1]} bytes, "
                f"but {block_size} of its tokens take {size}; unset PAGEDKV_VLLM for this model"
            )
        self._kv_cache = kv_cache

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not self.served:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        elif not self.is_encoder:
            if kv_cache is not self._kv_cache:
                self._bind(layer, kv_cache)
            ops.write_packed(self._layer, key, value, self._pool, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: PagedKVMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        # vLLM's class also skips the warm-up, and refuses to quantise the output.
        quantised = output_scale is not None or output_block_scale is not None
        if not self.served or attn_metadata is None or quantised:
            tensors = query, key, value, kv_cache
            super().forward(
                layer, *tensors, attn_metadata, output, output_scale, output_block_scale
            )
            return output

        plan = attn_metadata.plans[self.window]
        options: dict[str, Any] = {
            "scale": self.scale,
            "softcap": self._softcap,
            "sink_logits": self.sinks,
            "alibi_slopes": self.alibi_slopes,
        }
        if self.is_encoder:
            tokens = plan.tokens
            ops.paged_attention(
                plan, query, key[None, :tokens], value[None, :tokens], out=output, **options
            )
        else:
            if kv_cache is not self._kv_cache:
                self._bind(layer, kv_cache)
            ops.packed_attention(plan, self._layer, query, self._pool, out=output, **options)
            if (sample := attn_metadata.sample) is not None and self.watch is not None:
                sampled = [tensor[sample] for tensor in (query, key, value, output)]
                self.watch.measure(layer.layer_name, sampled, self.window, options)
        return output


def _decide(config: Any) -> None:
    """Settles every layer of the model at once, so that the log needs only one line."""
    layers = get_layers_from_vllm_config(config, Attention)
    layers = {name: layer for name, layer in layers.items() if isinstance(layer.impl, PagedKVImpl)}
    if any(layer.impl.served is None for layer in layers.values()):
        chosen = selection.choose_layers(layers, config)
        watch = accuracy.AccuracyWatch({name: layers[name] for name in layers if name in chosen})
        for name, layer in layers.items():
            layer.impl.served = name in chosen
            layer.impl.watch = watch if name in watch.formats else None


class PagedKVMetadataBuilder(cpu_attn.CPUAttentionMetadataBuilder):
    """Plans each step for one group of layers. vLLM makes it before it allocates their cache."""

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        _decide(vllm_config)
        layers = get_layers_from_vllm_config(vllm_config, Attention, layer_names)
        impls = [layer.impl for layer in layers.values()]
        self._windows = {impl.window for impl in impls if impl.served}
        self._is_encoder = all(impl.is_encoder for impl in impls)
        self._picker = accuracy.PromptPicker() if any(impl.watch for impl in impls) else None
        self._any_declined = not all(impl.served for impl in impls)
        arguments = kv_cache_spec, layer_names, vllm_config, device
        if self._any_declined:
            super().__init__(*arguments)
        else:
            # The parent's constructor refuses every 8-bit cache on a CPU without AVX-512.
            AttentionMetadataBuilder.__init__(self, *arguments)
            self.block_size = kv_cache_spec.block_size

    def _plan(self, step: Any, window: int | None) -> ops.AttentionPlan:
        if self._is_encoder:
            return plans.plan_encoder(step, window)
        return plans.plan_cached(step, self.block_size, window)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> PagedKVMetadata:
        step = common_attn_metadata
        if self._any_declined:
            fields = vars(super().build(common_prefix_len, step, fast_build))
        else:
            fields = {
                "num_actual_tokens": step.num_actual_tokens,
                "max_query_len": step.max_query_len,
                "query_start_loc": step.query_start_loc,
                "max_seq_len": step.max_seq_len,
                "seq_lens": step.seq_lens,
                "block_table": step.block_table_tensor,
                "slot_mapping": step.slot_mapping,
                "scheduler_metadata": None,
                "causal": step.causal is True,
            }
        return PagedKVMetadata(
            **fields,
            plans={window: self._plan(step, window) for window in self._windows},
            sample=None if self._picker is None else self._picker.pick(step),
        )


class PagedKVBackend(cpu_attn.CPUAttentionBackend):
    supported_kv_cache_dtypes = ["auto", *formats.FORMATS]  # noqa: RUF012

    @staticmethod
    def get_impl_cls() -> type[PagedKVImpl]:
        return PagedKVImpl

    @staticmethod
    def get_builder_cls() -> type[PagedKVMetadataBuilder]:
        return PagedKVMetadataBuilder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return formats.with_packed_size(spec)
