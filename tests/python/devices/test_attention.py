"""Attention on an engine's blocks on a GPU, called directly and replayed from a CUDA graph."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import pagedkv
from engine_batches import Batch, pick, random_scoring
from engine_caches import laid_out, random_cache, random_q8_0
from pagedkv import InvalidArgument, ops
from tensors import FLOAT8, bits

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda:0")
FORMATS = ["float32", "float16", "bfloat16", "float8_e4m3", "float8_e5m2", "int8", "int4"]


def on_gpu(values):
    return tree_map_only((np.ndarray, torch.Tensor), lambda x: torch.as_tensor(x).to(GPU), values)


def assert_attention(results, expected, values):
    """The weights and a 16-bit output are each rounded by up to half of its type's epsilon."""
    out, lse = (each.cpu() for each in results)
    tokens, rounding = len(expected[0]), torch.finfo(out.dtype).eps * abs(values).max()
    close = {"rtol": 0, "equal_nan": False}
    np.testing.assert_allclose(out[:tokens].double(), expected[0], atol=3e-5 + rounding, **close)
    np.testing.assert_allclose(lse[:tokens], expected[1], atol=3e-5, **close)
    assert (out[tokens:] == 0).all()
    assert (lse[tokens:] == -np.inf).all()


@pytest.mark.parametrize("layout", ["NHD", "HND", "dense", "x-split", "padded", "any", "MLA"])
def test_random_batches(layout):
    for seed in range(8):
        rng = np.random.default_rng([seed, *layout.encode()])
        batch = Batch(rng, 100 if layout == "dense" else pick(rng, 1, 7, 16, 32), longest=100)
        kv_heads, group, dim = pick(rng, 1, 2), pick(rng, 1, 3), pick(rng, 3, 32, 32, 48)
        value_dim = pick(rng, dim, min(dim, 16))
        dtype = [torch.float16, FLOAT8["fp8"], torch.bfloat16, FLOAT8["fp8_e5m2"]][seed % 4]
        keys, k_scale, exact_keys = random_cache(rng, batch, kv_heads, dim, dtype)
        values, v_scale, exact_values = random_cache(rng, batch, kv_heads, value_dim, dtype)
        keys, values = on_gpu([keys, values])
        k_scale, v_scale = pick(rng, [k_scale, v_scale], on_gpu([k_scale, v_scale]))
        if layout == "MLA":
            values, v_scale = keys[..., :value_dim], k_scale
            exact_values = exact_keys[..., :value_dim]
        else:
            way = "NHD" if layout == "dense" else layout
            keys = laid_out(rng, way, bits(keys), True).view(dtype)
            values = laid_out(rng, way, bits(values), False).view(dtype)
        shape = batch.starts[-1] + pick(rng, 0, 3), kv_heads * group, dim
        halves = dtype if dtype.itemsize == 2 else torch.float16
        q = torch.from_numpy(rng.normal(size=shape)).to(pick(rng, halves, halves, torch.float32))
        scoring = random_scoring(rng, q.shape[1])
        arguments, options = batch.arguments, batch.options
        plan = ops.plan_attention(*pick(rng, arguments, on_gpu(arguments)), **on_gpu(options))
        given = {"k_scale": k_scale, "v_scale": v_scale, "return_lse": True} | on_gpu(scoring)
        results = ops.paged_attention(plan, q.to(GPU), keys, values, **given)
        assert results[0].device == results[1].device == GPU
        expected = batch.expected(q, exact_keys, exact_values, **scoring)
        assert_attention(results, expected, exact_values)
    ops.synchronize(GPU)


def test_q8_0():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        batch = Batch(rng, 16, longest=60)
        (keys, exact_keys), (values, exact_values) = (random_q8_0(rng, batch, 2, 64) for _ in "kv")
        q = rng.normal(size=(batch.starts[-1], 2, 64)).astype(np.float32)
        plan = ops.plan_attention(*batch.arguments, **batch.options)
        tensors = on_gpu([q, keys, values])
        results = ops.paged_attention(plan, *tensors, kv_cache_dtype="q8_0", return_lse=True)
        assert_attention(results, batch.expected(q, exact_keys, exact_values), exact_values)


