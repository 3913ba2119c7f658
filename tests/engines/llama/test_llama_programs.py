"""The back end in llama.cpp's own test program, which loads it from GGML_BACKEND_PATH."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from bench.suites.engines.llama_driver import BACKEND, LIBRARIES, SOURCE

ROOT = Path(__file__).parents[3]
ONE_CASE = "support", "-p", "hsk=64,hsv=64,nh=8,.*nb=32,"


def backend_ops(*arguments, backend=BACKEND, **environment):
    command = LIBRARIES / "test-backend-ops", *arguments, "-b", "pagedkv", "-o", "FLASH_ATTN_EXT"
    environment = os.environ | environment | {"GGML_BACKEND_PATH": str(backend)}
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_every_case_that_is_claimed_passes():
    done = backend_ops("-j", "2", OMP_THREAD_LIMIT="1")
    assert done.returncode == 0, [line for line in done.stdout.splitlines() if "FAIL" in line]
    assert re.findall(r"(\d+)/(\d+) tests passed", done.stdout) == [("2905", "2905")]
    assert done.stdout.count("not supported [") == 2870
    assert "pagedkv: active" in done.stdout and "has not been tested" not in done.stdout


def in_changed_host(folder, code):
    (folder / "host.c").write_text(code)
    subprocess.run(["cc", "-shared", "-fPIC", "host.c", "-o", "host.so"], cwd=folder, check=True)
    return backend_ops(*ONE_CASE, LD_PRELOAD=str(folder / "host.so")).stdout


def test_a_host_without_openmp_keeps_its_own_attention(tmp_path):
    without_features = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <string.h>
        static void* none(void* entry) { static char* end[2]; return end; }
        void* ggml_backend_reg_get_proc_address(void* entry, const char* name) {
          void* (*real)(void*, const char*) = dlsym(RTLD_NEXT, __func__);
          return strcmp(name, "ggml_backend_get_features") == 0 ? none : real(entry, name);
        }
    """
    output = in_changed_host(tmp_path, without_features)
    assert output.count("no OpenMP threads to share") == 1
    assert output.count("NOT SUPPORTED") == output.count("SUPPORTED") > 0


@pytest.mark.parametrize(
    ("function", "result", "message"),
    [
        ("ggml_commit(void)", "f5e6916", "and this is ggml 1.0.0 (commit f5e6916)"),
        ("ggml_op_name(int op)", "SSM_CONV", "with other operators"),
        ("ggml_commit(void)", "f5e6915ab", None),
    ],
)
def test_a_host_of_the_same_version_is_refused_if_it_differs(tmp_path, function, result, message):
    output = in_changed_host(tmp_path, f'const char* {function} {{ return "{result}"; }}')
    if message is None:
        assert "Testing 2 devices" in output
    else:
        assert "pagedkv: not loaded" in output and message in output
        assert "no device named 'pagedkv'" in output


def configure(build, tree, *options):
    command = "cmake", "-S", ROOT / "integrations/llama.cpp", "-B", build, f"-DLLAMA_CPP_DIR={tree}"
    return subprocess.run([*command, *options], capture_output=True, text=True)


def test_a_back_end_for_another_version_loads_only_there_and_warns(tmp_path):
    shutil.copytree(SOURCE / "ggml", tmp_path / "ggml")
    lists = tmp_path / "ggml/CMakeLists.txt"
    lists.write_text(lists.read_text().replace("GGML_VERSION_PATCH 0", "GGML_VERSION_PATCH 99"))
    build = ROOT / "build-ggml-other"  # Here ccache has pagedkv's objects.
    shutil.rmtree(build, ignore_errors=True)
    same_paths = f"-DCMAKE_PROJECT_pagedkv_INCLUDE={ROOT}/.ci/same-paths.cmake"
    assert configure(build, tmp_path, "-GNinja", same_paths).returncode == 0
    subprocess.run(["cmake", "--build", build], check=True)
    backend = build / BACKEND.name

    output = backend_ops(*ONE_CASE, backend=backend).stdout
    assert "built for ggml 1.0.99 (commit unknown), and this is ggml 1.0.0" in output
    assert "no device named 'pagedkv'" in output
    its_own = str(build / "ggml/src/libggml-base.so")
    output = backend_ops(*ONE_CASE, backend=backend, LD_PRELOAD=its_own).stdout
    assert output.count("ggml 1.0.99 has not been tested") == 1 and "Testing 2 devices" in output


def test_a_folder_that_is_not_llama_cpp_is_named(tmp_path):
    done = configure(tmp_path / "build", tmp_path)
    assert done.returncode != 0 and "LLAMA_CPP_DIR is" in done.stderr
