"""Single nodes against plain attention in float64. ggml's own tests have no masks that only hide,
so nearly all of theirs that have a mask go back to ggml."""

import contextlib

import numpy as np
import pytest
from ggml_graph import TYPES, Backend, Node, as_stored

from bench.suites.engines.llama_driver import pagedkv_loaded

KINDS = TYPES.F16, TYPES.BF16, TYPES.F32, TYPES.Q8_0
CLOSE = {"rtol": 0, "atol": 2e-5, "equal_nan": False}
BY_GGML = {"rtol": 0, "atol": 2e-3}  # It rounds queries to float16.


@pytest.fixture
def backend():
    with pagedkv_loaded(), contextlib.closing(Backend()) as made:
        yield made


def attention(q, k, v, mask=None, kv_rows=None, sinks=None, scale=0.2, softcap=0.0):
    out = np.zeros((*q.shape[:3], v.shape[3]))
    for stream, token, head in np.ndindex(q.shape[:3]):
        cells = np.arange(k.shape[1]) if kv_rows is None else kv_rows[stream]
        bias = np.zeros(len(cells)) if mask is None else mask[stream % len(mask), 0, token]
        seen = np.isfinite(bias) & (cells >= 0)
        if not seen.any():
            continue
        rows = stream % len(k), cells[seen], head * k.shape[2] // q.shape[2]
        scores = k[rows].astype(np.float64) @ q[stream, token, head] * scale
        weights = np.exp((softcap * np.tanh(scores / softcap) if softcap else scores) + bias[seen])
        total = weights.sum() + (0 if sinks is None else np.exp(sinks[head]))
        out[stream, token, head] = weights @ v[rows] / total
    return out


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_sight(rng, tokens, columns):
    """Which columns each token sees, as some history of llama.cpp's cache would leave them."""
    places = pick(
        rng,
        np.arange(columns),
        np.roll(np.arange(columns), rng.integers(columns)),  # The ring of a window.
        np.argsort(rng.integers(3, size=columns), kind="stable"),  # Holes that were filled.
        rng.permutation(columns),
    )
    positions = np.argsort(places)
    own = rng.integers(columns - tokens + 1) + np.arange(tokens)[:, None]
    sight = (positions <= own) & (positions > own - pick(rng, columns, 1, 9, 100))
    sequences = rng.integers(pick(rng, 1, 1, 3), size=columns)
    sight &= (sequences[positions] == sequences[own]) | (positions < pick(rng, 0, 80))
    return pick(rng, sight, sight, sight, rng.random(sight.shape) < pick(rng, 0, 0.01, 0.5, 1))


def hiding(sight):
    return np.where(sight, 0, -np.inf)


@pytest.mark.parametrize("layout", ["streams", "one mask", "no mask", "kv_rows"])
def test_random_nodes(backend, capsys, layout):
    for seed in range(50):
        rng = np.random.default_rng([seed, *layout.encode()])
        streams, tokens, cells = pick(rng, 1, 2, 3), pick(rng, 1, 2, 7, 70), pick(rng, 97, 256, 700)
        kv_heads, dim = pick(rng, 1, 2), pick(rng, 32, 96)
        kinds = pick(rng, *KINDS), pick(rng, *KINDS)
        caches = 1 if layout == "kv_rows" else streams
        q = rng.standard_normal((streams, tokens, kv_heads * pick(rng, 1, 3), dim), np.float32)
        k = as_stored(rng.normal(size=(caches, cells, kv_heads, dim)), kinds[0])
        v = as_stored(rng.normal(size=(caches, cells, kv_heads, pick(rng, dim, 64))), kinds[1])
        options = {"softcap": pick(rng, 0, 1.5), "sinks": pick(rng, None, rng.random(q.shape[2]))}
        columns = cells
        if layout == "kv_rows":
            columns = rng.integers(tokens, cells)
            rows = np.stack([rng.permutation(cells)[:columns] for _ in range(streams)])
            rows = pick(rng, rows, np.sort(rows))
            options["kv_rows"] = np.where(rng.random(rows.shape) < 0.05, -1, rows)
        if layout != "no mask":
            count = 1 if layout == "one mask" else streams
            sight = np.stack([random_sight(rng, tokens, columns) for _ in range(count)])
            options["mask"] = hiding(sight[:, None])
        node = Node(backend, q, k, v, kinds=kinds, head_major=rng.random() < 0.3, **options)
        assert node.claimed
        expected = attention(q, k, v, **options)
        np.testing.assert_allclose(node.compute(), expected, **CLOSE, err_msg=f"seed {seed}")
    log = capsys.readouterr().err
    assert log.count("pagedkv: active") == 1 and "ggml computes" not in log


