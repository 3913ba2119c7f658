"""What scripts/gpu-check concludes, in a copy of the scripts with stand-ins for every tool."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not shutil.which("timeout"), reason="needs GNU coreutils")

TOOLS = {
    "nvidia-smi": "echo GPU 0: Stand-in",
    "nvcc": "",
    "cmake": "",
    "ctest": "echo '<testcase/>' >build-gpu/ctest.xml",
    "compute-sanitizer": "echo '<testcase/>' >build-gpu/ctest.xml",
    "python3": "",
}


@pytest.fixture
def check(tmp_path):
    for folder in ("scripts", "cmake"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for folder in ("bin", "src", "python", ".deps/offline"):
        (tmp_path / folder).mkdir(parents=True)
    stamp = ". scripts/lib/setup/offline.sh; offline_stamp >.deps/offline/prepared"
    subprocess.run(["bash", "-c", f"ROOT=$PWD; {stamp}"], cwd=tmp_path, check=True)

    def run(*stages, seconds=570, tools=()):
        for name, body in (TOOLS | dict(tools)).items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
        done = subprocess.run(
            [tmp_path / "scripts/gpu-check", *stages],
            env={"PATH": path, "PAGEDKV_GPU_CHECK_SECONDS": str(seconds)},
            capture_output=True,
            text=True,
        )
        rows = done.stdout.partition("Stand-in\n")[2].splitlines()
        outcomes = {row.split()[0]: row.partition(" s  ")[2] for row in rows}
        return done.returncode, outcomes or done.stderr

    return run


def test_every_stage_passes_if_its_tools_do(check):
    stages = ("build", "tests", "python", "models", "bench", "sanitizer")
    assert check() == (0, dict.fromkeys(stages, "passed"))


def test_no_gpu_is_a_clear_failure(check):
    status, message = check(tools={"nvidia-smi": "exit 9"})
    assert status == 1
    assert "there is no GPU to check" in message


def test_dependencies_for_other_versions_are_refused(check, tmp_path):
    recipe = tmp_path / "cmake/GTest.cmake"
    recipe.write_text(recipe.read_text().replace("VERSION 1.", "VERSION 0."))
    status, message = check()
    assert status == 1
    assert "Run scripts/gpu-check --prepare" in message


def test_nothing_follows_a_failed_build(check):
    failed = {"build": "FAILED. See build-gpu/build.log"}
    assert check(tools={"cmake": '[ "$1" != --build ]'}) == (1, failed)


@pytest.mark.parametrize(
    ("tool", "body", "stage"),
    [
        ("ctest", "exit 8", "tests"),
        ("ctest", "echo '<skipped/>' >build-gpu/ctest.xml", "tests"),
        ("python3", 'case "$*" in *--ignore*) exit 1; esac', "python"),
        ("python3", 'case "$*" in *--ignore*) ;; *test_models*) exit 1; esac', "models"),
        ("python3", '[ "$2" != bench.gpu ]', "bench"),
        ("compute-sanitizer", "exit 1", "sanitizer"),
    ],
)
def test_a_failed_stage_fails_the_check_and_the_others_still_run(check, tool, body, stage):
    status, outcomes = check(tools={tool: body})
    assert status == 1
    assert outcomes.pop(stage).startswith("FAILED")
    assert list(outcomes.values()) == ["passed"] * 5


def test_what_a_missing_torch_leaves_out_is_named(check):
    status, outcomes = check(tools={"python3": 'case "$2" in *torch*) exit 1; esac'})
    assert status == 0
    assert outcomes["tests"] == "passed"
    assert "no torch that can use the GPU, so the Python binding" in outcomes["python"]
    assert "no torch that can use the GPU, so nothing is measured" in outcomes["bench"]


def test_an_old_transformers_skips_only_its_own_tests(check):
    status, outcomes = check(tools={"python3": 'case "$1" in *transformers*) exit 1; esac'})
    assert status == 0
    assert "the adapter goes untested" in outcomes.pop("models")
    assert set(outcomes.values()) == {"passed"}


def test_a_sanitizer_that_cannot_attach_is_skipped(check):
    status, outcomes = check(tools={"compute-sanitizer": "echo Device not supported; exit 1"})
    assert status == 0
    assert "memory accesses go unchecked" in outcomes["sanitizer"]


def test_running_out_of_time_is_no_pass(check):
    status, outcomes = check("tests", seconds=0)
    assert status == 1
    assert outcomes["build"].startswith("OUT OF TIME")