def packed_layer(format):
    rng = np.random.default_rng(0)
    center, spread = rng.uniform(0.5, 2, (2, 2, 32)) if format in FORMATS[3:] else (None, None)
    sizes = {"query_heads": 4, "kv_heads": 2, "head_dim": 32, "latent": format == "bfloat16"}
    return pagedkv.Layer(**sizes, format=format, key_center=center, key_spread=spread)


@pytest.mark.parametrize("format", FORMATS)
def test_a_graph_of_the_packed_form_gives_the_bits_of_a_cache(format):
    torch.manual_seed(0)
    layer, dtype = packed_layer(format), torch.bfloat16 if format == "bfloat16" else torch.float16
    cache = pagedkv.Cache([layer], memory="1MiB", page_size=16, device=GPU)
    sequences, tables = [cache.sequence(), cache.sequence()], np.array([[4, 0, 3], [1, 5, 2]])
    pool = torch.full((6, ops.packed_bytes(layer, 16)), 255, dtype=torch.uint8, device=GPU)
    q, k, v = (torch.zeros(21, n, 32, dtype=dtype, device=GPU) for n in (4, 2, 2))
    v = None if layer.latent else v
    slots = torch.full((21,), -1, dtype=torch.int32, device=GPU)
    plan = ops.plan_attention([0], [], [], 16, max_tokens=21, max_blocks=6)
    ops.synchronize(GPU)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.write_packed(layer, k, v, pool, slots)
        out = ops.packed_attention(plan, layer, q, pool)
    for counts in [18, 3], [1, 1]:
        new = [x if x is None else x.normal_()[: sum(counts)] for x in (q, k, v)]
        with cache.step(dict(zip(sequences, counts, strict=True))) as step:
            expected = step.attend(0, *new)
            blocks, offsets = np.divmod(step.positions, 16)
        filled = tables[np.repeat([0, 1], counts), blocks] * 16 + offsets
        slots.fill_(-1)[: sum(counts)] = on_gpu(filled)
        plan.refill(np.cumsum([0, *counts]), [*map(len, sequences)], tables)
        graph.replay()
        assert out[: sum(counts)].equal(expected)
        assert not out[sum(counts) :].any()
    ops.synchronize(GPU)


def test_a_graph_reads_its_scales_at_each_replay_and_clears_its_padding():
    rng, fp8 = np.random.default_rng(0), FLOAT8["fp8"]
    keys, values = (torch.zeros(19, 16, 2, 32, dtype=fp8, device=GPU) for _ in "kv")
    q = torch.zeros(64, 4, 32, dtype=torch.float16, device=GPU)
    scales = {"k_scale": torch.ones(2, device=GPU), "v_scale": torch.ones(2, device=GPU)}
    plan = ops.plan_attention([0], [], [], 16, max_tokens=64, max_blocks=18)
    ops.paged_attention(plan, q, keys, values, **scales)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = ops.paged_attention(plan, q, keys, values, **scales, return_lse=True)
    batches = (Batch(rng, 16, longest=40) for _ in range(1000))
    causal = {"causal": True, "window": None, "chunk": None}
    batches = [b for b in batches if b.options == causal and 0 < b.starts[-1] <= 64][:4]
    assert len({batch.starts[-1] for batch in batches}) > 2
    for batch in sorted(batches, key=lambda batch: -batch.starts[-1]):
        exact = []
        for cache, scale in zip((keys, values), scales.values(), strict=True):
            rows, factors, rows_exactly = random_cache(rng, batch, 2, 32, fp8)
            bits(cache)[: len(rows)] = bits(rows).to(GPU)
            scale.copy_(factors)
            exact.append(rows_exactly)
        q.normal_()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream(0))
            plan.refill(*batch.arguments[:3])
            graph.replay()
            assert_attention(results, batch.expected(q.cpu(), *exact), exact[1])

    scales["v_scale"][1] = -2
    graph.replay()
    with pytest.raises(InvalidArgument, match=r"paged_attention: v_scale\[1\] is -2"):
        ops.synchronize(GPU)


