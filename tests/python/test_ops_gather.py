"""gather_pa_kv_cache, in place and functional."""

import itertools
import random

import numpy as np
import pytest
import torch

from pagedkv import ops
from tensors import (
    DTYPES,
    assert_refused,
    assert_same_bits,
    assert_same_memory,
    bits,
    half,
    noise,
    twin,
)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seq_lens": [3, 3]}, [30, 31, 10, 0, 0, 20, 99]),
        ({"seq_lens": [0, 3, 6], "is_seq_lens_cumsum": True}, [30, 31, 10, 0, 0, 20, 99]),
        ({"seq_lens": [3, 3], "seq_offset": [3, 1]}, [10, 11, 0, 0, 0, 20, 99]),
        ({"seq_lens": [3, 3]}, [30, 31]),
        ({"seq_lens": [2**63 - 1] * 2, "seq_offset": [2**63 - 1] * 2}, [0, 0, 0]),
    ],
)
def test_gather_worked_examples(options, expected):
    cache = np.array([[10, 11], [20, 21], [30, 31]], np.int32).reshape(3, 2, 1, 1)
    key, value = np.full((2, len(expected), 1, 1), 99, np.int32)
    arguments = {"block_tables": [[2, 0], [-1, 1]], "key": key, "value": value} | options
    results = ops.gather_pa_kv_cache_functional(cache, cache, **arguments)
    assert (key == 99).all() and (value == 99).all()
    ops.gather_pa_kv_cache(cache, cache, **arguments)
    assert [out.ravel().tolist() for out in (key, value, *results)] == [expected] * 4


def test_gather_nz_worked_example():
    cache = np.arange(128, dtype=np.float16).reshape(2, 2, 2, 16)
    key, value = np.zeros((2, 2, 32), np.float16)
    ops.gather_pa_kv_cache(cache, cache, [[1]], [2], key, value, cache_mode="PA_NZ")
    assert key[1, 19] == 115


def strided(rng, shape, dtype):
    """Dense, with gaps along one dimension, or with two dimensions exchanged in memory."""
    a, b = rng.randrange(len(shape)), rng.randrange(len(shape))
    step = rng.choice([1, 1, 2])
    sizes = list(shape)
    sizes[a], sizes[b] = sizes[b], sizes[a] * step
    return noise(sizes, dtype)[(slice(None),) * b + (slice(None, None, step),)].swapaxes(a, b)


@pytest.mark.parametrize("mode", ["Norm", "PA_NZ"])
@pytest.mark.parametrize("key_dtype", DTYPES)
def test_gather_matches_indexing(key_dtype, mode):
    rng = random.Random(f"{key_dtype}{mode}")
    for _ in range(12):
        blocks, size, heads, width = 5, rng.choice([1, 4, 17]), rng.randint(1, 3), 3
        lengths = [rng.randint(0, size * 4) for _ in range(rng.randint(1, 4))]
        offsets = [rng.randint(0, size * 2) for _ in lengths] if rng.random() < 0.5 else None
        tables = [[rng.randint(-1, blocks) for _ in range(width)] for _ in lengths]
        rows = max(sum(lengths) + rng.randint(-3, 3), 0)
        caches, outs = [], []
        for dtype in key_dtype, rng.choice(DTYPES):
            chunk, dim = 32 // dtype.itemsize, rng.choice([1, 5, 18, 144])
            nz = (blocks, dim, size, chunk), (rows, dim * chunk)
            shapes = nz if mode == "PA_NZ" else ((blocks, size, heads, dim), (rows, heads, dim))
            caches.append(strided(rng, shapes[0], dtype))
            outs.append(strided(rng, shapes[1], dtype))

        expected = [twin(out) for out in outs]
        tokens = [(i, j) for i, length in enumerate(lengths) for j in range(length)]
        for row, (i, j) in enumerate(tokens[:rows]):
            column = (offsets[i] // size if offsets else 0) + j // size
            block = tables[i][column] if column < width else -1
            for cache, out in zip(caches, expected, strict=True):
                if not 0 <= block < blocks:
                    bits(out)[row] = 0
                elif mode == "PA_NZ":
                    bits(out)[row] = bits(cache)[block, :, j % size].flatten()
                else:
                    bits(out)[row] = bits(cache)[block, j % size]

        cumulative, index = rng.random() < 0.5, rng.choice([torch.int32, torch.int64])
        lens = [0, *itertools.accumulate(lengths)] if cumulative else lengths
        arguments = *caches, torch.tensor(tables, dtype=index), torch.tensor(lens, dtype=index)
        options = offsets and torch.tensor(offsets, dtype=index), cumulative, mode
        results = ops.gather_pa_kv_cache_functional(*arguments, *outs, *options)
        ops.gather_pa_kv_cache(*arguments, *outs, *options)
        for out, result, wanted in zip(outs, results, expected, strict=True):
            assert_same_memory(out, wanted)
            assert_same_bits(result, wanted)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32])
