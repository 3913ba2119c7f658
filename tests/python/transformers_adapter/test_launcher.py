"""`python -m pagedkv.transformers`, on programs that know nothing of pagedkv."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch
from launcher import LAUNCHER, counts
from tiny_models import build, prompt

from pagedkv.transformers._launch.command import _checked, open_store
from valkey_servers import Authority, Server, url_of


def launch(folder, *words, **options):
    command = [sys.executable, *LAUNCHER, *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)


def write(path, code):
    path.write_text(textwrap.dedent(code))


def test_a_script_gets_stocks_results_from_each_model_that_it_loads(tmp_path):
    for kind in ("llama", "bloom"):
        build(kind).save_pretrained(tmp_path / kind)
    script = f"""
        import os, torch
        from transformers import AutoModelForCausalLM

        ids = torch.tensor({prompt(70).tolist()})
        model = AutoModelForCausalLM.from_pretrained("llama", dtype="bfloat16").float()
        print(model.generate(ids, max_new_tokens=3).tolist())
        with torch.no_grad():
            print(model(ids).logits.argmax(-1).tolist())
        bloom = AutoModelForCausalLM.from_pretrained("bloom")
        print(bloom.generate(ids, max_new_tokens=3).tolist(), flush=True)
        os._exit(3)
    """
    write(tmp_path / "script.py", script)
    done = launch(tmp_path, "--memory", "64MiB", "--store", "kv", "script.py")
    assert done.returncode == 3, done.stderr
    model = build("llama").bfloat16().float()
    model.model.rotary_emb = build("llama").model.rotary_emb  # Loading leaves it in float32.
    with torch.no_grad():
        expected = [
            model.generate(prompt(70), max_new_tokens=3),
            model(prompt(70)).logits.argmax(-1),
            build("bloom").generate(prompt(70), max_new_tokens=3),
        ]
    assert done.stdout.splitlines() == [str(x.tolist()) for x in expected]
    assert counts(done.stderr) == (70 + 2 + 1, 69)
    assert "BloomForCausalLM runs without pagedkv" in done.stderr
    assert (tmp_path / "kv").is_dir()


REPORT = """
    #!{python}
    import sys
    print(__name__, sys.argv[1:], input(), "torch" in sys.modules, sys.customised)
"""


@pytest.mark.parametrize("start", [["report.py"], ["-m", "report"], ["report"], ["--", "report"]])
def test_a_program_runs_as_it_would_alone(start, tmp_path):
    (tmp_path / "bin").mkdir()
    for path in (tmp_path / "report.py", tmp_path / "bin/report"):
        path.write_text(textwrap.dedent(REPORT).lstrip().format(python=sys.executable))
    (tmp_path / "bin/report").chmod(0o755)
    write(tmp_path / "bin/sitecustomize.py", "import sys; sys.customised = 'yes'")
    environment = os.environ | {
        name: os.pathsep.join([str(tmp_path / "bin"), os.environ.get(name, "")]).rstrip(os.pathsep)
        for name in ("PATH", "PYTHONPATH")
    }
    arguments = ["--format", "x", "-m", "--", "a b", "-h"]
    done = launch(tmp_path, "--frozen", *start, *arguments, input="typed", env=environment)
    assert done.stdout == f"__main__ {arguments} typed False yes\n", done.stderr
    assert done.stderr == "pagedkv: 0 tokens computed, 0 reused (no model was enabled)\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_program_and_the_counts_still_appear(number, tmp_path):
    script = """
        import signal, time
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        print("ready", flush=True)
        time.sleep(600)
    """
    write(tmp_path / "wait.py", script)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *LAUNCHER, "wait.py"]
    # The tests may run in the background, where a shell has them ignore SIGINT.
    apart = {"start_new_session": True, "preexec_fn": lambda: signal.signal(number, signal.SIG_DFL)}
    with subprocess.Popen(command, cwd=tmp_path, **apart, **pipes) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        launcher.send_signal(number)
        assert counts(launcher.communicate(timeout=60)[1]) == (0, 0)
    assert launcher.returncode == 128 + number


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give a script"),
        (["missing.py"], "missing.py is neither"),
        (["--format", "int7", "true"], "int7"),
        (["--calibrate", "true"], "--calibrate needs"),
        (["--memory", "plenty", "true"], "--memory"),
        (["--window", "4", "true"], "sinks"),
        (["--no-reuse", "--keep-hidden", "true"], "unused"),
        (["--store", "http://x", "true"], "valkey://"),
    ],
)
def test_a_bad_command_line_is_refused_before_anything_runs(words, message, tmp_path):
    done = launch(tmp_path, *words)
    assert done.returncode == 2 and message in done.stderr.splitlines()[-1], done.stderr


def test_the_certificates_of_a_store_are_found_from_any_directory(tmp_path, monkeypatch):
    (folder := tmp_path / "a & b+c").mkdir()
    authority = Authority(folder)
    with Server(tmp_path, authority=authority) as server:
        files = {name: os.path.relpath(x, folder) for name, x in authority.options().items()}
        monkeypatch.chdir(folder)
        [place] = _checked({"store": [url_of(server, **files)]})["stores"]
        monkeypatch.chdir("/")
        assert open_store(place).put(["key"], [b"value"]) == [True]
