"""The packed form: the bits of a `Cache`, in an engine's blocks."""

import dataclasses
import mmap

import numpy as np
import pytest
import torch

import pagedkv
import reference
from engine_batches import Batch, pick, random_scoring
from pagedkv import ops
from tensors import assert_refused

FORMATS = ["float32", "float16", "bfloat16", "float8_e4m3", "float8_e5m2", "int8", "int4"]


def dirty_pool(rng, layer, blocks, block_size):
    """Its blocks are padded, aligned to no more than 4 bytes, and full of NaN or of noise."""
    size = ops.packed_bytes(layer, block_size)
    noise = rng.integers(256, size=(blocks, size + 12), dtype=np.uint8)
    return pick(rng, noise, np.full_like(noise, 255))[:, 4 : 4 + size]


def random_layer(rng, format):
    kv_heads, dim, latent = pick(rng, 1, 3), pick(rng, 1, 6, 40, 64, 128), rng.random() < 0.2
    is_normalized = format in FORMATS[3:] and rng.random() < 0.5
    center, spread = rng.uniform(0.5, 2, (2, kv_heads, dim)) if is_normalized else (None, None)
    return pagedkv.Layer(
        query_heads=kv_heads * pick(rng, 1, 4, 5),
        kv_heads=kv_heads,
        head_dim=dim,
        format=format,
        value_dim=pick(rng, dim, (dim + 1) // 2),
        value_format=None if latent else pick(rng, None, None, *FORMATS),
        key_scale=0.5 if "float8" in format else None,
        window=pick(rng, None, None, 1, 50),
        latent=latent,
        key_center=center,
        key_spread=spread,
    )


@pytest.mark.usefixtures("cpu_target")
@pytest.mark.parametrize("format", FORMATS)
def test_it_gives_the_bits_of_a_cache(format):
    for seed in range(12):
        rng = np.random.default_rng([seed, *format.encode()])
        layer, block_size = random_layer(rng, format), pick(rng, 1, 5, 16, 32, 48, 128)
        cache = pagedkv.Cache([layer], memory="64MiB", page_size=block_size)
        sequences = [cache.sequence() for _ in range(3)]
        tables = rng.permutation(3 * (2400 // block_size + 1)).reshape(3, -1)
        pool = dirty_pool(rng, layer, tables.size, block_size)
        for counts in [pick(rng, 150, 2200), 1, 33], [1, 1, 1], [5, 70, 1]:
            q, k, v = (
                rng.standard_normal((sum(counts), heads, dim), np.float32)
                for heads, dim in [
                    (layer.query_heads, layer.head_dim),
                    (layer.kv_heads, layer.head_dim),
                    (layer.kv_heads, layer.value_dim),
                ]
            )
            v = None if layer.latent else v
            options = random_scoring(rng, layer.query_heads) | {"return_lse": True}
            options.pop("alibi_slopes", None)
            with cache.step(dict(zip(sequences, counts, strict=True))) as step:
                expected = step.attend(0, q, k, v, **options)
                blocks, offsets = np.divmod(step.positions, block_size)

            slots = tables[np.repeat(range(3), counts), blocks] * block_size + offsets
            ops.write_packed(layer, k, v, pool, slots)
            lengths, starts = list(map(len, sequences)), np.cumsum([0, *counts])
            plan = ops.plan_attention(starts, lengths, tables, block_size, window=layer.window)
            actual = ops.packed_attention(plan, layer, q, pool, **options)
            for result, wanted in zip(actual, expected, strict=True):
                assert np.isfinite(wanted).all()
                bits = result.view(np.uint32), wanted.view(np.uint32)
                np.testing.assert_array_equal(*bits, f"seed {seed}")


@pytest.mark.usefixtures("cpu_target")
@pytest.mark.parametrize("format", FORMATS)
def test_random_batches(format):
    for seed in range(20):
        rng = np.random.default_rng([seed, *format.encode()])
        batch = Batch(rng, pick(rng, 1, 7, 16, 32, 128))
        layer = pagedkv.Layer(query_heads=6, kv_heads=2, head_dim=32, format=format)
        if format in FORMATS[3:] and seed % 2:
            center, spread = rng.uniform(0.5, 1, (2, 2, 32))
            layer = dataclasses.replace(layer, key_center=center - 0.75, key_spread=spread)
        k, v = rng.uniform(-1, 1, (2, len(batch.seen), 2, 32)).astype(np.float32)
        pool = dirty_pool(rng, layer, batch.blocks, batch.block_size)
        ops.write_packed(layer, k, v, pool, np.where(batch.seen, np.arange(len(k)), -1))
        # A cache tells what the format keeps of them, which the tests of the formats check.
        cache = pagedkv.Cache([layer], memory="16MiB")
        with cache.step({(sequence := cache.sequence()): len(k)}) as step:
            step.write(0, k, v)

        q = rng.standard_normal((batch.starts[-1], 6, 32), np.float32)
        scoring = random_scoring(rng, 6)
        plan = ops.plan_attention(*batch.arguments, **batch.options)
        actual = ops.packed_attention(plan, layer, q, pool, **scoring, return_lse=True)
        expected = batch.expected(q, *sequence.read(0), **scoring)
        # Integer dot products round queries and weights to 16 bits.
        tolerance = 1e-3 if format.startswith("int") else 3e-5
        for result, wanted in zip(actual, expected, strict=True):
            np.testing.assert_allclose(result, wanted, 0, tolerance, False, f"seed {seed}")


LAYER = pagedkv.Layer(query_heads=4, kv_heads=2, head_dim=8, format="float32")


def test_copied_blocks_serve_in_a_pool_past_32_bits():
    size = ops.packed_bytes(LAYER, 16)
    memory = mmap.mmap(-1, 2**32 + 4 * size, mmap.MAP_PRIVATE)
    pool = np.frombuffer(memory, np.uint8).reshape(-1, size)
    last = len(pool) - 1
    q, k, v = torch.randn(20, 8, 8).split([4, 2, 2], dim=1)
    ops.write_packed(LAYER, k, v, pool, [*range(16), *range(16 * last, 16 * last + 4)])
    ops.copy_blocks([pool], [(0, last - 1)])
    plan = ops.plan_attention([0, 20], [20], [[last - 1, last]], 16)
    expected, _ = reference.attention(q, k, v)
    np.testing.assert_allclose(ops.packed_attention(plan, LAYER, q, pool), expected, atol=3e-5)


def test_a_block_takes_the_bytes_of_its_rows():
    sizes = [ops.packed_bytes(dataclasses.replace(LAYER, format=each), 16) for each in FORMATS]
    assert sizes == [16 * 2 * 2 * row for row in (32, 16, 16, 8, 8, 8 + 8, 4 + 8)]
    with pytest.raises(pagedkv.InvalidArgument, match="packed_bytes: block_size is 0"):
        ops.packed_bytes(LAYER, 0)


POOL = torch.zeros(3, 512 + 4, dtype=torch.uint8)
BAD_POOLS = [
    ({"layer": "int8"}, "pass a pagedkv.Layer"),
    ({"layer": dataclasses.replace(LAYER, rope=pagedkv.Rope())}, "rotate q and k first"),
    ({"layer": dataclasses.replace(LAYER, kv_heads=3)}, "layer.query_heads is 4"),
    ({"pool": POOL}, "blocks of 516 bytes, but a token of this layer takes 128"),
    ({"pool": POOL[:, :0]}, "blocks of 0 bytes"),
    ({"pool": POOL[:, 1:513]}, "not aligned to 4 bytes"),
    ({"pool": POOL[:, :512:2]}, "each block must be dense"),
    ({"pool": POOL[:, :512].char()}, "pool has dtype int8"),
]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *BAD_POOLS,
        ({"slot_mapping": [0, 12]}, r"slot_mapping\[1\] is 12, but the caches have 12 slots"),
        ({"slot_mapping": [5, 5]}, r"slot_mapping\[1\] is 5, as is slot_mapping\[0\]"),
        ({"slot_mapping": [0, 1, 2]}, "k has 2 rows, but slot_mapping has 3"),
        ({"v": torch.ones(2, 2, 4)}, r"v has shape \[2, 2, 4\]"),
        ({"v": None}, "k is given without v"),
        ({"layer": dataclasses.replace(LAYER, latent=True)}, "give no v"),
        ({"k": POOL[:2, :64].view(torch.float32).view(2, 2, 8)}, "pool overlaps k"),
    ],
)
def test_a_bad_write_is_refused(change, message):
    k = torch.ones(2, 2, 8)
    call = {"layer": LAYER, "k": k, "v": k, "pool": POOL[:, :512], "slot_mapping": [0, 11]}
    assert_refused(ops.write_packed, call | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *BAD_POOLS,
        ({"pool": POOL[:2, :512]}, r"block_tables\[0, 0\] is 2, but pool has 2 blocks"),
        ({"pool": POOL[:, :256]}, "blocks of 2 tokens, but the plan's block_size is 4"),
        ({"layer": dataclasses.replace(LAYER, window=3)}, "window is 3, but the plan has none"),
        ({"layer": dataclasses.replace(LAYER, chunk=5)}, "chunk is 5, but the plan has none"),
        ({"q": torch.ones(1, 2, 8)}, r"q has shape \[1, 2, 8\]"),
    ],
)
def test_a_bad_attention_is_refused(change, message):
    plan = ops.plan_attention([0, 1], [2], [[2]], 4)
    call = {"plan": plan, "layer": LAYER, "q": torch.ones(1, 4, 8), "pool": POOL[:, :512]}
    assert_refused(ops.packed_attention, call | change, message)