@pytest.mark.parametrize(("heads", "dim"), [(4, 64), (3, 32), (8, 12), (1, 96), (32, 1)])
def test_gather_nz_fills_outputs_that_keep_their_heads(heads, dim, dtype):
    rng = random.Random(0)
    chunk = 32 // dtype.itemsize
    tokens = noise((3, 4, heads, dim), dtype)
    cache = tokens.view(3, 4, -1, chunk).swapaxes(1, 2).contiguous()
    arguments = cache, cache, [[2, -1, 0]], [9]
    for _ in range(12):
        shape = 10, heads, dim
        key = strided(rng, shape, dtype) if dim % chunk == 0 or 1 in shape else noise(shape, dtype)
        outs = key, noise((10, heads, 2 * dim), dtype)[..., ::2]
        expected = [twin(out) for out in outs]
        for out in map(bits, expected):
            out[:4], out[4:8], out[8] = bits(tokens)[2], 0, bits(tokens)[0, 0]
        results = ops.gather_pa_kv_cache_functional(*arguments, *outs, cache_mode="PA_NZ")
        ops.gather_pa_kv_cache(*arguments, *outs, cache_mode="PA_NZ")
        for out, result, wanted in zip(outs, results, expected, strict=True):
            assert_same_memory(out, wanted)
            assert_same_bits(result, wanted)


@pytest.mark.parametrize(("heads", "skew"), [(8, 0), (8, 1), (8, 8), (8, 24), (7, 8)])
@pytest.mark.parametrize("mode", ["Norm", "PA_NZ"])
def test_a_gather_larger_than_the_cpu_caches_matches_indexing(mode, heads, skew):
    cache, table, rows = half(72, 64, heads, 144), torch.randperm(72)[None], 72 * 64 - 3
    outs = half(2, cache.numel())[:, skew : skew + rows * heads * 144].view(2, rows, heads, 144)
    expected = twin(outs)
    bits(expected)[:] = bits(cache)[table[0]].flatten(0, 1)[:rows]
    if mode == "PA_NZ":
        cache, outs = cache.view(72, 64, -1, 16).swapaxes(1, 2).contiguous(), outs.flatten(2)
    ops.gather_pa_kv_cache(cache, cache, table, [rows], *outs, cache_mode=mode)
    assert_same_memory(outs, expected)


CACHE = half(3, 4, 2, 8)
NZ = {"cache_mode": "PA_NZ", "key_cache": half(3, 1, 4, 16), "value_cache": half(3, 1, 4, 16)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seq_lens": [3, -1]}, r"seq_lens\[1\] is -1"),
        ({"seq_lens": [3]}, "seq_lens has 1 entries, but block_tables has 2 rows"),
        ({"seq_offset": [0, -4]}, r"seq_offset\[1\] is -4"),
        ({"seq_offset": [0, 0, 0]}, "seq_offset has 3 entries"),
        ({"is_seq_lens_cumsum": True}, r"seq_lens has shape \[2\]"),
        ({"is_seq_lens_cumsum": True, "seq_lens": [1, 2, 3]}, r"seq_lens\[0\] is 1"),
        ({"is_seq_lens_cumsum": True, "seq_lens": [0, 3, 2]}, r"seq_lens\[2\] is 2, after 3"),
        ({"value_cache": half(2, 4, 2, 8)}, "3 blocks of 4 tokens, but value_cache has 2 of 4"),
        ({"value_cache": half(3, 2, 2, 8)}, "but value_cache has 3 of 2"),
        ({"value": half(4, 2, 4)}, r"value has shape \[4, 2, 4\]"),
        ({"value": half(5, 2, 8)}, "key has 4 rows, but value has 5"),
        ({"value": torch.zeros(4, 2, 8)}, "value has dtype float32"),
        ({"value": CACHE[1]}, "value overlaps key_cache"),
        ({"block_tables": [0, 1]}, r"block_tables has shape \[2\]"),
        ({"cache_mode": "NZ"}, "cache_mode is 'NZ'"),
        (NZ | {"key": half(4, 12)}, "key has heads . dim = 12; .* multiple of E = 16"),
        (NZ | {"key": half(4, 32)}, r"key has shape \[4, 32\]"),
        (NZ | {"key": half(4, 2, 6)}, "key has heads . dim = 12; .* multiple of E = 16"),
        (NZ | {"key": half(4, 2, 16)}, r"\[4, 2, 16\], but key_cache holds heads . dim = 16"),
        (NZ | {"key": half(4, 2, 2, 4)}, r"key has shape \[4, 2, 2, 4\]; pass it as"),
        (NZ | {"value": half(4, 2, 9)[..., :8]}, "value .* E = 16, each token must be dense"),
        (NZ | {"key": half(4, 16), "key_cache": half(3, 2, 4, 8)}, "key_cache .* E = 16"),
    ],
)
def test_bad_gather_is_refused_before_any_write(changes, message):
    arguments = {
        "key_cache": CACHE,
        "value_cache": half(3, 4, 2, 8),
        "block_tables": [[0], [1]],
        "seq_lens": [3, 1],
        "key": half(4, 2, 8),
        "value": half(4, 2, 8),
    }
    assert_refused(ops.gather_pa_kv_cache, arguments | changes, message)
