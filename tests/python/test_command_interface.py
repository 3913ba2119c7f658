"""The command's flags and JSON keys are permanent. Names may be added here, but never changed."""

import re

import pytest

from binding import filled, make_cache
from command import run, run_json

FLAGS = {
    "": "--version",
    "info": "",
    "inspect": "",
    "verify": "",
    "replay": "--capacity-blocks --memory --model --format --page-size --plot"
    " --bytes-per-token --block-size",
}


def test_subcommands():
    listed = run("--help").stdout.partition("Subcommands:")[2]
    assert set(re.findall(r"^  (\w+)", listed, re.MULTILINE)) == set(FLAGS) - {""}


@pytest.mark.parametrize("subcommand", FLAGS)
def test_flags(subcommand):
    shown = run(*subcommand.split(), "--help").stdout
    flags = re.findall(r"^ {1,10}(?:-\w, ?)?(--[\w-]+)", shown, re.MULTILINE)
    assert set(flags) == {"--help", "--json", *FLAGS[subcommand].split()}


def test_json_keys(tmp_path):
    record, trace = tmp_path / "record", tmp_path / "trace"
    filled(make_cache(), 3).save(record)
    trace.write_text('{"tokens": [1, 2]}\n')

    assert set(run_json("info")) == {
        "version",
        "cpu_target",
        "cpu_targets",
        "back_ends",
        "available_cpus",
        "memory_limit",
    }
    inspected = run_json("inspect", record)
    assert set(inspected) == {
        "path",
        "version",
        "kind",
        "model_id",
        "length",
        "bytes",
        "metadata",
        "tensors",
    }
    assert set(inspected["tensors"][0]) == {"name", "dtype", "shape"}
    verified = run_json("verify", trace, status=1)
    assert set(verified) == {"path", "sound_records", "sound_bytes", "problems"}
    assert set(verified["problems"][0]) == {"file", "problem"}
    assert set(run_json("replay", trace, "--capacity-blocks", "3")[0]) == {
        "capacity_blocks",
        "hit_blocks",
        "total_blocks",
        "hit_rate",
        "evicted_pages",
        "unused_slots",
        "unused_share",
    }
    trace.write_text('{"hash_ids": [1]}\n')
    assert list(run_json("replay", trace, "--memory", "1GiB", "--bytes-per-token", "8")[0])[
        -4:
    ] == [
        "bytes_per_token",
        "assumed_block_size",
        "bytes_per_token_basis",
        "model_warnings",
    ]
    assert set(run_json("inspect", tmp_path / "absent", status=3)) == {"error"}
