"""PyTorch's fused kernels on dense tensors, and FlashInfer on shuffled pages.

Unlike pagedkv, they are not charged for planning, nor for appending the new tokens.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from bench.case import Case, Data, Rotation
from bench.gpu.tensors import Inputs, make_layers, to_array
from bench.side import Runner, Way

_PAGE = 32
_WORKSPACE_BYTES = 256 << 20


def _runner(
    attend: Callable[[Tensor, Tensor], Tensor], k: Tensor, v: Tensor, rotation: Rotation
) -> tuple[Callable[[], None], Callable[[], Tensor]]:
    """A pass over layers that have copies of `k` and `v`, and its last output."""
    layers = make_layers([k, v], rotation)
    out = torch.empty(0)

    def run() -> None:
        nonlocal out
        for layer in layers:
            out = attend(*layer)

    return run, lambda: out


def _sdpa(
    device: str, dtype: torch.dtype, backend: SDPBackend, data: Data, rotation: Rotation
) -> Runner:
    case, inputs = data.case, Inputs(data, dtype, device)
    q = inputs.q.view(-1, case.new, *inputs.q.shape[1:]).transpose(1, 2).contiguous()
    k, v = (half.transpose(1, 2).contiguous() for half in inputs.dense())
    whole = case.new == case.lengths[0]
    mask = None if whole or case.new == 1 else causal_lower_right(case.new, case.lengths[0])
    attend = functools.partial(
        scaled_dot_product_attention, q, attn_mask=mask, is_causal=whole, enable_gqa=True
    )
    run, out = _runner(attend, k, v, rotation)

    def run_fused() -> None:
        with sdpa_kernel(backend):
            run()

    return Runner(run_fused, lambda: to_array(out().transpose(1, 2).flatten(0, 1)))


def pytorch(device: str, case: Case, format: str) -> list[Way]:
    backends = {"flash": SDPBackend.FLASH_ATTENTION}
    if device != "cpu" and case.new in (1, case.lengths[0]):
        backends["cuDNN"] = SDPBackend.CUDNN_ATTENTION
    dtype = getattr(torch, format)
    return [
        Way(f"{name} SDPA, {format}", 16, functools.partial(_sdpa, device, dtype, backend))
        for name, backend in backends.items()
    ]


def _paged(
    library: ModuleType, device: str, dtype: torch.dtype, data: Data, rotation: Rotation
) -> Runner:
    case, inputs = data.case, Inputs(data, dtype, device)
    batch, pages = len(case.lengths), case.lengths[0] // _PAGE
    order = torch.randperm(batch * pages, generator=torch.Generator().manual_seed(0)).to(device)
    k, v = (half.view(len(order), _PAGE, case.kv_heads, -1)[order] for half in inputs.dense())
    counting = torch.arange(batch + 1, dtype=torch.int32, device=device)
    table = counting * pages, order.argsort().int(), torch.full_like(counting[1:], _PAGE)
    sizes = case.query_heads, case.kv_heads, case.head_dim, _PAGE
    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    types = {"q_data_type": dtype, "kv_data_type": dtype}
    if case.new == 1:
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=case.group > 1
        )
        wrapper.plan(*table, *sizes, **types)
    else:
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(counting * case.new, *table, *sizes, causal=True, **types)
    run, out = _runner(lambda *layer: wrapper.run(inputs.q, layer), k, v, rotation)
    return Runner(run, lambda: to_array(out()))


def flashinfer(device: str, _: Case, format: str) -> list[Way]:
    """Errors: ImportError if it is not installed."""
    library = importlib.import_module("flashinfer")
    build = functools.partial(_paged, library, device, getattr(torch, format))
    return [Way(f"paged, {format}", 16, build)]
