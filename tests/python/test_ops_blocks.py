"""copy_blocks and swap_blocks."""

import itertools
import random
import sys

import numpy as np
import pytest
import torch

from binding import run_python
from pagedkv import ops
from tensors import (
    DTYPES,
    all_bytes,
    assert_refused,
    assert_same_bits,
    assert_same_memory,
    bits,
    half,
    noise,
    twin,
)


def test_copy_worked_example_in_both_forms():
    for copy in (
        lambda c: ops.copy_blocks(c[:2], c[2:], np.array([[0, 2], [0, 3]])),
        lambda c: ops.copy_blocks(c, np.array([0, 2, 0, 3])),
    ):
        caches = [np.arange(1, 9).reshape(4, 2) for _ in range(4)]
        copy(caches)
        assert [cache.tolist() for cache in caches] == [[[1, 2], [3, 4], [1, 2], [1, 2]]] * 4


@pytest.mark.parametrize(
    "swap",
    [
        lambda src, dst, pairs: ops.swap_blocks(src, dst, pairs),
        lambda src, dst, pairs: ops.swap_blocks(src=src, dst=dst, block_mapping=pairs),
        lambda src, dst, pairs: ops.swap_blocks(src, dst, 16, pairs),
        lambda src, dst, pairs: ops.swap_blocks(src, dst, 16, block_mapping=pairs),
        lambda src, dst, pairs: ops.swap_blocks(
            src, dst, block_size_in_bytes=16, block_mapping=pairs
        ),
    ],
)
def test_swap_worked_example_in_every_form(swap):
    src, dst = np.arange(1, 7).reshape(3, 2), np.zeros((2, 2), int)
    swap(src, dst, [(2, 0), (0, 1)])
    assert dst.tolist() == [[5, 6], [1, 2]]
    assert src.tolist() == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize("widths", [(1, 2, 3, 4, 8, 16, 33, 100), (2**19, 2**19 + 8, 2**19 + 1)])
def test_copy_sizes_each_tensor_separately(widths):
    rng = random.Random(0)
    caches = [noise((12 + i, 2, w), rng.choice(DTYPES))[:, 1] for i, w in enumerate(widths * 2)]
    order = rng.sample(range(12), 12)
    pairs = [(rng.choice(order[:3]), dst) for dst in order[3:10]] + [(order[10], order[10])]
    expected = [twin(cache) for cache in caches]
    for cache, (src, dst) in itertools.product(expected, pairs):
        bits(cache)[dst] = bits(cache)[src]
    ops.copy_blocks(caches[: len(widths)], caches[len(widths) :], torch.tensor(pairs))
    for cache, wanted in zip(caches, expected, strict=True):
        assert_same_memory(cache, wanted)


