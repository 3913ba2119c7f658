"""`plan_attention` and `paged_attention`, against float64."""

import mmap

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import pagedkv
import reference
from engine_batches import Batch, pick, random_scoring
from engine_caches import laid_out, random_cache, random_q8_0
from pagedkv import ops
from tensors import FLOAT8, FLOATS, assert_refused, bits

CLOSE = {"rtol": 0, "atol": 3e-5, "equal_nan": False}


@pytest.mark.usefixtures("cpu_target")
@pytest.mark.parametrize("layout", ["NHD", "HND", "dense", "x-split", "padded", "any", "MLA"])
def test_random_batches(layout):
    for seed in range(60):
        rng = np.random.default_rng([seed, *layout.encode()])
        batch = Batch(rng, 300 if layout == "dense" else pick(rng, 1, 2, 7, 16, 16, 32, 128))
        kv_heads, group = pick(rng, 1, 2, 3), pick(rng, 1, 2, 3, 4, 7, 16)
        dim = pick(rng, 1, 3, 8, 24, 64, 80, 128)
        value_dim = pick(rng, dim, dim, 1 + rng.integers(dim))
        name = pick(rng, "auto", "auto", "auto", "fp8", "fp8_e5m2")
        dtype = FLOAT8.get(name) or pick(rng, *FLOATS)
        keys, k_scale, exact_keys = random_cache(rng, batch, kv_heads, dim, dtype)
        if layout == "MLA":
            values, v_scale = keys[..., :value_dim], k_scale
            exact_values = exact_keys[..., :value_dim]
        else:
            values, v_scale, exact_values = random_cache(rng, batch, kv_heads, value_dim, dtype)
            way = "NHD" if layout == "dense" else layout
            keys = laid_out(rng, way, bits(keys), True).view(dtype)
            values = laid_out(rng, way, bits(values), False).view(dtype)
        if name != "auto" and rng.random() < 0.5:
            keys, values = bits(keys), bits(values)
        else:
            name = "auto"

        tokens, padding = batch.starts[-1], pick(rng, 0, 3)
        q = torch.from_numpy(rng.normal(size=(tokens + padding, kv_heads * group, dim)))
        q = q.to(pick(rng, *FLOATS))
        out = torch.full((*q.shape[:2], value_dim), 7.0)
        scoring = random_scoring(rng, q.shape[1])
        plan = ops.plan_attention(*batch.arguments, **batch.options)
        stored = {"kv_cache_dtype": name, "k_scale": k_scale, "v_scale": v_scale}
        _, lse = ops.paged_attention(
            plan, q, keys, values, **stored, **scoring, out=out, return_lse=True
        )
        expected = batch.expected(q, exact_keys, exact_values, **scoring)
        assert plan.tokens == tokens
        assert (out[tokens:] == 7).all()
        for actual, wanted in zip((out, lse), expected, strict=True):
            np.testing.assert_allclose(actual[:tokens], wanted, **CLOSE, err_msg=f"seed {seed}")


@pytest.mark.usefixtures("cpu_target")
@pytest.mark.parametrize("quantized", ["keys", "values", "both", "latent"])
def test_random_batches_in_q8_0(quantized):
    for seed in range(30):
        rng = np.random.default_rng([seed, *quantized.encode()])
        batch = Batch(rng, pick(rng, 1, 16, 300))
        kv_heads, group = pick(rng, 1, 2, 3), pick(rng, 1, 2, 3, 4, 5, 6, 16)
        dim, value_dim = sorted(32 * rng.integers(1, 6, size=2), reverse=True)
        keys, exact_keys = random_q8_0(rng, batch, kv_heads, dim)
        values, exact_values = random_q8_0(rng, batch, kv_heads, value_dim)
        if quantized == "values":
            keys, _, exact_keys = random_cache(rng, batch, kv_heads, dim, torch.float16)
        elif quantized == "keys":
            values, _, exact_values = random_cache(rng, batch, kv_heads, value_dim, torch.float16)
        elif quantized == "latent":
            values, exact_values = keys[..., : values.shape[3]], exact_keys[..., :value_dim]
        q = rng.normal(size=(batch.starts[-1], kv_heads * group, dim)).astype(np.float32)
        plan = ops.plan_attention(*batch.arguments, **batch.options)
        out = ops.paged_attention(plan, q, keys, values, kv_cache_dtype="q8_0")
        expected, _ = batch.expected(q, exact_keys, exact_values)
        np.testing.assert_allclose(out, expected, **CLOSE, err_msg=f"seed {seed}")


