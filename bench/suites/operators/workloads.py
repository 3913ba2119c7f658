"""A workload for each operator, and the same work in torch. Blocks are always in random order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pagedkv import ops

BYTES = 256 << 20  # The keys and values of a workload in float16: several times any CPU cache.
_HEADS, _DIM, _PAGE = 8, 128, 16
_TOKEN_BYTES = 4 * _HEADS * _DIM
_DECODE_BATCH, _DECODE_CALLS = 64, 128
_LORA, _ROPE, _MLA_PAGE = 512, 64, 64
_FP8 = torch.float8_e4m3fn
_SCALE = 0.7


@dataclass(frozen=True)
class Workload:
    work: str
    bytes: int  # Moved by one call of a side, counted as float16.
    written: Sequence[Tensor]
    ours: Callable[[], object]  # New tensors come back in a tuple.
    in_torch: dict[str, Callable[[], object]]  # The fastest way counts.
    over_torch: float | None = 1
    near_memcpy: bool = False


def _random(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    """Repeats a short random stretch of prime length, which is quicker than drawing it all."""
    count, period = torch.Size(shape).numel(), 1_000_003
    values = torch.randn(min(count, period)).to(dtype)
    values = values.view(torch.uint8) if dtype == _FP8 else values
    return values.repeat(count // period + 1)[:count].view(shape)


def _slots(blocks: Tensor, size: int) -> Tensor:
    return (blocks[:, None] * size + torch.arange(size)).flatten()


def _codes(scaled: Tensor) -> Tensor:
    return scaled.clamp_(-448, 448).to(_FP8).view(torch.uint8)


def _values(codes: Tensor) -> Tensor:
    return codes.view(_FP8).float().mul_(_SCALE).half()


def _blocks(name: str, total: int) -> Workload:
    layers = 32 if name == "copy" else 1
    count = total // _PAGE // layers
    caches = [_random(2 * count, _PAGE, _HEADS, _DIM) for _ in range(2 * layers)]
    targets = caches if name == "copy" else [torch.zeros_like(cache) for cache in caches]
    pairs = torch.randperm(2 * count).view(count, 2)
    src, dst = pairs.T.contiguous()

    def ours() -> None:
        if name == "copy":
            ops.copy_blocks(caches[:layers], caches[layers:], pairs)
        else:
            for cache, target in zip(caches, targets, strict=True):
                ops.swap_blocks(cache, target, pairs)

    def index() -> None:
        for cache, target in zip(caches, targets, strict=True):
            target[dst] = cache[src]

    def select() -> None:
        for cache, target in zip(caches, targets, strict=True):
            target.index_copy_(0, dst, cache.index_select(0, src))

    def loop() -> None:
        for cache, target in zip(caches, targets, strict=True):
            for s, d in pairs.tolist():
                target[d] = cache[s]

    ways: dict[str, Callable[[], object]] = {"index": index, "index_select": select}
    if pairs.is_cpu:
        ways["loop"] = loop
    work = f"{count} pairs in {2 * layers} tensors"
    return Workload(work, total * _TOKEN_BYTES, targets, ours, ways, near_memcpy=True)


def _gather(name: str, total: int) -> Workload:
    nz, functional = "nz" in name, "functional" in name
    size = 128 if nz else _PAGE
    shape = (_HEADS * _DIM // 16, size, 16) if nz else (size, _HEADS, _DIM)
    caches = [_random(total // size, *shape) for _ in range(2)]
    outs = [_random(total, _HEADS, _DIM).flatten(1 if nz else 2) for _ in range(2)]
    order = torch.randperm(total // size)
    batch = order.view(32, -1), torch.full((32,), total // 32)

    def ours() -> object:
        gather = ops.gather_pa_kv_cache_functional if functional else ops.gather_pa_kv_cache
        mode = "PA_NZ" if nz else "Norm"
        return gather(caches[0], caches[1], *batch, outs[0], outs[1], cache_mode=mode)

    def select() -> object:
        results = [out.clone() for out in outs] if functional else outs
        for cache, out in zip(caches, results, strict=True):
            rows = cache.swapaxes(1, 2) if nz else cache
            torch.index_select(rows, 0, order, out=out.view(rows.shape))
        return tuple(results) if functional else None

    work, ways = f"{total} tokens, blocks of {size}", {"index_select": select}
    return Workload(work, total * _TOKEN_BYTES, outs, ours, ways, near_memcpy=not functional)


def _slot_caches(name: str, blocks: int) -> list[Tensor]:
    dtype = _FP8 if "fp8" in name else torch.float16
    if "hnd" in name:
        return [_random(blocks, _HEADS, _PAGE, _DIM).swapaxes(1, 2) for _ in range(2)]
    if "flash" in name:
        return [_random(blocks, _PAGE, _HEADS, _DIM, dtype=dtype) for _ in range(2)]
    x = 16 // dtype.itemsize
    shapes = (_DIM // x, _PAGE, x), (_DIM, _PAGE)
    return [_random(blocks, _HEADS, *shape, dtype=dtype) for shape in shapes]


def _scatter(name: str, total: int) -> Workload:
    flash, fp8, decode = "flash" in name, "fp8" in name, "decode" in name
    caches = _slot_caches(name, total // _PAGE)
    by_slot = [cache if flash else cache.movedim(3, 1) for cache in caches]
    slots = _slots(torch.randperm(total // _PAGE), _PAGE)
    slots = torch.randperm(total) if decode or "random" in name else slots
    calls = list(slots.view(-1, _DECODE_BATCH)[:_DECODE_CALLS]) if decode else [slots]
    key, value = _random(2, len(calls[0]), _HEADS, _DIM)
    scatter = ops.reshape_and_cache_flash if flash else ops.reshape_and_cache
    format = "fp8" if fp8 else "auto"
    divisor = torch.tensor(_SCALE)  # Given a number, a GPU would multiply by its reciprocal.

    def ours() -> None:
        for call in calls:
            scatter(key, value, caches[0], caches[1], call, format, _SCALE, _SCALE)

    def stored(tokens: Tensor) -> Tensor:
        return _codes(tokens.float().div_(divisor)) if fp8 else tokens

    def index() -> None:
        for call in calls:
            place = call // _PAGE, call % _PAGE
            for cache, tokens in zip(by_slot, (key, value), strict=True):
                cache[place] = stored(tokens).view(-1, *cache.shape[2:])

    def index_copy() -> None:
        for call in calls:
            for cache, tokens in zip(by_slot, (key, value), strict=True):
                cache.view(-1, _HEADS, _DIM).index_copy_(0, call, stored(tokens))

    ways: dict[str, Callable[[], object]] = {"index": index}
    if by_slot[0].is_contiguous():
        ways["index_copy_"] = index_copy
    plain = flash and not fp8
    work, size = f"{len(calls)} x {len(key)} tokens", 2 * key.nbytes * len(calls)
    return Workload(work, size, caches, ours, ways, 1 if plain else 2, plain and not decode)


def _reconstruct(name: str, total: int) -> Workload:
    fp8, (keys, values) = "fp8" in name, _slot_caches(name, total // _PAGE)
    slots = _slots(torch.randperm(total // _PAGE), _PAGE)
    options = "fp8" if fp8 else "auto", _SCALE, _SCALE, torch.float16

    def index() -> object:
        place = slots // _PAGE, slots % _PAGE
        rows = (cache.movedim(3, 1)[place].flatten(2) for cache in (keys, values))
        return tuple(_values(each) if fp8 else each for each in rows)

    def ours() -> object:
        return ops.reconstruct_from_cache(keys, values, slots, *options)

    return Workload(f"{total} tokens", total * _TOKEN_BYTES, [], ours, {"index": index}, 2)


def _mla_pools(name: str, total: int) -> Workload:
    fp8, requests, width = "fp8" in name, 32, _LORA + _ROPE
    length = total * 7 // 64
    tokens = requests * length
    pool = _random(tokens, width, dtype=_FP8 if fp8 else torch.float16)
    order = torch.randperm(tokens // _MLA_PAGE)
    table = order.int().view(1, requests, 1, -1).expand(-1, -1, 2, -1)
    cache = table, [pool], None, [[0, 0]], _SCALE, _SCALE, 0
    sums, mode = torch.arange(requests + 1) * length, 128 if fp8 else 0
    parts = _random(tokens, _LORA), _random(tokens, _ROPE)
    columns = pool.view(-1, _MLA_PAGE, width).tensor_split([_LORA], dim=2)

    def append() -> None:
        arguments = *parts, requests, sums * 0, sums, length, *cache, width, _MLA_PAGE, mode
        ops.append_paged_kv_cache_for_mla(*arguments)

    def index() -> None:
        for column, part in zip(columns, parts, strict=True):
            column[order] = (_codes(part.float().mul_(_SCALE)) if fp8 else part).view(column.shape)

    def load() -> object:
        arguments = requests, length, sums, *cache, _LORA, _ROPE, _MLA_PAGE, mode
        return ops.load_paged_kv_cache_for_mla(torch.float16, *arguments)

    def select() -> object:
        rows = (column.index_select(0, order) for column in columns)
        return tuple(_values(each) if fp8 else each for each in rows)

    work, size, margin = f"{requests} x {length} tokens", 2 * tokens * width, 2 if fp8 else 1
    if "append" in name:
        return Workload(work, size, [pool], append, {"index": index}, margin)
    return Workload(work, size, [], load, {"index_select": select}, margin)


def _mla_set(name: str, total: int) -> Workload:
    requests, heads = 4, 128
    length = max(total * 3 // (512 * _MLA_PAGE), 1) * 2 * _MLA_PAGE
    halves = 2 if "v2" in name else 1  # Cached tokens, then as many new ones.
    rows = requests * length // halves
    sources = [
        (*_random(rows, heads, 2 * _DIM).chunk(2, dim=2), _random(rows, _ROPE))
        for _ in range(halves)
    ]
    output = _random(requests, 2, length // _MLA_PAGE, heads, _MLA_PAGE, _DIM + _ROPE)
    sums = torch.arange(requests + 1) * length
    sizes = sums, length, heads, _DIM, _ROPE, _MLA_PAGE

    def ours() -> None:
        k, v, k_pe = sources[0]
        if halves == 1:
            ops.set_paged_kv_cache_for_mla(output, k, v, k_pe, requests, *sizes)
        else:
            new_k, new_v, new_k_pe = sources[1]
            tokens = k, v, k_pe, new_k, new_v, new_k_pe
            ops.set_paged_kv_cache_v2_for_mla(output, *tokens, requests, sums // 2, *sizes)

    def slices() -> None:
        for target, (k, v, k_pe) in zip(output.chunk(halves, dim=2), sources, strict=True):
            keys, values = target.swapaxes(3, 4).unbind(1)
            shape = keys.shape[:3]
            keys[..., :_DIM] = k.view(*shape, heads, _DIM)
            keys[..., _DIM:] = k_pe.view(*shape, 1, _ROPE)
            values[..., :_DIM] = v.view(*shape, heads, _DIM)

    size = 2 * requests * length * heads * (2 * _DIM + _ROPE)
    return Workload(f"{requests} x {length} tokens", size, [output], ours, {"slices": slices})


def make_workload(name: str, size: int = BYTES) -> Workload:
    """Moves about `size` bytes, a power of two from 16 MiB, on torch's default device."""
    makers = {
        ("copy", "swap"): _blocks,
        ("gather",): _gather,
        ("flash", "split"): _scatter,
        ("reconstruct",): _reconstruct,
        ("mla-append", "mla-load"): _mla_pools,
        ("mla-set",): _mla_set,
    }
    maker = next(make for starts, make in makers.items() if name.startswith(starts))
    return maker(name, size // _TOKEN_BYTES)
