"""What every store does, called with the user's own keys."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pagedkv
from valkey_servers import url_of


@pytest.fixture(params=["directory", "server", "tls_server", "cluster"])
def store(request, tmp_path):
    if request.param == "directory":
        return pagedkv.DirectoryStore(tmp_path / "store")
    found = request.getfixturevalue(request.param)
    if request.param == "tls_server":
        return pagedkv.ValkeyStore(url_of(found, prefix="app:", ttl=3600))
    return pagedkv.ValkeyStore((found if request.param == "server" else found.nodes[1]).url())


def test_agrees_with_a_dict(store):
    rng, model = random.Random(0), {}
    names = ["", "a", "A", "%41", "%", ".", "..", "a/b", "a\0b", "ключ", "a b\r\n", "{}x", "{t}1"]
    names += [f"key-{n}" for n in range(150)]
    for _ in range(12):
        keys = rng.sample(names, rng.choice([0, 1, 20, 140]))
        assert store.contains(keys) == [key in model for key in keys]
        assert store.get(keys) == [model.get(key) for key in keys]
        keys = keys[::2]
        values = [rng.randbytes(rng.choice([0, 1, 100, 70_000])) for _ in keys]
        assert store.put(keys, values) == [True] * len(keys)
        model.update(zip(keys, values, strict=True))
    assert store.get(names) == [model.get(key) for key in names]


def test_takes_values_larger_than_any_buffer_on_the_way(store):
    values = [np.arange(n, 3_000_000 + n) for n in range(2)]
    assert store.put(["a", "b"], values) == [True, True]
    assert store.get(["b", "a"]) == [values[1].tobytes(), values[0].tobytes()]


def test_readers_see_whole_values_while_threads_write(store):
    def churn(number):
        for _ in range(20):
            assert store.put(["shared"], [bytes([number]) * 200_000]) == [True]
            (value,) = store.get(["shared"])
            assert value == value[:1] * 200_000

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))


def test_refuses_bad_arguments_and_stores_nothing(store):
    for keys, values, message in [
        ("ab", [b"1", b"2"], "a list of strings"),
        (["a", 1], [b"1", b"2"], "a key is 1"),
        (["a", "b"], [b"1"], "2 keys and 1 values"),
        (["a", "b"], [b"1", "2"], "of type str"),
        (["a"], None, "values is None"),
    ]:
        with pytest.raises(pagedkv.InvalidArgument, match=message):
            store.put(keys, values)
    assert store.contains(["a", "b"]) == [False, False]