def test_the_torch_operator_foresees_the_shape_of_a_result_from_q8_0(torch_ops):
    plan = torch_ops.plan_attention(torch.tensor([0, 1]), torch.tensor([2]), torch.tensor([[0]]), 4)
    cache = torch.zeros(1, 4, 1, 68, dtype=torch.uint8)
    torch.library.opcheck(
        torch_ops.paged_attention,
        (plan, torch.ones(1, 2, 64), cache, cache),
        {"kv_cache_dtype": "q8_0"},
        test_utils="test_faketensor",
    )


@pytest.mark.usefixtures("cpu_target")
def test_long_requests_that_share_blocks_are_split_and_merged():
    rng = np.random.default_rng(0)
    keys, values = rng.normal(size=(2, 600, 16, 2, 32)).astype(np.float16)
    tables = np.tile(np.arange(300), (3, 1))
    tables[1, 200:], tables[2, 100:] = np.arange(300, 400), np.arange(400, 600)
    lengths, q = [4800, 4001, 3333], rng.normal(size=(3, 6, 32)).astype(np.float32)
    out = ops.paged_attention(
        ops.plan_attention([0, 1, 2, 3], lengths, tables, 16), q, keys, values
    )
    for i, length in enumerate(lengths):
        k, v = (cache[tables[i]].reshape(-1, 2, 32)[:length] for cache in (keys, values))
        np.testing.assert_allclose(out[i], reference.attention(q[i : i + 1], k, v)[0][0], **CLOSE)


@pytest.mark.usefixtures("cpu_target")
@pytest.mark.parametrize("dense", [False, True])
def test_a_pool_past_32_bits(dense):
    # Only the pages that are touched take memory.
    memory = torch.frombuffer(mmap.mmap(-1, 2**32 + 2**20, mmap.MAP_PRIVATE), dtype=torch.uint8)
    rows = memory.view(torch.float8_e5m2).view(-1, 2, 64)
    bits(rows)[-32:] = bits(torch.randn(32, 2, 64).to(rows.dtype))
    q = torch.randn(1, 4, 64)
    if dense:
        cache, plan = (
            rows[None],
            ops.plan_attention([0, 1], [len(rows)], [[0]], len(rows), window=32),
        )
    else:
        cache = rows.view(-1, 16, 2, 64)
        plan = ops.plan_attention([0, 1], [32], [[len(cache) - 2, len(cache) - 1]], 16)
    expected, _ = reference.attention(q, rows[-32:], rows[-32:])
    np.testing.assert_allclose(ops.paged_attention(plan, q, cache, cache), expected, **CLOSE)


def test_a_latent_cache_is_read_as_concat_and_cache_mla_writes_it():
    torch.manual_seed(0)
    kv_c, k_pe, q = torch.randn(9, 32), torch.randn(9, 8), torch.randn(9, 4, 40)
    cache = torch.full((3, 4, 40), torch.nan)
    ops.concat_and_cache_mla(kv_c, k_pe, cache, [8, 9, 10, 11, 0, 1, 2, 3, 4])
    plan = ops.plan_attention([0, 9], [9], [[2, 0, 1]], 4)
    expected, _ = reference.attention(q, torch.cat([kv_c, k_pe], 1)[:, None], kv_c[:, None])
    np.testing.assert_allclose(
        ops.paged_attention(plan, q, cache, cache[..., :32]), expected, **CLOSE
    )


def test_a_new_result_is_like_q_and_its_padding_sees_nothing():
    plan, cache = ops.plan_attention([0, 1], [2], [[0]], 2), np.ones((1, 2, 1, 4), np.float32)
    q = np.zeros((2, 1, 4), np.float16)
    out, lse = ops.paged_attention(plan, q, cache, cache, return_lse=True)
    assert (type(out), out.dtype, out[:, 0, 0].tolist()) == (np.ndarray, np.float16, [1, 0])
    assert lse[:, 0].tolist() == [pytest.approx(np.log(2)), -np.inf]
    assert ops.paged_attention(plan, q, cache, cache, out=q) is q
    assert q[:, 0, 0].tolist() == [1, 0]


def test_a_plan_keeps_nothing_of_its_arguments():
    tables, cache = np.array([[1]]), np.arange(2.0, dtype=np.float32).reshape(2, 1, 1, 1)
    plan = ops.plan_attention([0, 1], [1], tables, 1)
    tables[:] = 0
    assert ops.paged_attention(plan, cache[0], cache, cache).item() == 1


