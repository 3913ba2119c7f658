"""Records as other programs and later releases see them.

The files under version1/ were written by `history` and `STORED` below. They never change.
"""

import hashlib
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from safetensors import safe_open

import pagedkv
from toy import FORMATS, STATES, Toy, assert_same_bits, every_kind, layer

VERSION_1 = Path(__file__).with_name("version1")
SMALL = {"kv_heads": 1, "head_dim": 8}
SAVED = {
    "formats": Toy([layer(format, **SMALL) for format in FORMATS]),
    "hybrid": Toy(every_kind("float8_e4m3"), STATES),
}
STORED = Toy([layer(**SMALL), layer("int8", window=4, **SMALL)], STATES)


def history(toy, cache):
    sequence, _ = toy.serve(cache, range(30), scope="tenant")
    if not toy.states:
        sequence.keep([(0, 12), (20, 30)])
    sequence.slide(26, sinks=2)
    toy.run(cache, sequence, [3, 4])
    return sequence


def assert_goes_on_alike(toy, cache, sequence, replay, replayed):
    pairs = zip(toy.run(cache, sequence, [8, 9]), toy.run(replay, replayed, [8, 9]), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("name", SAVED)
def test_sequences_of_version_1_load(name):
    toy = SAVED[name]
    cache, replay = toy.cache(page_size=8), toy.cache()
    loaded = cache.load(VERSION_1 / f"{name}.safetensors")
    assert (len(loaded), loaded.tokens) == (32, list(range(30)))
    assert_same_bits(loaded.read(0, 30), toy.inputs(0, [3, 4]))
    assert_goes_on_alike(toy, cache, loaded, replay, history(toy, replay))


def test_a_store_of_version_1_hits(tmp_path):
    store = pagedkv.DirectoryStore(shutil.copytree(VERSION_1 / "store", tmp_path / "store"))
    cache, replay = STORED.cache(stores=[store]), STORED.cache()
    sequence = cache.sequence(range(80), scope="tenant")
    assert len(sequence) == 66
    assert_goes_on_alike(STORED, cache, sequence, replay, STORED.serve(replay, range(66))[0])


def test_safetensors_opens_a_record(tmp_path):
    toy = Toy([layer(format) for format in FORMATS], STATES)
    sequence, _ = toy.serve(toy.cache(), range(70), scope="é")
    sequence.save(tmp_path / "a")
    with safe_open(tmp_path / "a", "pt") as record:
        metadata, get = record.metadata(), record.get_tensor
        tensors = {name: get(name) for name in record.offset_keys()}
    assert [metadata[key] for key in ("format", "version", "model_id")] == ["pagedkv", "1", "toy"]
    assert tensors["tokens"].tolist() == list(range(70))
    assert bytes(tensors["scope"].tolist()).decode() == "é"
    assert tensors["states.1"].tolist() == [[1 + sum(range(70)) % 11] * 3]
    for index in range(5):
        stored = [tensors[f"layers.{index}.{name}"].float().numpy() for name in ("keys", "values")]
        assert_same_bits(stored, toy.inputs(index, range(70)))
    rows = tensors["layers.5.values"].numpy()
    scale, zero = np.split(rows[..., 32:].copy().view(np.float32), 2, axis=-1)
    decoded = rows[..., :32].view(np.int8) * scale + zero
    np.testing.assert_allclose(decoded, toy.inputs(5, range(70))[1], atol=4 / 255)

    data = (tmp_path / "a").read_bytes()
    expected = [xxhash.xxh3_64_intdigest(data[: 8 + struct.unpack_from("<Q", data)[0]])]
    checksums = tensors.pop("checksums").tolist()
    for name, tensor in tensors.items():
        rows = {"layers": 64, "states": 1}.get(name.split(".")[0], len(tensor))
        for piece in tensor.split(rows) if len(tensor) else ():
            expected.append(xxhash.xxh3_64_intdigest(piece.view(torch.uint8).numpy().tobytes()))
    assert checksums == expected


def first_link(fields, scope):
    """The digest that the chain of a store's keys starts with."""
    identity = [f"{k} {v}\n" for k, v in fields if k.startswith(("layers", "model_id", "states"))]
    return hashlib.sha256(f"pagedkv 1\n{''.join(identity)}scope {scope}\n".encode()).digest()


def test_keys_are_digests_of_the_model_the_scope_and_every_token():
    paths = sorted((VERSION_1 / "store").glob("*.pagedkv"))
    with safe_open(paths[0], "np") as record:
        fields = sorted(record.metadata().items())
    ids = np.arange(66, dtype="<i8")
    first = first_link(fields, "tenant")
    second = hashlib.sha256(first + b"\n" + ids[:64].tobytes()).digest()
    tail = ids[64:].tobytes()
    parts = [b"block 0\n", b"block 1\n", b"marker 0\n"]
    parts += [b"block 0\n" + tail, b"block 1\n" + tail, b"states 0\n" + tail]
    assert {path.stem for path in paths} == {hashlib.sha256(second + x).hexdigest() for x in parts}


def test_bidirectional_ranges_are_recorded_and_keyed_as_specified(tmp_path):
    toy = Toy([layer(**SMALL)])
    cache = toy.cache(stores=[pagedkv.DirectoryStore(tmp_path)])
    sequence, ids = cache.sequence(), np.arange(80, dtype="<i8")
    with cache.step({sequence: ids}, bidirectional={sequence: [(60, 70)]}) as step:
        step.write(0, *toy.inputs(0, ids))
    cache.flush()
    sequence.save(tmp_path / "a")
    with safe_open(tmp_path / "a", "np") as record:
        fields, ranges = sorted(record.metadata().items()), record.get_tensor("bidirectional")
    assert ranges.tolist() == [[60, 70]]
    first = first_link(fields, "")
    second = hashlib.sha256(first + b"\n" + ids[:64].tobytes()).digest()

    def label(ahead):
        digest = hashlib.sha256(ranges.tobytes() + ahead.tobytes()).hexdigest()
        return f"block 0 1 {digest}\n".encode()

    texts = [first + b"block 0\n" + ids[:60].tobytes(), second + label(ids[64:70])]
    texts += [second + label(ids[:0]) + ids[64:].tobytes()]
    texts += [second + b"ranges 0\n" + ids[64:70].tobytes()]
    texts += [first + b"ranges_marker 0\n", second + b"ranges_marker 0\n"]
    stored = {path.stem for path in tmp_path.glob("*.pagedkv")}
    assert stored == {hashlib.sha256(text).hexdigest() for text in texts}


def test_the_identity_is_spelled_as_specified(tmp_path):
    """The keys of a store depend on every byte of it."""

    def digest(data):
        return hashlib.sha256(data).hexdigest()[:32]

    scaled = {"head_dim": 24, "key_scale": 0.1, "value_scale": 1e-5, "window": 9}
    scaled["rope"] = pagedkv.Rope(theta=1e6, scale=0.25, dim=8, interleaved=True)
    given = pagedkv.Rope(frequencies=[1, 0.1], by_rank=True)
    layers = [layer("float8_e4m3", **scaled, shares=shares) for shares in (None, 0, 1)]
    layers += [layer("int4", head_dim=48, value_dim=40, latent=True, rope=given), layer()]
    layers += [layer("int8", kv_heads=1, head_dim=2, key_center=[[3, -0.1]], chunk=8)]
    toy = Toy(layers, [*STATES, pagedkv.State((), "uint8")])
    toy.cache(model_id="é 100%\n").sequence().save(tmp_path / "a")
    with safe_open(tmp_path / "a", "np") as record:
        metadata = record.metadata()
    first = (
        "kv_heads=2 head_dim=24 query_heads=4 format=float8_e4m3 value_dim=24"
        " value_format=float8_e4m3 key_scale=0.1 value_scale=1e-05 key_mix=1 latent=0 shares={}"
        " window=9 group=0 rope=1e+06 rope.scale=0.25 rope.dim=8 rope.interleaved=1 rope.by_rank=0"
    )
    assert metadata == {
        "format": "pagedkv",
        "version": "1",
        "kind": "sequence",
        "length": "0",
        "sinks": "0",
        "recent": str(2**61),
        "model_id": "%c3%a9 100%25%0a",
        "layers": "6",
        "layers.0": first.format("none"),
        "layers.1": first.format(0),
        "layers.2": first.format(0),
        "layers.3": "kv_heads=2 head_dim=48 query_heads=4 format=int4 value_dim=40"
        " value_format=int4 key_scale=1 value_scale=1 key_mix=8 latent=1 shares=none window=none"
        f" group=1 rope=frequencies:{digest(struct.pack('<2d', 1, 0.1))} rope.scale=1 rope.dim=4"
        " rope.interleaved=0 rope.by_rank=1",
        "layers.4": "kv_heads=2 head_dim=32 query_heads=4 format=float16 value_dim=32"
        " value_format=float16 key_scale=1 value_scale=1 key_mix=1 latent=0 shares=none"
        " window=none group=1 rope=none",
        "layers.5": "kv_heads=1 head_dim=2 query_heads=4 format=int8 value_dim=2 value_format=int8"
        " key_scale=1 value_scale=1 key_mix=2 latent=0 shares=none window=none group=2 rope=none"
        f" key_center={digest(struct.pack('<2f', 3, -0.1))}"
        f" key_spread={digest(struct.pack('<2f', 1, 1))} chunk=8",
        "states": "3",
        "states.0": "shape=[2,3] dtype=float32 initial=zeros",
        "states.1": f"shape=[3] dtype=int16 initial={digest(struct.pack('<3h', 1, 1, 1))}",
        "states.2": "shape=[] dtype=uint8 initial=zeros",
    }


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize(("dim", "mix"), [(7, 1), (24, 8), (256, 256)])
def test_integer_keys_decode_as_specified(tmp_path, format, dim, mix):
    toy = Toy([layer(format, head_dim=dim)])
    sequence, _ = toy.serve(toy.cache(), range(5))
    sequence.save(tmp_path / "a")
    with safe_open(tmp_path / "a", "np") as record:
        rows = record.get_tensor("layers.0.keys")
    codes = rows[..., :-8].view(np.int8)
    if format == "int4":
        codes = np.stack([codes & 15, codes >> 4 & 15], -1).reshape(5, 2, -1)[..., :dim]
    scale, zero = np.split(rows[..., -8:].copy().view(np.float32), 2, axis=-1)
    keys = codes * scale + zero
    if mix > 1:
        hadamard = [[(-1) ** (r & c).bit_count() for c in range(mix)] for r in range(mix)]
        keys = (keys.reshape(-1, mix) @ hadamard / mix**0.5).reshape(keys.shape)
        keys *= [1 - 2 * (0x13198A2E03707344243F6A8885A308D3 >> i % 128 & 1) for i in range(dim)]
    np.testing.assert_allclose(keys, sequence.read(0)[0], atol=1e-5)
