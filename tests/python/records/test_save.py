import dataclasses
import errno
import json
import struct

import numpy as np
import pytest

import pagedkv
from binding import run_python
from toy import FORMATS, STATES, Toy, assert_same_bits, every_kind, layer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sequence.safetensors"


@pytest.mark.parametrize("states", [[], STATES], ids=["attention", "hybrid"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_loaded_sequence_goes_on_bit_for_bit(path, format, states):
    toy = Toy(every_kind(format), states)
    cache = toy.cache(rewind=2)
    sequence, _ = toy.serve(cache, range(150))
    if not states:
        sequence.keep([(0, 9), (40, 141), (145, 150)])
    sequence.slide(120, sinks=3)
    toy.run(cache, sequence, [7])
    sequence.save(path)

    # Through other page sizes and thread counts, a record comes back as the same bytes.
    for page_size, threads in [(1, 1), (5, 2), (16, 1), (256, 3)]:
        copy = path.with_name("copy")
        toy.cache(rewind=2, page_size=page_size, threads=threads).load(path).save(copy)
        assert copy.read_bytes() == path.read_bytes()

    other = toy.cache(rewind=2)
    loaded = other.load(path)
    assert (len(loaded), loaded.tokens) == (151, list(range(150)))
    assert list(map(loaded.rewind_point, range(152))) == list(
        map(sequence.rewind_point, range(152))
    )
    for ids in ([1], range(40), [2]):
        assert_same_bits(toy.run(other, loaded, ids), toy.run(cache, sequence, ids))


@pytest.mark.parametrize("format", FORMATS)
def test_stored_values_are_the_same_under_any_page_size(path, format):
    toy = Toy([layer(format)])
    sequence, _ = toy.serve(toy.cache(), range(1500))
    sequence.save(path)
    for page_size in (7, 16, 64):
        loaded = toy.cache(page_size=page_size, threads=2).load(path)
        assert_same_bits(loaded.read(0), sequence.read(0))


def test_another_process_goes_on_without_recomputing(path):
    toy = Toy(every_kind("float16"), STATES)
    cache = toy.cache()
    sequence, _ = toy.serve(cache, range(100))
    sequence.save(path)
    script = f"""
        toy = Toy(every_kind("float16"), STATES)
        cache = toy.cache()
        cache.load({str(path)!r})
        sequence = cache.sequence(range(101))
        print(len(sequence), b"".join(x.tobytes() for x in toy.run(cache, sequence, [100])).hex())
    """
    expected = b"".join(x.tobytes() for x in toy.run(cache, sequence, [100]))
    assert run_python(script, "from toy import *").split() == ["100", expected.hex()]


def test_an_empty_sequence_and_one_without_ids_come_back(path):
    toy = Toy([layer()], STATES)
    cache = toy.cache()
    cache.sequence().save(path)
    assert_same_bits(toy.run(cache, cache.load(path), [5]), toy.run(cache, cache.sequence(), [5]))
    cache = Toy([layer()]).cache()
    with cache.step({(sequence := cache.sequence()): 3}) as step:
        step.write(0, *toy.inputs(0, [1, 2, 3]))
    sequence.save(path)
    loaded = cache.load(path)
    assert loaded.tokens == []
    assert_same_bits(loaded.read(0), toy.inputs(0, [1, 2, 3]))


def test_the_record_wins_over_resident_pages_with_other_bits(path):
    toy = Toy([layer()])
    toy.serve(toy.cache(), range(70))[0].save(path)
    cache = toy.cache()
    with cache.step({(resident := cache.sequence()): list(range(70))}) as step:
        step.write(0, *toy.inputs(0, [*range(69), 0]))
    assert_same_bits(cache.load(path).read(0), toy.inputs(0, range(70)))
    assert_same_bits(resident.read(0), toy.inputs(0, [*range(69), 0]))


def test_a_sequence_larger_than_memory_is_saved_from_spill_and_loaded_into_it(path):
    toy = Toy([layer()])
    options = {"memory": "32KiB", "spill": pagedkv.Spill(path.parent)}
    toy.serve(toy.cache(**options), range(600))[0].save(path)
    cache = toy.cache(**options)
    loaded = cache.load(path)
    assert cache.stats().spilled_bytes > 3 * cache.stats().used_bytes
    assert_same_bits(loaded.read(0), toy.inputs(0, range(600)))


def test_saving_and_loading_take_little_memory_of_their_own(path):
    script = f"""
        def peak():  # Unlike ru_maxrss, it does not start at the parent's.
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        toy = Toy([layer(kv_heads=4, head_dim=256)] * 4)
        cache = toy.cache(memory="256MiB")
        sequence, (k, v) = cache.sequence(), toy.inputs(0, range(128))
        for _ in range(64):
            with cache.step({{sequence: 128}}) as step:
                for index in range(4):
                    step.write(index, k, v)
        before = peak()
        sequence.save({str(path)!r})
        sequence.close()
        cache.load({str(path)!r})
        print(peak() - before)
    """
    assert int(run_python(script, "from toy import *")) < 8 * 1024
    assert path.stat().st_size > 128 << 20


BASE = layer("float8_e4m3", rope=pagedkv.Rope())


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"format": "float8_e5m2"}, "format=float8_e4m3.*format=float8_e5m2"),
        ({"kv_heads": 4, "head_dim": 16}, "kv_heads=2.*kv_heads=4"),
        ({"value_format": "int8"}, "value_format="),
        ({"key_scale": 2.0}, "key_scale=1.*key_scale=2"),
        ({"value_scale": 0.5}, "value_scale=1.*value_scale=0.5"),
        ({"key_center": np.ones((2, 32))}, "no key_center.*key_center=[0-9a-f]{32}"),
        ({"window": 100}, "window=none.*window=100"),
        ({"rope": None}, "rope=10000.*rope=none"),
        ({"rope": pagedkv.Rope(theta=500)}, "rope=10000.*rope=500"),
        ({"rope": pagedkv.Rope(interleaved=True)}, "rope.interleaved=0"),
    ],
)
def test_another_layer_is_named(path, change, cause):
    toy = Toy([layer(), BASE])
    toy.serve(toy.cache(), range(5))[0].save(path)
    with pytest.raises(pagedkv.BadRecord, match=f"layers.1 has .{cause}"):
        Toy([layer(), dataclasses.replace(BASE, **change)]).cache().load(path)


