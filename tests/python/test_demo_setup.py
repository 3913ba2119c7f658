"""The demo's first run, in a copy of the scripts, with stand-ins for uv, CMake and the packages."""

import os
import shutil
import signal
import subprocess
import sysconfig
import time
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Each notes its call. A test adds to them through the variables ON_INSTALL and ON_BUILD.
UV = """
case "$*" in
  *"pip show"*) exit 1 ;;
  *"--torch-backend cpu"*) exit ${CPU_INDEX_STATUS:-0} ;;
  *installed-transformers*) eval "$ON_INSTALL" ;;
esac"""
CMAKE = r"""
if [ "$1" = --version ]; then echo cmake version 3.25.1; exit; fi
mkdir -p build-venv/python/pagedkv build-venv/bin build-venv/src
case "$*" in
  *_core) eval "$ON_BUILD" && touch build-venv/python/pagedkv/_core.so ;;
  *pagedkv_command) cp "$(which echo)" build-venv/bin/pagedkv ;;
  *) printf '%s\n' "$@" PAGEDKV_WERROR:BOOL=OFF |
       sed 's/^-D//; s/CUDA=/CUDA:STRING=/; s/NATIVE=/NATIVE:BOOL=/' >build-venv/CMakeCache.txt
     touch build-venv/build.ninja ;;
esac"""
# Stands for a job's long-running grandchild, and leaves its process id in the file named.
HANG = "sh -c 'echo $$ >{0}.new; mv {0}.new {0}; exec sleep 60'"


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    shutil.copytree(ROOT / "scripts", root / "scripts")
    shutil.copy(ROOT / "pyproject.toml", root)
    venv.create(root / ".venv", symlinks=True)
    for name, body in {"uv": UV, "cmake": CMAKE}.items():
        tool = root / ".venv/bin" / name
        tool.write_text(f'#!/bin/sh\necho {name} "$@" >>calls\n{body}\n')
        tool.chmod(0o755)
    return root


def start(checkout, *command, **variables):
    return subprocess.Popen(
        command,
        cwd=checkout,
        env={"PATH": os.environ["PATH"], "CPU_INDEX_STATUS": "1", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A test that runs in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def run_setup(checkout, function, **variables):
    """Returns what it printed, and the calls of the stand-ins."""
    (checkout / "calls").write_text("")
    script = f". scripts/lib/setup/setup.sh; {function}"
    process = start(checkout, "bash", "-euc", script, **variables)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 0, output
    return output, (checkout / "calls").read_text()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid_file):
    try:
        return ") Z " in Path("/proc", pid_file.read_text().strip(), "stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_it_builds_while_it_installs_and_a_signal_stops_both(checkout, number, status):
    hooks = {"ON_INSTALL": HANG.format("installer"), "ON_BUILD": HANG.format("compiler")}
    demo = start(checkout, "scripts/demo", **hooks)
    jobs = [checkout / "installer", checkout / "compiler"]
    wait_until(lambda: all(job.exists() for job in jobs))
    assert not any(map(has_ended, jobs))
    # This is said while that installation is still running.
    assert any("CUDA build comes next" in line for line in demo.stdout)
    demo.send_signal(number)
    output = demo.communicate(timeout=30)[0]
    assert demo.returncode == status
    assert "Traceback" not in output
    wait_until(lambda: all(map(has_ended, jobs)))


@pytest.mark.parametrize(
    ("failing", "other", "message"),
    [
        ("ON_BUILD", "ON_INSTALL", "error: building pagedkv failed"),
        ("ON_INSTALL", "ON_BUILD", "error: installing torch and Transformers failed"),
    ],
)
def test_a_failure_of_one_job_is_shown_and_stops_the_other(checkout, failing, other, message):
    failure = "until [ -e other ]; do sleep 0.02; done; echo [1/2] Step; echo No space left; exit 1"
    demo = start(checkout, "scripts/demo", **{failing: failure, other: HANG.format("other")})
    output = demo.communicate(timeout=30)[0]
    assert demo.returncode == 1
    assert "No space left" in output.partition(message)[2]
    assert "[1/2]" not in output
    wait_until(lambda: has_ended(checkout / "other"))


@pytest.mark.parametrize("on_terminal", [False, True])
def test_progress_is_one_changing_line_on_a_terminal_and_plain_lines_in_a_pipe(
    monkeypatch, on_terminal
):
    monkeypatch.syspath_prepend(ROOT / "scripts/lib/demo")
    import jobs
    import progress

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "TERMINAL_INTERVAL" if on_terminal else "PIPE_INTERVAL", 0.01)
    reader, writer = os.openpty() if on_terminal else os.pipe()
    with open(reader, "rb", buffering=0) as screen, open(writer, "w") as stderr:
        monkeypatch.setattr("sys.stderr", stderr)
        command = "echo Chatter; echo [3/7] Building; sleep 60"
        with progress.Progress() as shown, jobs.Job("building", command, shown):
            seen = b""
            while seen.count(b"] building (step 3 of 7)") < 2:
                seen += screen.read(4096)
    assert b"Chatter" not in seen
    assert (b"\n" in seen, b"\r\033[K" in seen) == (not on_terminal, on_terminal)


def test_a_wrong_file_is_named_before_anything_is_installed(checkout):
    assert "cannot read absent" in start(checkout, "scripts/demo", "absent").communicate()[0]
    assert (checkout / "calls").read_text() == "uv --version\n"


def test_torchs_cpu_build_comes_without_a_note(checkout):
    output, calls = run_setup(checkout, "setup_tools transformers", CPU_INDEX_STATUS="0")
    assert "CUDA" not in output
    assert calls.count("installed-transformers") == 1


def test_a_package_that_was_half_installed_is_forgotten(checkout):
    site = Path(sysconfig.get_path("purelib", "venv", {"base": checkout / ".venv"}))
    for name, last_file in [("whole-1.dist-info", "INSTALLER"), ("half-1.dist-info", "METADATA")]:
        (site / name).mkdir()
        (site / name / last_file).touch()
    run_setup(checkout, "setup_tools")
    assert [path.name for path in site.iterdir()] == ["whole-1.dist-info"]


def test_the_tests_get_every_kernel_and_the_demo_then_keeps_them(checkout):
    def configures(function):
        calls = run_setup(checkout, function, PAGEDKV_CUDA="OFF")[1]
        return [word for word in calls.split() if word.startswith("-DPAGEDKV_NATIVE")]

    assert configures("setup_for_demo") == ["-DPAGEDKV_NATIVE=ON"]
    assert configures("setup_for_demo") == []
    assert configures("setup") == ["-DPAGEDKV_NATIVE=OFF"]
    assert configures("setup_for_demo") == []


@pytest.mark.parametrize("function", ["setup_for_demo", "setup"])
def test_the_command_is_built_on_first_use_and_when_the_library_changes(checkout, function):
    def builds():
        assert start(checkout, ".venv/bin/pagedkv", "a  b").communicate()[0].endswith("a  b\n")
        return (checkout / "calls").read_text().count("pagedkv_command")

    assert "pagedkv_command" not in run_setup(checkout, function)[1]
    assert [builds(), builds()] == [1, 1]
    os.utime(checkout / "build-venv/bin/pagedkv", (0, 0))
    (checkout / "build-venv/src/libpagedkv.a").touch()
    assert builds() == 2