def test_copy_takes_interleaved_and_repeated_caches_and_empty_lists():
    pool = half(4, 3, 2, 5)
    expected = pool.clone()
    expected[3, :2] = expected[1, :2]
    layers = [0, 1, 0]
    ops.copy_blocks([pool[:, i, 0] for i in layers], [pool[:, i, 1] for i in layers], [(1, 3)])
    ops.copy_blocks([pool[:, 2, 0]], [pool[:, 2, 1]], torch.empty(0, 2, dtype=torch.int64))
    ops.copy_blocks([], [], [(0, 1)])
    assert_same_bits(pool, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_swap_matches_indexing(dtype):
    src, dst = noise((9, 2, 3, 7), dtype)[:, 0], noise((10, 21), dtype)[::2]
    pairs = torch.tensor([[8, 8, 0, 3], [4, 0, 2, 1]], dtype=torch.int32).T
    kept, expected = twin(src), twin(dst)
    bits(expected)[pairs[:, 1]] = bits(src)[pairs[:, 0]].flatten(1)
    ops.swap_blocks(src, dst, pairs)
    assert_same_memory(dst, expected)
    assert_same_memory(src, kept)


@pytest.mark.parametrize("size", [1, 7, 24, 48, 96, 100])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1)])
def test_swap_by_size_follows_memory_whatever_the_shape_and_type(order, size):
    src, dst = half(8, 4, 6).permute(order), noise((5, 20), torch.float32)
    pairs = [(384 // size - 1, 0), (0, 400 // size - 1), (0, 1)]
    kept, expected = twin(src), twin(dst)
    for s, d in pairs:
        all_bytes(expected)[d * size : (d + 1) * size] = all_bytes(src)[s * size : (s + 1) * size]
    ops.swap_blocks(src, dst, size, pairs)
    assert_same_memory(dst, expected)
    assert_same_memory(src, kept)


def test_swap_by_size_leaves_the_padding_of_blocks_alone():
    src, dst = (half(blocks, 3, 4, 5)[:, :2].swapaxes(1, 2) for blocks in (4, 3))
    expected = twin(dst)
    bits(expected)[[2, 0]] = bits(src)[[3, 1]]
    ops.swap_blocks(src, dst, 120, [(3, 2), (1, 0)])
    assert_same_memory(dst, expected)


def test_swap_between_views_of_one_tensor_goes_by_address():
    pool = torch.arange(6).repeat_interleave(2).view(6, 2)
    ops.swap_blocks(pool, pool[2:], [(0, 1), (1, 2), (2, 0)])
    assert pool[:, 0].tolist() == [0, 1, 2, 0, 1, 5]
    for dst, pairs, message in [
        (pool, [(0, 1), (1, 2)], r"\[0\] has destination 1, which block_mapping\[1\] reads"),
        (pool[2:], [(0, 1), (3, 2)], r"\[0\] has destination 1, which block_mapping\[1\] reads"),
        (pool.flatten()[1:11].view(5, 2), [(1, 0)], r"which block_mapping\[0\] reads"),
    ]:
        assert_refused(ops.swap_blocks, {"src": pool, "dst": dst, "block_mapping": pairs}, message)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_operators_run_on_the_threads_of_torch_and_in_a_forked_child():
    output = run_python("""
        import os, signal, torch
        def threads_started():
            src, dst = np.arange(1 << 20).reshape(64, -1), np.zeros((64, 1 << 14), int)
            before = len(os.listdir("/proc/self/task"))
            pagedkv.ops.swap_blocks(src, dst, [(i, 63 - i) for i in range(64)])
            assert np.array_equal(dst, src[::-1])
            return len(os.listdir("/proc/self/task")) - before
        torch.set_num_threads(3)
        torch.ones(1 << 20).exp()
        print(threads_started(), flush=True)
        if os.fork() == 0:
            signal.alarm(300)
            threads_started()
            os._exit(0)
        print(os.wait()[1])
    """)
    assert output.split() == ["0", "0"]


SHARED = half(5, 6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"block_mapping": [(0, 1), (0, 4)]},
            r"\[1\] has destination 4, but value_caches\[1\] has 4",
        ),
        ({"block_mapping": [(0, 1), (-1, 2)]}, r"block_mapping\[1\] has source -1"),
        ({"block_mapping": [(0, 1), (0, -1)]}, r"block_mapping\[1\] has destination -1"),
        (
            {"block_mapping": [(0, 2), (1, 2)]},
            r"\[1\] has destination 2, as has block_mapping\[0\]",
        ),
        ({"block_mapping": [(0, 1), (1, 2)]}, r"destination 1, which block_mapping\[1\] reads"),
        ({"block_mapping": [0, 1, 2]}, r"block_mapping has shape \[3\]"),
        ({"block_mapping": [(0, 1, 2)]}, r"block_mapping has shape \[1, 3\]"),
        ({"value_caches": [half(5, 6)]}, "key_caches has 2 tensors, but value_caches has 1"),
        ({"key_caches": []}, "key_caches has 0 tensors, but value_caches has 2"),
        ({"value_caches": [half(5, 6), half(6, 5).T]}, r"value_caches\[1\] .* must be dense"),
        (
            {"value_caches": [SHARED[1:], SHARED[:4]]},
            r"value_caches\[0\] overlaps value_caches\[1\]",
        ),
        ({"value_caches": [SHARED, half(6).expand(5, 6)]}, r"value_caches\[1\] .* broadcast"),
        ({"value_caches": [SHARED, None]}, r"value_caches\[1\] is None"),
        ({"value_caches": half(2, 5, 6)}, "value_caches is one tensor"),
    ],
)
def test_bad_copy_is_refused_before_any_write(changes, message):
    caches = {"key_caches": [half(5, 6), half(5, 6)], "value_caches": [half(5, 6), half(4, 6)]}
    assert_refused(ops.copy_blocks, caches | {"block_mapping": [(0, 1)]} | changes, message)


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("value_caches", [(), ([],)], ids=["one list", "no values"])
def test_copy_takes_latent_caches_alone(value_caches, layers):
    caches = [half(4, 3, 6)[:, :2] for _ in range(layers)]
    expected = [twin(cache) for cache in caches]
    for cache in expected:
        bits(cache)[3] = bits(cache)[1]
    ops.copy_blocks(caches, *value_caches, [(1, 3)])
    with pytest.raises(ValueError, match=r"has destination 4, but \w*caches\[0\] has 4 blocks"):
        ops.copy_blocks(caches, *value_caches, [(1, 0), (1, 4)])
    for cache, wanted in zip(caches, expected, strict=True):
        assert_same_memory(cache, wanted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_mapping": [(0, 0), (5, 1)]}, r"\[1\] has source 5, but src has 5 blocks"),
        ({"block_mapping": [(0, 0), (4, 3)]}, r"\[1\] has destination 3, but dst has 3 blocks"),
        ({"block_mapping": [(0, 1), (4, 1)]}, r"\[1\] has destination 1, as has"),
        ({"dst": noise((3, 6), torch.bfloat16)}, "dst has dtype bfloat16"),
        ({"dst": half(3, 7)}, "dst has blocks of 14 bytes, but src of 12"),
        ({"src": half(5, 12)[:, ::2]}, "src .* each block must be dense"),
        ({"dst": half(6, 3).T}, "dst .* each block must be dense"),
        ({"src": half()}, "src has no dimensions"),
        ({"block_size_in_bytes": 0}, "block_size_in_bytes is 0; pass 1 or more"),
        ({"block_size_in_bytes": 1.5}, "block_size_in_bytes is 1.5"),
        ({"block_size_in_bytes": 19}, r"\[0\] has destination 1, but dst has 1 blocks"),
        ({"block_size_in_bytes": 2**63 - 1}, r"\[0\] has source 0, but src has 0 blocks"),
        ({"block_size_in_bytes": 12, "src": half(0, 6)}, "src has 0 blocks"),
        ({"block_size_in_bytes": 12, "src": half(5, 8)[:, :6]}, "src .* = 12 apart"),
        ({"block_size_in_bytes": 24, "dst": half(3, 12)[:, ::2]}, "dst .* = 24 apart"),
        ({"block_size_in_bytes": 12, "dst": half(6).expand(3, 6)}, "dst .* must be dense"),
        ({"block_size_in_bytes": 12, "dst": half(3, 6)[:, :4]}, "blocks of 8 bytes, but src of 12"),
        (
            {"block_size_in_bytes": 4, "src": SHARED, "dst": SHARED, "block_mapping": [0, 1, 1, 2]},
            r"destination 1, which block_mapping\[1\] reads",
        ),
    ],
)
def test_bad_swap_is_refused_before_any_write(changes, message):
    arguments = {"src": half(5, 6), "dst": half(3, 6), "block_mapping": [(0, 1)]}
    assert_refused(ops.swap_blocks, arguments | changes, message)
