"""Files that are deep, large or hostile to a terminal."""

import json
import os
import struct
import subprocess

import pytest

from binding import filled, make_cache
from command import PROGRAM, run, run_json

CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 8, "dtype": "float16"}
REQUEST = {"hash_ids": [1]}


def with_field(fields, text):
    """The ignored field comes first, so that a reader which copies it as it goes does so."""
    return '{"ignored": ' + text + ", " + json.dumps(fields)[1:]


@pytest.fixture
def replay(tmp_path):
    def arguments(trace=None, config=None):
        (tmp_path / "trace").write_text(trace or json.dumps(REQUEST))
        (tmp_path / "config.json").write_text(config or json.dumps(CONFIG))
        return ["replay", tmp_path / "trace", "--memory", "1MiB", "--model", tmp_path]

    return arguments


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_nesting_has_a_limit(replay, opening, closing):
    def nested(fields, depth):
        return "\n\n" + with_field(fields, opening * (depth - 1) + "0" + closing * (depth - 1))

    assert run_json(*replay(nested(REQUEST, 1000), nested(CONFIG, 1000))) == run_json(*replay())
    for depth in (30_000, 1001):
        for files, status in (
            ({"trace": nested(REQUEST, depth)}, 1),
            ({"config": nested(CONFIG, depth)}, 2),
        ):
            error = run_json(*replay(**files), status=status)["error"]
            assert "line 3" in error
            assert "1000 levels" in error


def test_brackets_in_strings_are_not_nesting(replay):
    text = json.dumps('\\"' + "[{" * 2000)
    files = with_field(REQUEST, text), with_field(CONFIG, text)
    assert run_json(*replay(*files)) == run_json(*replay())


def test_a_config_has_a_limit_of_size(replay):
    config = json.dumps(CONFIG) + ("\n" + " " * 2**20) * 16
    assert "16 MiB" in run_json(*replay(config=config), status=2)["error"]


def finish(*arguments):
    """In quadratic time, the inputs below take many minutes."""
    return subprocess.run([PROGRAM, *arguments], capture_output=True, check=True, timeout=60).stdout


MANY = {f"{i:06}": "" for i in range(150_000)}


@pytest.mark.parametrize(("name", "fields"), [("trace", REQUEST), ("config", CONFIG)])
def test_many_keys_are_read_in_linear_time(replay, name, fields):
    assert finish(*replay(**{name: with_field(fields, json.dumps(MANY))})) == finish(*replay())


def record_with(path, metadata):
    """A sound record with more fields in its header."""
    xxhash = pytest.importorskip("xxhash")
    filled(make_cache(), 3).save(path)
    data = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    header, body = json.loads(data[8:end]), bytearray(data[end:])
    header["__metadata__"] |= metadata
    text = json.dumps(header).encode()
    front = struct.pack("<Q", len(text)) + text
    checksums = header["checksums"]["data_offsets"][0]
    struct.pack_into("<Q", body, checksums, xxhash.xxh3_64_intdigest(front))
    path.write_bytes(front + body)
    return path


def test_many_fields_of_a_record_are_printed_in_linear_time_and_space(tmp_path):
    shown = finish("inspect", record_with(tmp_path / "record", MANY | {"x" * 10_000: "long"}))
    assert b"149999:" in shown
    assert len(shown) < 300 * len(MANY)


STEERING = "\x1b\x7f\x80\x9b\x9d\u061c\u200f\u2028\u202e\u2066"


def printed(*arguments):
    done = subprocess.run([PROGRAM, *arguments], capture_output=True)
    return (done.stdout + done.stderr).decode()


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_nothing_that_is_printed_steers_a_terminal(tmp_path, replay, flags):
    word = f"é{STEERING}ü"
    folder = tmp_path / word
    folder.mkdir()
    filled(make_cache(), 3).save(folder / "record")
    (folder / word).write_text("not a record")
    (folder / os.fsdecode(b"bare\x9b")).write_text("not a record")
    outputs = [
        printed("inspect", folder / "record", *flags),
        printed("inspect", folder / word, *flags),
        printed("verify", folder, *flags),
        printed("info", word, *flags),
        printed(*replay(config=json.dumps(CONFIG | {"dtype": word})), *flags),
        printed(*replay(trace='{"é\x9bü'), *flags),
    ]
    for output in outputs:
        assert not set(output) & set(STEERING), output
        assert "é" in output


def test_json_keeps_the_value_that_text_masks(tmp_path):
    path = tmp_path / f"a{STEERING}ü"
    filled(make_cache(), 3).save(path)
    assert run_json("inspect", path)["path"] == str(path)
    assert f"a{'?' * len(STEERING)}ü\n" in run("inspect", path).stdout