def test_a_refill_keeps_the_rule_and_any_batch_within_the_capacity_fits():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        batch = Batch(rng, pick(rng, 1, 7, 16, 300))
        blocks = sum(-(-length // batch.block_size) for length in batch.lengths)
        rule, given = batch.options, {}
        if "visible" in rule:  # Each of its ranges may need room of its own.
            rule, given = {"visible": ([0], [])}, rule
            blocks += sum(mask.sum() for mask in batch.masks)
        capacity = {"max_tokens": max(batch.starts[-1], 1), "max_blocks": max(blocks, 1)}
        plan = ops.plan_attention([0], [], [], batch.block_size, **rule, **capacity)
        cache, _, exact = random_cache(rng, batch, 1, 8, torch.float32)
        q = torch.randn(batch.starts[-1], 2, 8)
        assert not ops.paged_attention(plan, q, cache, cache).any()
        plan.refill(*batch.arguments[:3], **given)
        assert plan.tokens == len(q)
        out = ops.paged_attention(plan, q, cache, cache)
        np.testing.assert_allclose(out, batch.expected(q, exact, exact)[0], **CLOSE)


def test_a_refused_refill_leaves_the_plan_as_it_was():
    cache, one = np.arange(16, dtype=np.float32).reshape(2, 8, 1, 1), ([0, 1], [1], [[1]])
    room = {"max_tokens": 1, "max_blocks": 1}
    plain, ruled = (ops.plan_attention(*one, 8, **options) for options in ({}, room))
    listed = ops.plan_attention(*one, 8, visible=([0, 1], [[0, 1]]), **room)
    pieces = {"visible": ([0, 3], [[0, 1], [2, 3], [4, 5]])}
    for plan, change, message in [
        (plain, {}, "refill: the plan has no capacity"),
        (ruled, pieces, "made without visible"),
        (ruled, {"query_starts": [0, 2]}, "but max_tokens is 1"),
        (ruled, {"block_tables": [[-1]]}, r"refill: block_tables\[0, 0\] is -1"),
        (listed, {}, "made with visible"),
        (listed, pieces, "more pieces than max_blocks of 1 has room for; make a plan with 2"),
    ]:
        batch = {"query_starts": [0, 1], "kv_lengths": [8], "block_tables": [[0]]} | change
        with pytest.raises(pagedkv.InvalidArgument, match=message):
            plan.refill(**batch)
        assert ops.paged_attention(plan, cache[0, :1], cache, cache).item() == 8


def test_empty_lists_make_an_empty_plan():
    assert ops.plan_attention([0], [], [], 16).tokens == 0
    assert ops.plan_attention([0, 1], [0], [[]], 16, visible=([0, 0], [])).tokens == 1


PLAN = {
    "query_starts": [0, 1, 3],
    "kv_lengths": [5, 2],
    "block_tables": [[2, 0], [1, -1]],
    "block_size": 4,
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query_starts": [1, 1, 3]}, r"query_starts\[0\] is 1"),
        ({"query_starts": [0, 3, 1]}, r"query_starts\[2\] is 1, after 3"),
        ({"query_starts": [0, 1]}, "query_starts has 2 entries for 2 kv_lengths"),
        ({"query_starts": [0, 1, 2**40]}, "split the batch"),
        ({"kv_lengths": [5, -1]}, r"kv_lengths\[1\] is -1"),
        ({"kv_lengths": [9, 2]}, r"kv_lengths\[0\] is 9, but a row of block_tables has 2 blocks"),
        ({"kv_lengths": [2**63 - 1, 2]}, r"kv_lengths\[0\] is 9223372036854775807"),
        ({"kv_lengths": [5, 5]}, r"block_tables\[1, 1\] is -1, but a query sees keys"),
        ({"kv_lengths": [5.0, 2.0]}, "kv_lengths has dtype float64"),
        ({"block_tables": [[2, 0]]}, "block_tables has 1 rows for 2"),
        ({"block_tables": [2, 0]}, r"pass it as \[requests, blocks\]"),
        ({"block_size": 0}, "block_size is 0"),
        ({"window": 0}, "window is 0"),
        ({"chunk": -1}, "chunk is -1"),
        ({"max_tokens": 3}, "only one of max_tokens and max_blocks"),
        ({"max_tokens": 0, "max_blocks": 3}, "max_tokens is 0"),
        ({"max_tokens": 3, "max_blocks": 2**31}, "max_blocks is 2147483648"),
        ({"max_tokens": 2, "max_blocks": 3}, r"query_starts\[2\] is 3, but max_tokens is 2"),
        ({"max_tokens": 3, "max_blocks": 2}, "cover 3 blocks in all, but max_blocks is 2"),
        ({"visible": [0, 1, 2]}, r"a pair \(starts, ranges\)"),
        ({"visible": ([0, 0, 0, 0], []), "window": 2}, "visible takes the place of window"),
        ({"visible": ([0, 1], [[0, 1]])}, "visible starts has 2 entries for 3 tokens"),
        ({"visible": ([0, 1, 1, 2], [[0, 1]])}, r"starts\[3\] is 2, but there are 1 ranges"),
        ({"visible": ([0, 1, 1, 1], [[0, 1, 2]])}, r"pass it as \[ranges, 2\]"),
        (
            {"visible": ([0, 0, 1, 1], [[0, 3]])},
            r"ranges\[0\] is \[0, 3\]; start and stop must rise from 0 to 2",
        ),
        ({"visible": ([0, 1, 1, 1], [[-1, 3]])}, r"ranges\[0\] is \[-1, 3\]"),
        ({"visible": ([0, 1, 1, 1], [[3, 1]])}, r"ranges\[0\] is \[3, 1\]"),
        (
            {"visible": ([0, 2, 2, 2], [[0, 3], [2, 4]])},
            r"\[2, 4\]; start and stop must rise from 3 to 5",
        ),
    ],
)
def test_a_bad_plan_is_refused(change, message):
    assert_refused(ops.plan_attention, PLAN | change, message)


CACHE, CODES = torch.ones(3, 4, 2, 8), torch.ones(3, 4, 2, 8, dtype=torch.uint8)
FP8 = {"key_cache": CODES, "value_cache": CODES.clone(), "kv_cache_dtype": "fp8"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"plan": PLAN}, r"pass what pagedkv\.ops\.plan_attention returns"),
        ({"key_cache": CACHE[:2]}, r"block_tables\[0, 0\] is 2, but key_cache has 2 blocks"),
        ({"value_cache": CACHE[:2]}, "but value_cache has 2 blocks"),
        ({"key_cache": CACHE[:, :3]}, "blocks of 3 tokens, but the plan's block_size is 4"),
        ({"value_cache": CACHE[:, :, :1]}, "key_cache has 2 heads, but value_cache has 1"),
        ({"key_cache": CACHE[0, 0]}, r"key_cache has shape \[2, 8\]"),
        ({"key_cache": CACHE.double()}, "key_cache has dtype float64"),
        ({"key_cache": CACHE[..., :0]}, "2 heads of dim 0"),
        ({"key_cache": CACHE[..., :1].expand(CACHE.shape)}, "repeats one element"),
        ({"key_cache": CODES}, "name the format of uint8 in kv_cache_dtype"),
        ({"key_cache": CODES, "kv_cache_dtype": "q8_0"}, "34 bytes for each 32 channels; it has 8"),
        ({"kv_cache_dtype": "q8_0"}, "at least one cache must be uint8"),
        ({"kv_cache_dtype": "q4_0"}, "pass 'auto', 'q8_0', 'fp8'"),
        ({"kv_cache_dtype": "fp8"}, "to hold this FP8 format"),
        (
            FP8 | {"value_cache": CODES[..., :4], "k_scale": 0.5},
            "pass it as k_scale and as v_scale",
        ),
        (
            {"key_cache": CACHE.swapaxes(1, 2), "value_cache": CACHE.swapaxes(1, 2)},
            "looks like HND",
        ),
        (FP8 | {"k_scale": 0.0}, "k_scale is 0"),
        (FP8 | {"v_scale": 1e-30}, "v_scale is 1e-30"),
        (FP8 | {"v_scale": torch.ones(3)}, "one for each head"),
        ({"q": torch.ones(2, 4, 8)}, "q has 2 rows, but the plan has 3 tokens"),
        ({"q": torch.ones(3, 3, 8)}, "q has 3 heads; pass a multiple of the 2 KV heads"),
        ({"q": torch.ones(3, 4, 7)}, r"q has shape \[3, 4, 7\]"),
        ({"q": torch.ones(3, 32), "out": None}, r"q has shape \[3, 32\]"),
        ({"out": torch.ones(4, 4, 8)}, r"out has shape \[4, 4, 8\]"),
        ({"out": CACHE[:, :, 0]}, "out overlaps key_cache"),
        ({"alibi_slopes": torch.ones(2)}, r"alibi_slopes has shape \[2\]"),
        ({"sink_logits": torch.ones(2)}, r"sink_logits has shape \[2\]"),
        ({"softcap": 0}, "softcap is 0"),
    ],
)
def test_a_bad_call_is_refused_before_anything_is_written(change, message):
    tensors = {"q": torch.ones(3, 4, 8), "key_cache": CACHE, "value_cache": CACHE}
    call = {"plan": ops.plan_attention(**PLAN), "out": torch.zeros(3, 4, 8)} | tensors
    assert_refused(ops.paged_attention, call | change, message)


