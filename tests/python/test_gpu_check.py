"""What scripts/gpu-check concludes, in a copy of the scripts with stand-ins for every tool."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(
    not (shutil.which("timeout") and shutil.which("flock")), reason="needs timeout and flock"
)

STAGES = ("build", "tests", "sanitizer", "python", "models", "bench")
MODULE = "python/pagedkv/_core.so"
PROGRAMS = [f"tests/cuda/{name}_gpu" for name in ("backend", "cache", "ops/operators")]
ONE_PASSED = "echo '[  PASSED  ] 1 test.'"


def cmake_that_links(*files):
    """Its build fails unless it links everything."""
    return f"""[ "$1" = --build ] || exit 0
        echo "$@"
        cd build-gpu && mkdir -p tests/cuda/ops python/pagedkv && touch . {" ".join(files)}
        exit {int({*files} != {MODULE, *PROGRAMS})}"""


TOOLS = {
    "nvidia-smi": "echo GPU 0: Stand-in",
    "nvcc": "",
    "cmake": cmake_that_links(MODULE, *PROGRAMS),
    "ctest": "echo '<testcase/>' >build-gpu/ctest.xml",
    "compute-sanitizer": ONE_PASSED,
    "python3": "",
}


@pytest.fixture
def check(tmp_path):
    for folder in ("scripts", "cmake"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for folder in ("bin", "src", "python", ".deps/offline/wheels"):
        (tmp_path / folder).mkdir(parents=True)
    stamp = ". scripts/lib/setup/offline.sh; offline_stamp >.deps/offline/prepared"
    subprocess.run(["bash", "-c", f"ROOT=$PWD; {stamp}"], cwd=tmp_path, check=True)

    # The package of this wheel works wherever Python finds it.
    with zipfile.ZipFile(tmp_path / ".deps/offline/wheels/transformers.whl", "w") as wheel:
        wheel.writestr("transformers/__init__.py", "PreTrainedModel = None")

    def run(*arguments, seconds=570, tools=(), cwd=None):
        """The status, and each stage's outcome with the last line as "==", or else the error.

        The summary's remarks on a stage are further lines of its outcome.
        """
        for name, body in (TOOLS | dict(tools)).items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
        done = subprocess.run(
            [tmp_path / "scripts/gpu-check", *arguments],
            env={"PATH": path, "PAGEDKV_GPU_CHECK_SECONDS": str(seconds)},
            cwd=cwd,
            capture_output=True,
            text=True,
        )
        rows = re.split(r"\n(?! )", done.stdout.partition("Stand-in\n")[2])[:-1]
        outcomes = {row.split()[0]: row.partition(" s  ")[2] or row[3:] for row in rows}
        return done.returncode, outcomes or done.stderr

    return run


def test_every_stage_passes_if_its_tools_do(check):
    verdict = {"==": "PASSED: tests sanitizer python models bench"}
    assert check() == (0, dict.fromkeys(STAGES, "passed") | verdict)


def test_no_gpu_is_a_clear_failure(check):
    status, message = check(tools={"nvidia-smi": "exit 9"})
    assert status == 1
    assert "there is no GPU to check" in message


@pytest.mark.parametrize(
    ("arguments", "words"), [(["test"], "test is none of"), (["--output"], "needs a folder")]
)
def test_bad_arguments_are_refused(check, arguments, words):
    status, message = check(*arguments)
    assert status == 1
    assert words in message


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("cmake/Pins.cmake", "googletest 1.", "googletest 0."),
        ("pyproject.toml", "transformers==5", "transformers==6"),
    ],
)
def test_dependencies_for_other_versions_are_refused(check, tmp_path, file, old, new):
    recipe = tmp_path / file
    recipe.write_text(recipe.read_text().replace(old, new))
    status, message = check()
    assert status == 1
    assert "Run scripts/gpu-check --prepare" in message


def test_logs_and_results_go_to_the_folder_named(check, tmp_path):
    python = 'if [ "$2" = bench.gpu ]; then echo {} >"$4"; fi'
    status, _ = check("--output", "new folder", tools={"python3": python}, cwd=tmp_path / "src")
    assert status == 0
    files = {file.name for file in (tmp_path / "src/new folder").iterdir()}
    assert files == {"results.json", *(f"{stage}.log" for stage in STAGES)}
    assert not list(tmp_path.glob("build-gpu/*.log"))


@pytest.mark.parametrize(("stage", "target"), [("sanitizer", "gpu_tests"), ("bench", "_core")])
def test_only_what_the_stages_need_is_built(check, tmp_path, stage, target):
    assert check(stage)[0] == 0
    assert f"--target {target} -- -k" in (tmp_path / "build-gpu/build.log").read_text()


@pytest.mark.parametrize(
    ("linked", "not_run"),
    [
        ([], STAGES[1:]),
        ([MODULE], ["tests", "sanitizer"]),
        (PROGRAMS, ["python", "models", "bench"]),
        ([MODULE, *PROGRAMS[1:]], ["sanitizer"]),
    ],
)
def test_a_failed_build_cancels_only_the_stages_that_need_it(check, linked, not_run):
    assert check()[0] == 0  # What this leaves behind must not be used.
    status, outcomes = check(tools={"cmake": cmake_that_links(*linked)})
    assert status == 1
    assert outcomes.pop("==") == f"FAILED: build {' '.join(not_run)}"
    assert outcomes.pop("build") == "FAILED. See build-gpu/build.log"
    for stage in not_run:
        assert outcomes.pop(stage).startswith("NOT RUN")
    assert list(outcomes.values()) == ["passed"] * (5 - len(not_run))


@pytest.mark.parametrize(
    ("tool", "body", "stage"),
    [
        ("ctest", "exit 8", "tests"),
        ("ctest", "echo '<skipped/>' >build-gpu/ctest.xml", "tests"),
        ("python3", 'case "$*" in *--ignore*) exit 1; esac', "python"),
        ("python3", 'case "$*" in *--ignore*) ;; *test_models*) exit 1; esac', "models"),
        ("python3", '[ "$2" != bench.gpu ]', "bench"),
        ("compute-sanitizer", f'{ONE_PASSED}; [ "$2" != memcheck ]', "sanitizer"),
        ("compute-sanitizer", f'{ONE_PASSED}; [ "$2" != racecheck ]', "sanitizer"),
        ("compute-sanitizer", f'{ONE_PASSED}; [ "$2" != synccheck ]', "sanitizer"),
        ("compute-sanitizer", "echo '[  PASSED  ] 0 tests.'", "sanitizer"),
        ("compute-sanitizer", f"echo There is no GPU; {ONE_PASSED}", "sanitizer"),
    ],
)
def test_a_failed_stage_fails_the_check_and_the_others_still_run(check, tool, body, stage):
    status, outcomes = check(tools={tool: body})
    assert status == 1
    assert outcomes.pop("==") == f"FAILED: {stage}"
    assert outcomes.pop(stage).startswith("FAILED")
    assert list(outcomes.values()) == ["passed"] * 5


def test_what_a_missing_torch_leaves_out_is_named(check):
    status, outcomes = check(tools={"python3": 'case "$2" in *torch*) exit 1; esac'})
    assert status == 2
    assert outcomes["=="] == "INCOMPLETE. SKIPPED: python models bench"
    assert outcomes["tests"] == "passed"
    assert "no torch that can use the GPU, so the Python binding" in outcomes["python"]
    assert "no torch that can use the GPU, so nothing is measured" in outcomes["bench"]


def test_a_failure_outweighs_a_skip(check):
    tools = {"python3": 'case "$2" in *torch*) exit 1; esac', "ctest": "exit 8"}
    status, outcomes = check("tests", "bench", tools=tools)
    assert (status, outcomes["=="]) == (1, "FAILED: tests. SKIPPED: bench")


@pytest.mark.parametrize("has_its_own", [False, True])
def test_the_transformers_brought_along_stands_in_for_the_models_alone(
    check, tmp_path, has_its_own
):
    python = f"""bare="{sys.executable} -S"
        case "$*" in
          *zipfile* | *PreTrainedModel) $bare "$@" ;;
          *_requirements.py) {str(has_its_own).lower()} || $bare -c 'import transformers' ;;
          *pytest* | *bench*) $bare -c 'import transformers; print("Brought")' 2>/dev/null || : ;;
        esac"""
    assert check("models", "python", "bench", tools={"python3": python})[0] == 0
    users = [log.stem for log in tmp_path.glob("build-gpu/*.log") if "Brought" in log.read_text()]
    assert users == ([] if has_its_own else ["models"])
    assert (tmp_path / "build-gpu/transformers").exists() != has_its_own


def test_a_transformers_that_cannot_work_skips_only_its_own_tests(check):
    status, outcomes = check(tools={"python3": 'case "$*" in *transformers/*) exit 1; esac'})
    assert status == 2
    assert outcomes.pop("==") == "INCOMPLETE. SKIPPED: models"
    assert "the adapter goes untested" in outcomes.pop("models")
    assert set(outcomes.values()) == {"passed"}


def test_a_sanitizer_that_cannot_attach_is_skipped(check):
    status, outcomes = check(tools={"compute-sanitizer": "echo Device not supported; exit 1"})
    assert status == 2
    assert "memory accesses and barriers go unchecked" in outcomes["sanitizer"]


@pytest.mark.parametrize(
    ("tool", "line", "stage", "excused"),
    [
        ("python3", "SKIPPED [3] test_models.py:9: could not import 'PIL'", "models", False),
        ("python3", "SKIPPED [1] test_steps.py:165: needs two GPUs", "python", True),
        ("python3", "SKIPPED [2] conftest.py:53: only for the emulation", "models", True),
        ("ctest", "3: [  SKIPPED ] 2 tests.", "tests", False),
    ],
)
def test_skipped_tests_are_listed_and_are_no_pass(check, tool, line, stage, excused):
    body = f'{TOOLS[tool]}\ncase $1 in -m | --test-dir) echo "{line}"; esac'
    status, outcomes = check(stage, tools={tool: body})
    assert status == (0 if excused else 2)
    outcome = "passed" if excused else "SKIPPED: some of its tests did not run"
    assert outcomes[stage] == f"{outcome}\n    {line}"


def test_the_summary_repeats_the_end_of_the_benchmarks_verdict(check):
    lines = [f"Skipped peer {number}: absent" for number in range(10)] + ["3 of 9 targets met."]
    python = "[ $1 != -m ] || printf '%s\\n' 'A table' " + shlex.join(lines)
    status, outcomes = check("bench", tools={"python3": python})
    assert status == 0
    assert outcomes["bench"].split("\n    ") == ["passed", "(3 more in the log)", *lines[3:]]


def test_memcheck_covers_attention_and_graphs(check, tmp_path):
    assert check("sanitizer", tools={"compute-sanitizer": f'echo "$*"; {ONE_PASSED}'})[0] == 0
    log = (tmp_path / "build-gpu/sanitizer.log").read_text()
    assert {"Attention", "Graphs"} <= {*re.findall(r"memcheck .*operators_gpu .*=(\w+)\.\*", log)}


def test_the_tests_overlap_and_the_benchmark_runs_alone(check):
    # Each of the three waits until all have begun.
    meet = "touch begun.$$; until [ $(ls begun.* | wc -l) = 3 ]; do sleep 0.01; done; touch done.$$"
    alone = "[ $(ls done.* | wc -l) = 3 ] && [ ! -e sanitized ]"
    tools = {
        "ctest": f"{meet}; {TOOLS['ctest']}",
        "python3": f'case "$2" in pytest) {meet} ;; bench.gpu) {alone} ;; esac',
        "compute-sanitizer": f"touch sanitized; {ONE_PASSED}",
    }
    assert check(tools=tools, seconds=60)[0] == 0


def test_a_test_that_hangs_leaves_later_stages_their_time(check):
    # CTest ends when it is interrupted. Its child does not, and holds the GPU's lock.
    hang = "flock gpu sh -c 'trap \"\" INT; sleep 60' >/dev/null 2>&1 & wait"
    tools = {"ctest": hang, "python3": '[ "$2" != bench.gpu ] || flock gpu true'}
    status, outcomes = check("tests", "bench", seconds=6, tools=tools)
    assert (status, outcomes["=="]) == (1, "FAILED: tests")
    assert outcomes["tests"] == "OUT OF TIME. To go on: scripts/gpu-check tests"


def test_running_out_of_time_is_no_pass(check):
    status, outcomes = check("tests", seconds=0)
    assert status == 1
    assert outcomes["build"] == "OUT OF TIME. To go on: scripts/gpu-check tests"


def test_a_sanitizer_that_runs_out_of_time_is_no_pass(check):
    slow = f'[ "$2" != racecheck ] || sleep 60; {ONE_PASSED}'
    status, outcomes = check("sanitizer", seconds=4, tools={"compute-sanitizer": slow})
    assert status == 1
    assert outcomes["sanitizer"].startswith("OUT OF TIME")
