"""concat_and_cache_mla."""

import random

import numpy as np
import pytest
import torch

from pagedkv import ops
from tensors import (
    FLOAT8,
    FLOATS,
    assert_refused,
    assert_same_memory,
    bits,
    half,
    noise,
    to_float8,
    twin,
)


def test_worked_example_in_numpy():
    kv_c, k_pe = np.float32([[1, 2], [4, 5], [7, 8]]), np.float32([[3], [6], [9]])
    cache = np.zeros((2, 2, 3), np.float32)
    ops.concat_and_cache_mla(kv_c, k_pe, cache, [3, -1, 0])
    assert cache.ravel().tolist() == [7, 8, 9, 0, 0, 0, 0, 0, 0, 1, 2, 3]


def test_fp8_divides_by_the_scale():
    # Multiplying by the reciprocal would give 0x40.
    token, cache = np.float32([[1.35624993]]), np.zeros((1, 1, 2), np.uint8)
    ops.concat_and_cache_mla(token, -token, cache, [0], "fp8", 0.7)
    assert cache.ravel().tolist() == [0x3F, 0xBF]


@pytest.mark.parametrize("format", ["auto", *FLOAT8])
@pytest.mark.parametrize(("lora", "rope"), [(512, 64), (512, 0), (0, 8), (33, 3), (1, 1)])
def test_concat_matches_indexing(lora, rope, format):
    rng = random.Random(f"{lora} {rope} {format}")
    torch.manual_seed(0)
    float8 = FLOAT8.get(format)
    for _ in range(12):
        dtype, blocks, size = rng.choice(FLOATS), rng.randint(1, 5), rng.choice([1, 3, 16])
        stored = rng.choice([torch.uint8, float8]) if float8 else dtype
        padded = blocks, size + rng.choice([0, 1]), lora + rope + rng.choice([0, 5])
        cache = noise(padded, stored)[:, :size, : lora + rope]
        slots = rng.sample(range(blocks * size), rng.randint(1, blocks * size))
        slots = sorted(slots) if rng.random() < 0.5 else slots
        slots.insert(rng.randrange(len(slots)), rng.choice([-1, -77]))
        shape = len(slots) + rng.choice([0, 3]), lora + rope
        tokens = (torch.randn(shape) * 100).to(dtype) if float8 else noise(shape, dtype)
        scale = torch.rand(()) + 0.05

        expected = twin(cache)
        codes = to_float8(tokens.float() / scale, float8) if float8 else bits(tokens)
        for row, slot in enumerate(slots):
            if slot >= 0:
                bits(expected)[divmod(slot, size)] = codes[row]
        mapping = torch.tensor(slots, dtype=rng.choice([torch.int32, torch.int64]))
        kv_c, k_pe = tokens[:, :lora].clone(), tokens[:, lora:]
        ops.concat_and_cache_mla(kv_c, k_pe, cache, mapping, format, scale)
        assert_same_memory(cache, expected)


@pytest.mark.parametrize("blocks", [0, 2])
def test_no_tokens_change_nothing(blocks):
    cache = half(2, 4, 8)[:blocks]
    before = twin(cache)
    ops.concat_and_cache_mla(half(0, 6), half(0, 2), cache, [])
    assert_same_memory(cache, before)


def test_slots_beyond_four_billion_elements(tmp_path):
    cache = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(2**19 + 1, 16, 576))
    token = np.ones((1, 576), np.float32)
    ops.concat_and_cache_mla(token[:, :512], -token[:, 512:], cache, [2**23 + 15], "fp8")
    assert cache[-1, 15].tolist() == [0x38] * 512 + [0xB8] * 64


CACHE = half(3, 4, 8)
FP8 = {"kv_cache": noise((3, 4, 8), torch.uint8), "kv_cache_dtype": "fp8"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slot_mapping": [0, 1, 12]}, r"slot_mapping\[2\] is 12, but the caches have 12 slots"),
        ({"slot_mapping": [7, 1, 7]}, r"slot_mapping\[2\] is 7, as is slot_mapping\[0\]"),
        ({"slot_mapping": torch.zeros(3)}, "slot_mapping has dtype float32"),
        ({"slot_mapping": [0, 1, 2, 3]}, "kv_c has 3 rows, but slot_mapping has 4"),
        ({"k_pe": half(2, 2)}, "k_pe has 2 rows, but slot_mapping has 3"),
        ({"k_pe": half(3, 1, 2)}, r"k_pe has shape \[3, 1, 2\]"),
        ({"k_pe": half(3, 3)}, "kv_cache holds tokens of size 8, but kv_c has 6 and k_pe 3"),
        ({"k_pe": half(3, 1)}, "kv_cache holds tokens of size 8, but kv_c has 6 and k_pe 1"),
        ({"k_pe": torch.zeros(3, 2)}, "k_pe has dtype float32, but kv_cache has float16"),
        ({"k_pe": CACHE[2, :3, :2]}, "kv_cache overlaps k_pe"),
        ({"kv_c": half(3, 12)[:, ::2]}, "kv_c .* each token must be dense"),
        ({"kv_cache": half(3, 4, 1, 8)}, r"kv_cache has shape \[3, 4, 1, 8\]"),
        ({"kv_cache": half(3, 0, 8)}, "the caches have 0 slots"),
        ({"kv_cache": half(3, 4, 16)[..., ::2]}, "the last dimension must be dense"),
        ({"kv_cache": half(4, 8).expand(3, 4, 8)}, "kv_cache .* broadcast"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache has dtype float16"),
        (FP8 | {"kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype is 'fp8_ds_mla'"),
        (FP8 | {"scale": 0.0}, "scale is 0"),
        (FP8 | {"scale": torch.ones(2)}, r"scale has shape \[2\]; pass one value$"),
    ],
)
def test_bad_concat_is_refused_before_any_write(changes, message):
    arguments = {"kv_c": half(3, 6), "k_pe": half(3, 2), "kv_cache": CACHE}
    arguments["slot_mapping"] = [5, -1, 0]
    assert_refused(ops.concat_and_cache_mla, arguments | changes, message)