@pytest.fixture
def torch_ops():
    import pagedkv.torch  # noqa: F401

    return torch.ops.pagedkv


def test_the_torch_operators_pass_opcheck(torch_ops):
    t = torch.tensor
    tables = t([0, 1, 3]), t([5, 2], dtype=torch.int32), t([[2, 0], [1, -1]]), 4
    listed = True, None, None, t([0, 2, 2, 3]), t([[0, 1], [3, 5], [0, 2]])
    q, plan = torch.randn(4, 4, 8), torch_ops.plan_attention(*tables)
    split = CODES.view(3, 2, 2, 4, 4), CODES.view(3, 2, 8, 4)[:, :, :5]
    scoring = 0.2, 3.0, torch.randn(4), torch.rand(4)
    for operator, arguments in [
        (torch_ops.plan_attention, (*tables, False, 3, 4)),
        (torch_ops.plan_attention, (*tables, *listed)),
        (torch_ops.paged_attention, (plan, q, CACHE, CACHE[..., :5])),
        (torch_ops.paged_attention, (plan, q, *split, *scoring, "fp8", t(2.0), t([1.0, 3.0]))),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_one_compiled_graph_plans_writes_and_attends_every_step(torch_ops):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def layer(starts, lengths, tables, slots, q, k, v, keys, values):
        plan = torch_ops.plan_attention(starts, lengths, tables, 4, window=9)
        torch_ops.reshape_and_cache_flash(k, v, keys, values, slots)
        return torch_ops.paged_attention(plan, q, keys, values)

    torch.manual_seed(0)
    q, k, v = torch.randn(24, 4, 8), torch.randn(24, 2, 8), torch.randn(24, 2, 8)
    caches = [torch.full((6, 4, 2, 8), torch.nan) for _ in "kv"]
    tables = torch.randperm(6)[None]
    slots = (4 * tables.T + torch.arange(4)).flatten()
    for start, stop in (0, 7), (7, 10), (10, 24):
        new = [each[start:stop].clone() for each in (slots, q, k, v)]
        results = layer(
            torch.tensor([0, stop - start]), torch.tensor([stop]), tables, *new, *caches
        )
        mask = reference.causal_mask(stop - start, stop, 9)
        expected = reference.attention(q[start:stop], k[:stop], v[:stop], mask=mask)
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, **CLOSE)
    assert counter.frame_count == 1


