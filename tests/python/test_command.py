import json
import os
import re

import pytest
import safetensors

import pagedkv
from binding import append, filled, make_cache, random_qkv
from command import run, run_json


def test_info_agrees_with_the_package():
    info = run_json("info")
    assert info["version"] == pagedkv.__version__
    assert info["cpu_target"] == pagedkv._core.cpu_target()
    assert "cpu" in info["back_ends"]
    assert json.loads(run("--json", "info").stdout) == info
    assert re.search(f"^cpu target: +{info['cpu_target']}$", run("info").stdout, re.MULTILINE)
    assert run("--version").stdout == f"pagedkv {pagedkv.__version__}\n"


def test_info_follows_the_chosen_target(monkeypatch):
    worst = run_json("info")["cpu_targets"][-1]
    monkeypatch.setenv("PAGEDKV_CPU_TARGET", worst)
    assert run_json("info")["cpu_target"] == worst
    monkeypatch.setenv("PAGEDKV_CPU_TARGET", "abacus")
    assert "abacus" in run_json("info", status=2)["error"]


def test_help():
    assert "Exit codes" in run("--help").stdout
    assert "--json" in run("info", "--help").stdout
    assert "info" in run(status=2).stderr


@pytest.mark.parametrize("arguments", [["dance"], ["info", "dance"], ["info", "--dance"]])
def test_a_bad_argument_is_named(arguments):
    done = run(*arguments, status=2)
    assert (done.stdout, "dance" in done.stderr) == ("", True)
    assert "dance" in run_json(*arguments, status=2)["error"]


@pytest.fixture
def record(tmp_path):
    filled(make_cache(model_id="tiny"), 37).save(tmp_path / "a.safetensors")
    return tmp_path / "a.safetensors"


def test_inspect_agrees_with_safetensors(record):
    shown = run_json("inspect", record)
    assert (shown["version"], shown["kind"], shown["model_id"]) == (1, "sequence", "tiny")
    assert (shown["length"], shown["bytes"]) == (37, record.stat().st_size)
    with safetensors.safe_open(record, "numpy") as file:
        assert shown["metadata"] == file.metadata()
        names = file.keys()
        shapes = {name: file.get_slice(name).get_shape() for name in names}
    assert {tensor["name"]: tensor["shape"] for tensor in shown["tensors"]} == shapes
    assert all(f"\n  {name} " in run("inspect", record).stdout for name in shapes)


def test_only_verify_reads_the_data(record):
    assert run_json("verify", record)["sound_bytes"] == record.stat().st_size
    data = bytearray(record.read_bytes())
    data[len(data) // 2] ^= 1
    record.write_bytes(data)
    run("inspect", record)
    assert "checksum" in run("verify", record, status=1).stdout


def test_verify_goes_through_a_whole_store(tmp_path):
    cache = make_cache(model_id="tiny", stores=[pagedkv.DirectoryStore(tmp_path)])
    append(cache, cache.sequence(), *random_qkv(1000), ids=range(1000))
    cache.flush()
    entries = sorted(tmp_path.glob("*.pagedkv"))
    assert run_json("verify", tmp_path)["sound_records"] == len(entries) > 2
    entries[1].write_bytes(entries[1].read_bytes()[:-1])
    (tmp_path / os.fsdecode(b"z\xff\x1b")).write_text("not a record")
    report = run_json("verify", tmp_path, status=1)
    assert report["sound_records"] == len(entries) - 1
    assert [problem["file"] for problem in report["problems"]] == [entries[1].name, "z\ufffd\x1b"]


@pytest.mark.parametrize("subcommand", ["inspect", "verify"])
def test_exit_codes_tell_the_problems_apart(subcommand, tmp_path):
    assert "required" in run(subcommand, status=2).stderr
    assert "No such file" in run_json(subcommand, tmp_path / "file", status=3)["error"]
    (tmp_path / "file").write_text("not a record")
    run(subcommand, tmp_path / "file", status=1)
