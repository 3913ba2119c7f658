"""What configuring does when a library or a tool is missing, old, broken or already there."""

import hashlib
import io
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REQUIRED = ("highway", "json", "xxhash", "libmd", "dlpack")
OPTIONAL = ("hiredis", "cli11", "rapidjson")
# So no Python, and no apt to name a mirror.
TOOLS = ("cmake", "make", "c++", "cc", "as", "ld", "ar", "ranlib", "uname", "sh")


@pytest.fixture(scope="session")
def gathered():
    folder = ROOT / ".deps"
    command = ["cmake", f"-DPAGEDKV_DEPS_DIR={folder}", "-P", ROOT / "cmake/Gather.cmake"]
    subprocess.run(command, check=True)
    found = (re.fullmatch(r"(\w+)-[\d.]+", entry.name) for entry in folder.iterdir())
    return {m[1]: folder / m[0] for m in found if m and m[1] in REQUIRED + OPTIONAL}


@pytest.fixture
def configure(tmp_path, gathered):
    """Configures where nothing can be downloaded and the system has no library."""
    for folder in ("bin", "deps", "system"):
        (tmp_path / folder).mkdir()
    for tool in TOOLS:
        (tmp_path / "bin" / tool).symlink_to(
            shutil.which(tool, path=f"/usr/bin:{os.environ['PATH']}")
        )

    def run(*options, have=REQUIRED + OPTIONAL):
        for name in have:
            (tmp_path / "deps" / gathered[name].name).symlink_to(gathered[name])
        command = ["cmake", "-S", ROOT, "-B", "build", f"-DPAGEDKV_DEPS_DIR={tmp_path}/deps"]
        command += ["-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF", *options]
        environment = {
            "PATH": str(tmp_path / "bin"),
            "CMAKE_PREFIX_PATH": str(tmp_path / "system"),
            "PAGEDKV_MIRROR": str(tmp_path / "mirror"),
        }
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.returncode == 0, " ".join((done.stdout + done.stderr).split())

    return run


def commands(tmp_path):
    return (tmp_path / "build/compile_commands.json").read_text()


def test_optional_parts_are_left_out_with_a_note(configure, tmp_path):
    ok, output = configure(have=REQUIRED)
    assert ok, output
    assert "without the CUDA back end: nvcc is not on PATH" in output
    assert "without ValkeyStore: hiredis 1.2.0 could not be downloaded" in output
    assert "without the command" in output
    assert "src/cli" not in commands(tmp_path)


def test_tls_is_left_out_without_openssl(configure):
    ok, output = configure()
    assert ok and "without TLS for ValkeyStore: OpenSSL" in output, output


@pytest.mark.parametrize(
    ("option", "have"),
    [
        ("PAGEDKV_CUDA", REQUIRED),
        ("PAGEDKV_VALKEY", REQUIRED),
        ("PAGEDKV_BUILD_COMMAND", REQUIRED),
        ("PAGEDKV_TLS", REQUIRED + OPTIONAL),
    ],
)
def test_a_part_that_was_asked_for_is_not_left_out(configure, option, have):
    ok, output = configure(f"-D{option}=ON", have=have)
    assert not ok and f"{option} is ON, but" in output, output