def small(tokens=3, cells=40):
    rng = np.random.default_rng(0)
    k, v = as_stored(rng.normal(size=(2, 1, cells, 1, 32)), TYPES.F16)
    return rng.standard_normal((1, tokens, 2, 32), np.float32), k, v


@pytest.mark.parametrize("cells", [40, 5000], ids=["a small mask", "one that threads compare"])
def test_a_mask_that_is_refilled_gets_a_new_plan(backend, cells):
    tensors, mask = small(64, cells), np.full((1, 1, 64, cells), -np.inf)
    mask[..., :3] = 0
    node = Node(backend, *tensors, mask)
    for place in (0, 0), (30, 20), (-1, -1):
        node.compute()
        mask[0, 0][place] = 0 if mask[0, 0][place] else -np.inf
        node.fill("mask", mask)
        np.testing.assert_allclose(node.compute(), attention(*tensors, mask), **CLOSE)


def test_kv_rows_that_are_refilled_get_a_new_plan(backend):
    tensors, mask, rows = small(), np.zeros((1, 1, 3, 4)), np.array([[0, 1, 2, 3]])
    node = Node(backend, *tensors, mask, rows)
    node.compute()
    node.fill("kv_rows", rows + 5)
    np.testing.assert_allclose(node.compute(), attention(*tensors, mask, rows + 5), **CLOSE)


def test_hidden_cells_may_hold_anything(backend):
    q, k, v = small()
    sight = np.tri(3, 40, 10, dtype=bool) & (np.arange(40) % 4 != 0)
    k[:, ~sight.any(axis=0)] = v[:, ~sight.any(axis=0)] = np.nan
    mask = hiding(sight[None, None])
    out = Node(backend, q, k, v, mask).compute()
    np.testing.assert_allclose(out, attention(q, k, v, mask), **CLOSE)


@pytest.mark.parametrize("weight", ["in the mask", "by a repeated cell"])
def test_ggml_computes_a_node_whose_mask_weighs_keys(backend, capsys, weight):
    tensors, mask, rows = small(), np.zeros((1, 1, 3, 4)), np.array([[7, 8, 9, 20]])
    if weight == "in the mask":
        mask[0, 0, 2, 3] = -1.5
    else:
        rows[0, 3] = 8
    node = Node(backend, *tensors, mask, rows)
    for _ in range(2):
        np.testing.assert_allclose(node.compute(), attention(*tensors, mask, rows), **BY_GGML)
    log = capsys.readouterr().err
    assert log.count("because its mask weighs some keys") == 1 and "pagedkv: active" not in log


def test_ggml_computes_a_node_that_the_operator_refuses(backend, capsys):
    out = Node(backend, *small(), softcap=-2.0).compute()
    np.testing.assert_allclose(out, attention(*small(), softcap=-2.0), **BY_GGML)
    assert "because of this error: paged_attention: softcap" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mask": np.zeros((1, 1, 3, 40)), "max_bias": 8.0}, "it has ALiBi"),
        ({"mask": np.zeros((1, 2, 3, 40))}, "each head has its own mask"),
        ({"mask": np.zeros((1, 1, 3, 64))}, "its tensors have an unknown type or layout"),
        ({"kinds": (TYPES.F16, TYPES.Q4_0)}, "its cache is q4_0"),
    ],
)
def test_what_is_not_served_is_declined(backend, capsys, options, reason):
    assert not Node(backend, *small(), **options).claimed
    assert f"because {reason}" in capsys.readouterr().err


def test_a_node_without_tokens_is_passed_over_in_silence(backend, capsys):
    assert not Node(backend, *small(tokens=0)).claimed
    assert "ggml computes" not in capsys.readouterr().err


def test_what_a_later_ggml_adds_is_declined(backend, capsys):
    node = Node(backend, *small())
    assert node.claimed
    pointers, numbers = node.words(np.uint64), node.words(np.float32)
    seventh_source = np.flatnonzero(pointers == node.first_source.value)[0] + 6
    pointers[seventh_source] = node.first_source.value
    assert not node.claimed and "unknown source tensor" in capsys.readouterr().err
    pointers[seventh_source] = 0
    numbers[np.flatnonzero(numbers == np.float32(0.2))[0] + 5] = 1
    assert not node.claimed and "unknown parameter" in capsys.readouterr().err
