"""The compressed formats through the Python interface."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

import pagedkv
import reference

SHAPE = (70, 2, 64)


def run(size=1, **storage):
    """The inputs, what is stored of the keys and values, and the bytes that they take."""
    layer = pagedkv.Layer(query_heads=2, kv_heads=2, head_dim=64, **storage)
    cache = pagedkv.Cache([layer], memory="8MiB", page_size=32, threads=1)
    q, k, v = np.random.default_rng(0).standard_normal((3, *SHAPE), np.float32)
    q, k, v = q / size, k * size, v * size
    sequence = cache.sequence()
    with cache.step({sequence: len(q)}) as step:
        out = step.attend(0, q, k, v)
    stored = sequence.read(0)
    np.testing.assert_allclose(out, reference.attention(q, *stored)[0], atol=1e-3 * size)
    return (k, v), stored, cache.stats().used_bytes


@pytest.mark.parametrize(
    ("format", "dtype"), [("float8_e4m3", torch.float8_e4m3fn), ("float8_e5m2", torch.float8_e5m2)]
)
def test_float8_is_torchs_type_after_scaling_and_clamping(format, dtype):
    scales = (0.1, 3)
    given, stored, used = run(40, format=format, key_scale=scales[0], value_scale=scales[1])
    largest = torch.finfo(dtype).max
    for x, kept, scale in zip(given, stored, np.float32(scales), strict=True):
        codes = torch.from_numpy(x / scale).clamp(-largest, largest).to(dtype)
        np.testing.assert_array_equal(kept, codes.float().numpy() * scale)
    assert used == 96 * 2 * 2 * 64
    np.testing.assert_array_equal(run(format=dtype)[1], run(format=format)[1])


@pytest.mark.parametrize(("format", "bits"), [("int8", 8), ("int4", 4)])
def test_integer_values_lie_on_an_even_grid_between_their_extremes(format, bits):
    (k, v), (keys, values), used = run(format=format)
    low, step = v.min(-1, keepdims=True), np.ptp(v, axis=-1, keepdims=True) / (2**bits - 1)
    codes = (values - low) / step
    np.testing.assert_allclose(codes, np.rint(codes), atol=1e-3)
    assert np.all(np.abs(values - v) <= 0.501 * step)
    # Normal rows stay normal when rotated, so keys lose as much as values.
    assert np.linalg.norm(keys - k) == pytest.approx(np.linalg.norm(values - v), rel=0.1)
    assert used == 96 * 2 * 2 * (64 * bits // 8 + 8)


def test_keys_and_values_take_their_own_formats():
    _, (keys, values), _ = run(format="int8", value_format="float8_e4m3", value_scale=0.5)
    np.testing.assert_array_equal(keys, run(format="int8")[1][0])
    np.testing.assert_array_equal(values, run(format="float8_e4m3", value_scale=0.5)[1][1])


@pytest.mark.parametrize("name", ["key_scale", "value_scale"])
def test_a_bad_scale_is_refused_by_name(name):
    for scale in (0, -1, float("nan"), 1e300, 1e-300, "2", [1.0]):
        with pytest.raises(pagedkv.InvalidArgument, match=name):
            run(format="float8_e4m3", **{name: scale})
    with pytest.raises(pagedkv.InvalidArgument, match=name):
        run(format="int8", **{name: 2})


@pytest.mark.parametrize(("format", "most"), [("int8", 0.02), ("float8_e4m3", 0.07), ("int4", 0.2)])
def test_keys_with_huge_offsets_lose_no_more_than_others_once_centered(format, most):
    q, k, v = np.random.default_rng(0).standard_normal((3, *SHAPE), np.float32)
    center = np.zeros((2, 64))
    center[0, [5, 30]], center[1, 50] = (500, -300), 460
    k = (k + center).astype(np.float32)
    exact, exact_lse = reference.attention(q, k, v)

    def attend(**constants):
        layer = pagedkv.Layer(query_heads=2, kv_heads=2, head_dim=64, format=format, **constants)
        cache = pagedkv.Cache([layer], memory="8MiB")
        with cache.step({cache.sequence(): len(q)}) as step:
            out, lse = step.attend(0, q, k, v, return_lse=True)
        return np.linalg.norm(out - exact) / np.linalg.norm(exact), lse

    error, lse = attend(key_center=center)
    assert error < most < attend()[0]
    np.testing.assert_allclose(lse, exact_lse, atol=2 * most)


@pytest.mark.parametrize("name", ["key_center", "key_spread"])
def test_a_center_or_spread_is_copied_from_any_tensor_and_compared_by_value(name):
    def layer(given):
        return pagedkv.Layer(query_heads=2, kv_heads=2, head_dim=3, format="int8", **{name: given})

    values = np.arange(1.0, 7).reshape(2, 3)
    forms = values, values.tolist(), np.asfortranarray(values), torch.tensor(values).bfloat16()
    layers = {layer(form) for form in forms}
    values[0, 0] = 9
    (only,) = layers
    assert only != layer(values)
    assert pickle.loads(pickle.dumps(only)) == dataclasses.replace(only) == only
    for bad in (1.0, values.T, values.ravel(), [[1, 2, 3], [4]], "123456", values * 1j):
        with pytest.raises(pagedkv.InvalidArgument, match=f"Layer: {name} "):
            layer(bad)
