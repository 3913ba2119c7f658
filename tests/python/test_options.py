"""Every option reaches the library, and a bad one is refused by name."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

import pagedkv
from binding import append, assert_close, filled, make_cache, make_layer, random_qkv
from reference import as_float64, attention, causal_mask, rotate


@pytest.mark.parametrize(
    "options",
    [{"scale": 0.7}, {"softcap": 0.5}, {"sink_logits": np.float32([3, -1, 0, 2])}],
    ids=lambda options: next(iter(options)),
)
def test_attend_options(options):
    cache, qkv = make_cache(), random_qkv(9)
    out, lse = append(cache, cache.sequence(), *qkv, return_lse=True, **options)
    expected, expected_lse = attention(*qkv, **options)
    assert_close(out, expected)
    assert_close(lse, expected_lse)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"theta": 50},
        {"scale": 0.25},
        {"dim": 8},
        {"interleaved": True},
        {"frequencies": torch.tensor([1, 0.5, 0.125])},
    ],
)
def test_rope_options(options):
    cache = make_cache(make_layer(rope=pagedkv.Rope(**options)))
    q, k, v = random_qkv(9)
    expected = attention(rotate(q, range(9), **options), rotate(k, range(9), **options), v)[0]
    assert_close(append(cache, cache.sequence(), q, k, v), expected)


@pytest.mark.parametrize("by_rank", [False, True])
def test_keep_hides_tokens_and_by_rank_renumbers_the_rest(by_rank):
    cache = make_cache(make_layer(rope=pagedkv.Rope(by_rank=by_rank)))
    sequence = cache.sequence()
    q, k, v = random_qkv(10)
    append(cache, sequence, q[:9], k[:9], v[:9])
    sequence.keep([(0, 2), range(4, 5), np.array([7, 9])])
    seen = [0, 1, 4, 7, 8, 9]
    positions = range(6) if by_rank else seen
    expected = attention(rotate(q[9:], positions[-1:]), rotate(k[seen], positions), v[seen])[0]
    assert_close(append(cache, sequence, q[9:], k[9:], v[9:]), expected)
    assert len(sequence) == 10


def test_slide_with_sinks():
    cache, qkv = make_cache(), random_qkv(20)
    sequence = cache.sequence()
    sequence.slide(6, sinks=2)
    expected = attention(*qkv, mask=causal_mask(20, 20, window=6, sinks=2))[0]
    assert_close(append(cache, sequence, *qkv), expected)


def test_window_and_rewind():
    cache = make_cache(make_layer(window=8), page_size=4, rewind=20)
    sequence, qkv = cache.sequence(), random_qkv(100)
    expected = attention(*qkv, mask=causal_mask(100, 100, window=8))[0]
    assert_close(append(cache, sequence, *qkv), expected)
    assert sequence.rewind_point(80) == 80
    assert sequence.rewind_point(at=40) == 0
    for go_back in (sequence.fork, sequence.truncate):
        with pytest.raises(pagedkv.CannotRewind):
            go_back(40)
    sequence.truncate(length=80)
    assert_close(append(cache, sequence, *(x[80:] for x in qkv)), expected[80:])


def test_latent_and_shared_layers():
    latent = make_layer(latent=True, value_dim=12)
    cache = pagedkv.Cache([latent, dataclasses.replace(latent, shares=0)], memory="8MiB")
    q, k, _ = random_qkv(9)
    with cache.step({cache.sequence(): 9}) as step:
        step.write(0, k)
        assert_close(step.attend(0, q), attention(q, k, k[..., :12])[0])
        assert_close(step.attend(1, -q), attention(-q, k, k[..., :12])[0])


def test_a_tree_keeps_the_accepted_path():
    cache = make_cache()
    sequence = cache.sequence()
    q, k, v = random_qkv(6)
    append(cache, sequence, q[:2], k[:2], v[:2], ids=[10, 11])
    with cache.step({sequence: [12, 13, 14, 15]}, parents={sequence: [-1, 0, 0, 2]}) as step:
        assert step.positions.tolist() == [2, 3, 3, 4]
        out = step.attend(0, q[2:], k[2:], v[2:])
        step.commit(accept={sequence: torch.tensor([0, 2, 3])})
    path = [0, 1, 2, 4, 5]
    assert_close(out[[0, 2, 3]], attention(q[[2, 4, 5]], k[path], v[path])[0])
    assert sequence.tokens == [10, 11, 12, 14, 15]
    np.testing.assert_array_equal(sequence.read(0)[1], v[path])


@pytest.mark.parametrize(
    ("dtype", "initial", "returned"),
    [
        ("float32", None, np.float32),
        (np.int64, [[1, 2, 2**40]], np.int64),
        (np.dtype("float16"), np.array([[0.5, 1, 2]]), np.float16),
        (bool, [[True, False, True]], np.bool_),
        ("float32", torch.tensor([[0.5, 1, 2]]).bfloat16(), torch.float32),
        (torch.float64, None, torch.float64),
        ("bfloat16", [[0.5, 1, 2]], torch.bfloat16),
        ("float8_e4m3", [[0.5, 1, 2]], torch.float8_e4m3fn),
    ],
)
def test_a_state_starts_as_its_initial_value(dtype, initial, returned):
    cache = make_cache(states=[pagedkv.State((1, 3), dtype, initial=initial)])
    state = cache.step({cache.sequence(): 1, cache.sequence(): 4}).state(0)
    assert state.dtype == returned
    expected = np.zeros((1, 3)) if initial is None else as_float64(initial)
    np.testing.assert_array_equal(as_float64(state), [expected, expected])


@pytest.mark.parametrize("per_token", [False, True])
def test_only_positions_with_a_state_can_be_forked(per_token):
    cache = make_cache(states=[pagedkv.State(2, "int32")], rewind=3)
    sequence = cache.sequence()
    states = np.arange(1, 7, dtype=np.int32).reshape(3, 2)
    with cache.step({sequence: 3}, per_token=per_token) as step:
        step.write(0, *random_qkv(3)[1:])
        step.set_state(0, states if per_token else states[2:])
    point = sequence.rewind_point(2)
    assert point == (2 if per_token else 0)
    before = cache.step({sequence: 1, sequence.fork(at=point): 1}).state(0)
    assert before.tolist() == [[5, 6], [3, 4] if per_token else [0, 0]]


def test_fits_counts_a_state_for_each_token():
    cache = make_cache(states=[pagedkv.State((256, 256), "float32")])
    sequence = cache.sequence()
    assert cache.fits({sequence: 100})
    assert not cache.fits({sequence: 100}, per_token=True)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8MiB", 8 << 20),
        (" 1.5 gib", 3 << 29),
        ("8192KiB", 8 << 20),
        ("12MB", 12_000_000),
        ("\t12\u00a0MB\n", 12_000_000),
        ("\uff11\uff12MB", 12_000_000),
        ("9000000", 9_000_000),
        (np.int64(8 << 20), 8 << 20),
        (2e9, 2_000_000_000),
    ],
)
def test_memory_as_text(text, size):
    assert make_cache(memory=text).stats() == make_cache(memory=size).stats()
    assert 0.9 * size < make_cache(memory=text).stats().free_bytes <= size


@pytest.mark.parametrize(
    ("make", "name", "values"),
    [
        (make_cache, "memory", ["", "4G", "-1MiB", "lots", 0, 1, 0.5, None, 2**63, "9999999TiB"]),
        (make_cache, "page_size", [0, 16.0, 2**64]),
        (make_cache, "rewind", [-1, None]),
        (make_cache, "threads", [0, -1, True]),
        (make_cache, "device", ["tpu", None]),
        (make_cache, "states", [3, [None]]),
        (make_layer, "format", ["float64", None, torch.int32]),
        (make_layer, "head_dim", [2**63, "16", None]),
        (make_layer, "rope", [True]),
        (make_layer, "latent", ["no"]),
        (lambda **options: make_cache(make_layer(**options)), "kv_heads", [0, 3]),
        (lambda **options: make_cache(make_layer(**options)), "window", [0]),
        (lambda layers: pagedkv.Cache(layers, memory="8MiB"), "layers", [make_layer(), [{}]]),
        (pagedkv.Rope, "theta", ["high", 10**400]),
        (pagedkv.Rope, "frequencies", [[], 0.5, [[1.0]]]),
        (lambda shape: pagedkv.State(shape, "int8"), "shape", [None, [1.5], [2**63]]),
        (lambda dtype: pagedkv.State([2], dtype), "dtype", ["half-float", complex, None]),
        (
            lambda initial: pagedkv.State([2], "int8", initial=initial),
            "initial",
            [[1], [1, 300], [1, 0.5], "ab", [1, [2]]],
        ),
    ],
)
def test_a_bad_option_is_refused_by_name(make, name, values):
    for value in values:
        with pytest.raises(pagedkv.InvalidArgument, match=name):
            make(**{name: value})


def test_descriptions_are_values():
    layer = make_layer(format=torch.bfloat16, rope=pagedkv.Rope(frequencies=np.ones(2)))
    same = make_layer(format="bfloat16", rope=pagedkv.Rope(frequencies=[1, 1]))
    assert len({layer, same, pickle.loads(pickle.dumps(layer))}) == 1
    assert eval(repr(layer), vars(pagedkv)) == layer
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.window = 4


def test_page_size_sets_the_memory_of_a_short_sequence():
    def used(page_size):
        cache = make_cache(page_size=page_size)
        assert cache.stats().page_size == page_size
        _sequence = filled(cache, 1)
        return cache.stats().used_bytes

    assert 16 * 2 * 2 * 16 * 4 <= used(16) < used(128)
