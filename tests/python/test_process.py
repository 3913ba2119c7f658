"""Imports, threads, fork() and resident memory."""

import os
import re
import runpy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pagedkv
from binding import append, assert_close, make_cache, random_qkv, run_python
from reference import attention

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_numpy_is_enough():
    output = run_python("""
        cache = make_cache(states=[pagedkv.State([2], "float32", initial=[1, 2])])
        step = cache.step({cache.sequence([1, 2]): np.arange(3)})
        step.attend(0, *random_qkv(3))
        print(step.state(0).tolist(), {"torch", "transformers"} & set(sys.modules))
    """)
    assert output == "[[1.0, 2.0]] set()\n"


def test_python_loads_its_own_openssl_first():
    output = run_python(
        "print(*[name for name in sys.modules if name in ('_ssl', 'pagedkv._core')])",
        "import pagedkv",
    )
    assert output.split() == ["_ssl", "pagedkv._core"]


def test_threads_share_a_cache():
    cache, qkv = make_cache(), random_qkv(330)
    expected = attention(*qkv)[0]

    def generate(_):
        sequence = cache.sequence(range(300))
        for stop in range(300, 331):
            start = len(sequence)
            out = append(cache, sequence, *(x[start:stop] for x in qkv), ids=range(start, stop))
            assert_close(out, expected[start:stop])
            sequence = sequence.fork()
            cache.drop_cached()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(generate, range(8)))
    assert cache.stats().used_bytes == 0


def test_other_threads_run_during_attend():
    cache, (q, k, v) = make_cache(threads=1), random_qkv(2000)
    step, out = cache.step({cache.sequence(): 2000}), np.empty_like(q)
    step.write(0, k, v)
    may_run, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: may_run.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now only a call that releases the GIL lets the other thread in.
    try:
        other.start()
        may_run.set()
        for _ in range(200):
            step.attend(0, q, out=out)
            if ran.is_set():
                break
        assert ran.is_set()
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_exit_while_a_daemon_thread_attends():
    output = run_python("""
        import threading
        cache, qkv, started = make_cache(), random_qkv(100), threading.Event()
        def serve():
            while True:
                append(cache, cache.sequence(), *qkv)
                started.set()
        threading.Thread(target=serve, daemon=True).start()
        print(started.wait())
    """)
    assert output == "True\n"


@linux_only
def test_kernels_run_on_the_threads_of_torch():
    output = run_python("""
        import os, torch
        results = set()
        def threads_started_by(cache):
            before = len(os.listdir("/proc/self/task"))
            results.add(append(cache, cache.sequence(), *random_qkv(1000)).tobytes())
            return len(os.listdir("/proc/self/task")) - before
        cache = make_cache()
        torch.set_num_threads(1)
        print(threads_started_by(cache))
        torch.set_num_threads(3)
        torch.ones(1 << 20).exp()
        print(threads_started_by(cache))
        torch.set_num_threads(5)
        print(threads_started_by(cache), threads_started_by(make_cache(threads=4)), len(results))
    """)
    assert output.split() == ["0", "0", "2", "3", "1"]


@linux_only
def test_kernels_follow_torch_to_a_preloaded_openmp(tmp_path, monkeypatch):
    (tmp_path / "omp.c").write_text(
        "int regions; void GOMP_parallel(void body(void*), void* data) { ++regions; body(data); }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "omp.c", "-o", "omp.so"], cwd=tmp_path, check=True)
    monkeypatch.setenv("LD_PRELOAD", f"{os.environ.get('LD_PRELOAD', '')} {tmp_path}/omp.so")
    output = run_python("""
        import ctypes, torch
        torch.set_num_threads(2)
        regions = ctypes.c_int.in_dll(ctypes.CDLL(None), "regions")
        regions.value = 0
        filled(make_cache(), 1000)
        print(regions.value > 0)
    """)
    assert output == "True\n"


@pytest.mark.parametrize(
    "prepare",
    ["", "import torch; torch.set_num_threads(2); torch.ones(1 << 20).exp()"],
    ids=["own pool", "torch"],
)
def test_a_forked_child_can_make_a_cache(prepare):
    output = run_python(f"""
        import os, signal
        {prepare}
        cache, qkv = make_cache(), random_qkv(500)
        sequence = cache.sequence()
        expected = append(cache, sequence, *qkv)
        step = cache.step({{sequence.fork(): 1}})
        def agrees(cache):
            return np.array_equal(append(cache, cache.sequence(), *qkv), expected)
        if os.fork() == 0:
            signal.alarm(300)
            try:
                cache.sequence()
            except pagedkv.InvalidArgument as error:
                print("fork" in str(error), agrees(make_cache()))
            del cache, sequence, step
            sys.exit()
        print(os.wait()[1], agrees(cache))
    """)
    assert output.split() == ["True", "True", "0", "True"]


@linux_only
def test_a_child_may_be_the_first_to_import_pagedkv():
    script = """
        import os, signal, torch
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        if os.fork() == 0:
            signal.alarm(300)
            from binding import *
            cache = make_cache()
            print(len(filled(cache, 500)))
            sys.exit()
        print(os.wait()[1])
    """
    assert run_python(script, prelude="").split() == ["500", "0"]


@linux_only
def test_resident_memory_follows_use():
    output = run_python("""
        import os
        def resident_mib():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20
        start = resident_mib()
        layer = make_layer(query_heads=8, kv_heads=8, head_dim=128)
        cache = make_cache(layer, memory="16GiB")
        print(resident_mib() - start)
        rows = np.broadcast_to(np.float32(1), (16384, 8, 128))  # 128 MiB as keys and values.
        with cache.step({cache.sequence(): range(16384)}) as step:
            step.write(0, rows, rows)
        print(resident_mib() - start)
        cache.drop_cached()
        print(resident_mib() - start)
    """)
    empty, used, dropped = map(int, output.split())
    assert empty < 16 and dropped < 16
    assert 120 < used < 160


def test_the_tree_example_saves_steps(capsys):
    path = Path(__file__).parents[2] / "examples" / "speculative_tree.py"
    runpy.run_path(str(path), run_name="__main__")
    summary = re.search(r"100 tokens in (\d+) steps, the same", capsys.readouterr().out)
    assert 25 < int(summary[1]) < 100  # Some drafts were accepted, and some rejected.


def test_the_documented_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert isinstance(names["branch"], pagedkv.Sequence)
    assert (len(names["branch"]), len(names["again"])) == (37, 99)