@pytest.mark.parametrize(
    ("slots", "message"), [([5, 32], r"\[1\] is 32, but .* 32 slots"), ([5, 5], "as is another")]
)
def test_a_bad_slot_for_the_packed_form_is_reported(slots, message):
    layer, k = packed_layer("float16"), torch.ones(2, 2, 32, device=GPU)
    pool = torch.zeros(3, ops.packed_bytes(layer, 16), dtype=torch.uint8, device=GPU)
    with pytest.raises(InvalidArgument, match="write_packed: slot_mapping"):
        ops.write_packed(layer, k, k, pool[:2], slots)
    assert not pool.any()
    ops.write_packed(layer, k, k, pool[:2], torch.tensor(slots, device=GPU))
    with pytest.raises(InvalidArgument, match=f"write_packed: slot_mapping.*{message}"):
        ops.synchronize(GPU)
    assert pool.any(dim=1).tolist() == [True, False, False]


def test_what_a_gpu_cannot_take_is_refused_by_name():
    plan, host = ops.plan_attention([0, 1], [1], [[0]], 4), torch.ones(1, 4, 1, 16)
    cache, huge = host.to(GPU), torch.ones(1, 4, 1, 1025, device=GPU)
    codes, one = cache.to(FLOAT8["fp8"]), torch.ones(1, device=GPU)
    for tensors, options, message in [
        ((host[0], cache, cache), {}, "q is on cpu, but key_cache is on cuda:0"),
        ((cache[0], cache, host), {}, "value_cache is on cpu"),
        ((cache[0], host, host), {}, "q is on cuda:0, but key_cache is on cpu"),
        ((cache[0], cache, cache), {"sink_logits": torch.ones(1)}, "sink_logits is on cpu"),
        ((huge[0], huge, huge), {}, "1024 is the most"),
        ((cache[0], codes, codes[..., :8]), {"k_scale": one}, "as k_scale and as v_scale"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            ops.paged_attention(plan, *tensors, **options)


@pytest.mark.usefixtures("emulation")  # It needs two GPUs.
def test_only_a_plan_without_a_capacity_serves_two_gpus():
    first, second = (torch.full((1, 4, 1, 16), i + 2.0, device=f"cuda:{i}") for i in (0, 1))
    batch = [0, 1], [1], [[0]]
    plan = ops.plan_attention(*batch, 4)
    assert [ops.paged_attention(plan, x[0], x, x)[0, 0, 0].item() for x in (first, second)] == [
        2,
        3,
    ]
    plan = ops.plan_attention(*batch, 4, max_tokens=1, max_blocks=1)
    ops.paged_attention(plan, second[0], second, second)
    with pytest.raises(InvalidArgument, match="in use on cuda:1"):
        ops.paged_attention(plan, first[0], first, first)
    with pytest.raises(InvalidArgument, match="is on cuda:0, but the call runs on cuda:1"):
        plan.refill(torch.tensor([0, 1], device=GPU), *batch[1:])


@pytest.mark.usefixtures("real_torch")
def test_the_torch_operators_take_tensors_on_a_gpu():
    import pagedkv.torch  # noqa: F401

    tables = on_gpu([np.array(each) for each in ([0, 1], [2], [[1]])])
    cache = torch.arange(4.0, device=GPU).view(2, 2, 1, 1)
    plan = torch.ops.pagedkv.plan_attention(*tables, 2)
    out, _ = torch.ops.pagedkv.paged_attention(plan, cache[0, :1], cache, cache)
    assert out.item() == 2.5