def test_an_nvcc_that_cannot_build_is_left_out_with_its_own_words(configure, tmp_path):
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\necho 'unsupported GNU version' >&2\nexit 1\n")
    (tmp_path / "bin/nvcc").chmod(0o755)
    ok, output = configure()
    assert ok and "without the CUDA back end" in output, output
    assert "unsupported GNU version" in output


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_an_nvcc_older_than_12_is_left_out(configure, tmp_path):
    """The real nvcc poses as an old one, through a header that it includes first."""
    (tmp_path / "old.h").write_text(
        "#undef __CUDACC_VER_MAJOR__\n#define __CUDACC_VER_MAJOR__ 11\n"
    )
    nvcc = f'{shutil.which("nvcc")} -include {tmp_path}/old.h "$@"'
    (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin exec {nvcc}\n")
    (tmp_path / "bin/nvcc").chmod(0o755)
    ok, output = configure()
    assert ok and "without the CUDA back end: it needs nvcc 12" in output, output
    assert "nvcc is too old" in output, output


def test_the_core_needs_only_highway(configure):
    ok, output = configure("-DPAGEDKV_CORE_ONLY=ON", have=["highway"])
    assert ok and "Downloading" not in output, output


def test_the_core_alone_cannot_serve_python(configure):
    ok, output = configure("-DPAGEDKV_CORE_ONLY=ON", "-DPAGEDKV_BUILD_PYTHON=ON")
    assert not ok and "PAGEDKV_BUILD_PYTHON needs the whole library" in output, output


def test_the_systems_libraries_come_first(configure, gathered, tmp_path):
    for folder in gathered.values():
        shutil.copytree(folder / "include", tmp_path / "system/include", dirs_exist_ok=True)
    (tmp_path / "system/lib").mkdir()
    for library in ("libmd.so", "libhiredis.so"):
        (tmp_path / "system/lib" / library).touch()
    ok, output = configure("-DPAGEDKV_VALKEY=ON", "-DPAGEDKV_BUILD_COMMAND=ON")
    assert ok, output
    assert f"{tmp_path}/system/include" in commands(tmp_path)
    assert f"{tmp_path}/deps" not in commands(tmp_path)


def test_a_library_that_is_too_old_is_passed_over(configure, tmp_path):
    (tmp_path / "system/include/hwy").mkdir(parents=True)
    old = "#define HWY_MAJOR 1\n#define HWY_MINOR 0\n"
    (tmp_path / "system/include/hwy/highway.h").write_text(old)
    ok, output = configure()
    assert ok and f"{tmp_path}/system" not in commands(tmp_path), output
    ok, output = configure(f"-DPAGEDKV_HWY_DIR={tmp_path}/system/include", have=())
    assert not ok and "holds no hwy/highway.h of version 1.2 or later" in output, output


def test_the_header_of_a_library_that_is_too_old_does_not_hide_the_download(
    configure, gathered, tmp_path
):
    shutil.copytree(gathered["json"] / "include", tmp_path / "system/include")
    (tmp_path / "system/include/hiredis").mkdir()
    (tmp_path / "system/include/hiredis/hiredis.h").write_text("#define HIREDIS_MAJOR 0\n")
    ok, output = configure("-DPAGEDKV_VALKEY=ON")
    assert ok, output
    (command,) = (
        line for line in commands(tmp_path).splitlines() if "-o " in line and "unity_valkey" in line
    )
    assert command.index("deps/hiredis") < command.index("system/include")


def test_a_mirror_may_be_a_relative_folder(configure):
    ok, output = configure("-DPAGEDKV_MIRROR=./no-mirror", have=())
    assert not ok and f"file://{ROOT}/no-mirror/pool/" in output, output


def test_a_required_library_that_cannot_be_had_is_named_with_the_remedies(configure, tmp_path):
    ok, output = configure(have=())
    assert not ok and "highway 1.2.0 could not be downloaded" in output, output
    assert f"file://{tmp_path}/mirror/pool/" in output and "PAGEDKV_MIRROR" in output
    assert "https://" not in output  # A mirror that is named is the only place that is asked.


def write_archive(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for name in ("top/kept.h", "top/dropped.h", "top/LICENSE"):
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text))
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("second_is_right", [True, False])
def test_only_an_archive_with_the_pinned_checksum_is_unpacked(tmp_path, second_is_right):
    wrong = write_archive(tmp_path / "first.tgz", b"changed")
    right = write_archive(tmp_path / "second.tgz", b"pinned")
    if not second_is_right:
        shutil.copy(tmp_path / "first.tgz", tmp_path / "second.tgz")
    deps = tmp_path / "deps [copy]"  # A folder's name must not be read as a pattern.
    (tmp_path / "fetch.cmake").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        set(PAGEDKV_DEPS_DIR "{deps}" CACHE PATH "")
        include({ROOT}/cmake/Fetch.cmake)
        pagedkv_pin(tiny 1 KEEP kept.h include LICENSE licenses
          FROM file://{tmp_path}/first.tgz {right} file://{tmp_path}/second.tgz {right})
        pagedkv_fetch_required(folder tiny)""")
    command = ["cmake", "-P", tmp_path / "fetch.cmake"]
    done = subprocess.run(command, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    headers = {path.name: path.read_bytes() for path in deps.rglob("*.h")}
    assert headers == ({"kept.h": b"pinned"} if second_is_right else {})
    assert (done.returncode == 0) == second_is_right
    assert second_is_right or wrong in done.stderr