def test_a_record_needs_the_center_and_spread_that_it_was_saved_with(path):
    center, spread = np.random.default_rng(0).uniform(1, 2, (2, 2, 32))
    toy = Toy([layer("int8", key_center=center, key_spread=spread)])
    sequence, _ = toy.serve(toy.cache(), range(70))
    sequence.save(path)
    np.testing.assert_array_equal(toy.cache().load(path).read(0), sequence.read(0))
    for constants, cause in [
        ({}, "key_center=.*no key_center"),
        ({"key_center": center}, "key_spread=.*key_spread="),
        ({"key_center": -center, "key_spread": spread}, "key_center=.*key_center="),
    ]:
        with pytest.raises(pagedkv.BadRecord, match=f"layers.0 has .{cause}"):
            Toy([layer("int8", **constants)]).cache().load(path)


def test_another_model_is_named(path):
    toy = Toy([layer("bfloat16")], STATES)
    toy.serve(toy.cache(), range(5))[0].save(path)
    zeros = pagedkv.State((3,), "int16")
    for cache, cause in [
        (toy.cache(model_id="tuned"), 'model_id is "toy".*"tuned"'),
        (toy.cache(model_id=None), 'model_id is "toy"'),
        (Toy([layer("float16")], STATES).cache(), "format=bfloat16.*format=float16"),
        (Toy(toy.layers * 2, STATES).cache(), 'layers is "1".*"2"'),
        (Toy(toy.layers).cache(), 'states is "2".*"0"'),
        (Toy(toy.layers, [STATES[0], zeros]).cache(), "states.1 has .initial="),
    ]:
        with pytest.raises(pagedkv.BadRecord, match=cause):
            cache.load(path)


def framed(header):
    return struct.pack("<Q", len(header)) + header


def with_a_new_type(record):
    return record.replace(b'"dtype":"F16"', b'"dtype":"C64"')


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda good: b"", "cut short"),
        (lambda good: good[:100], "cut short"),
        (lambda good: good[:-1], "cut short"),
        (lambda good: good + b"\0", "follow its end"),
        (lambda good: good[:-1] + bytes([good[-1] ^ 1]), "checksum of tensor layers.0.values"),
        (lambda good: good.replace(b'"length":"5"', b'"length":"4"'), "header's checksum"),
        (lambda good: good.replace(b'"version":"1"', b'"version":"2"'), "version is 2, newer"),
        (with_a_new_type, "unknown dtype"),
        (lambda good: with_a_new_type(good).replace(b'sion":"1"', b'sion":"2"'), "is 2, newer"),
        (lambda good: with_a_new_type(good).replace(b'"pagedkv"', b'"another"'), "foreign"),
        (lambda good: framed(b'{"__metadata__":null}'), "foreign"),
        (lambda good: b"just some text, not a record", "not a record"),
        (lambda good: framed(json.dumps({"__metadata__": {"format": "pt"}}).encode()), "foreign"),
        (lambda good: framed(b" " * (16 << 20) + b"{}"), "limit of 16 MiB"),
        (lambda good: framed(b'{"a":{"shape":' + b"[" * 10**6), "nesting limit of 3"),
        (lambda good: framed(b'{"a":' * 10**6), "nesting limit of 3"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(path, damage, cause):
    toy = Toy([layer()])
    cache = toy.cache()
    toy.serve(cache, range(5))[0].save(path)
    path.write_bytes(damage(path.read_bytes()))
    before = cache.stats()
    with pytest.raises(pagedkv.BadRecord, match=f"{path.name}: .*{cause}"):
        cache.load(path)
    assert cache.stats() == before


def test_bad_paths_and_handles_are_refused(path):
    cache = Toy([layer()]).cache()
    sequence = cache.sequence()
    for call in (cache.load, sequence.save):
        with pytest.raises(pagedkv.IoError, match="absent") as raised:
            call(path / "absent")
        assert raised.value.errno == errno.ENOENT
        with pytest.raises(pagedkv.IoError):
            call(path.parent)
        for bad in (None, 3, "", "a\0b"):
            with pytest.raises(pagedkv.InvalidArgument, match="path"):
                call(bad)
    assert list(path.parent.iterdir()) == []
    sequence.close()
    with pytest.raises(pagedkv.InvalidArgument, match="closed"):
        sequence.save(path)
    external = Toy([layer()]).cache(device="external", threads=None)
    for call in (external.load, external.sequence().save):
        with pytest.raises(pagedkv.InvalidArgument, match="external"):
            call(path)


def test_values_that_are_not_numbers_survive(path):
    cache = Toy([layer()]).cache()
    k = np.resize(np.float32([np.nan, np.inf, -0.0]), (3, 2, 32))
    with cache.step({(sequence := cache.sequence()): 3}) as step:
        step.write(0, k, -k)
    sequence.save(path)
    assert_same_bits(cache.load(path).read(0), sequence.read(0))