def test_a_torch_plan_holds_every_option_and_survives_a_copy(torch_ops):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        batch = Batch(rng, 16)
        options = dict(batch.options)
        if "visible" in options:
            starts, ranges = map(torch.from_numpy, options.pop("visible"))
            options = {"visible_starts": starts, "visible_ranges": ranges}
        tables = [torch.tensor(each, dtype=torch.int32) for each in batch.arguments[:3]]
        plan = torch_ops.plan_attention(*tables, 16, **options).clone()
        cache, _, exact = random_cache(rng, batch, 1, 8, torch.float32)
        q = torch.randn(batch.starts[-1], 2, 8)
        out, _ = torch_ops.paged_attention(plan, q, cache, cache)
        np.testing.assert_allclose(out, batch.expected(q, exact, exact)[0], **CLOSE)


def test_the_torch_operators_refuse_bad_plans(torch_ops):
    t = torch.tensor
    with pytest.raises(pagedkv.InvalidArgument, match="window is 0"):
        torch_ops.plan_attention(t([0, 1]), t([1]), t([[0]]), 4, window=0)
    for plan in t([1, 2]), torch.ones(40), t([12, 4, 1, 0, 0, 9, 9, 9, 9, 0, 0, 0]):
        with pytest.raises(pagedkv.InvalidArgument, match=r"pass plan as torch\.ops"):
            torch_ops.paged_attention(plan, torch.ones(3, 4, 8), CACHE, CACHE)
