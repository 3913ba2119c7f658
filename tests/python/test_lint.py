"""The checks of scripts/lint that are the project's own can fail."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LINTERS = ROOT / "scripts" / "lib" / "lint"
PARTS = ("base", "platform", "model", "plan", "pages", "backend", "store", "tiers")
HEADERS = ["include/pagedkv/a.h", "src/base/format.h", "src/base/sizes.h", "src/base/interrupt.h"]
HEADERS += [f"src/{part}/a.h" for part in PARTS]


def check(root):
    command = [sys.executable, LINTERS / "includes.py", root]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("file", "line", "complaint"),
    [
        ("src/pages/b.cpp", '#include "base/a.h"', None),
        ("src/pages/b.cpp", '#include "a.h"', None),
        ("src/cli/b.cpp", "#include <pagedkv/a.h>", None),
        ("src/platform/b.cpp", "#include <sys/mman.h>", None),
        ("src/cli/b.cpp", "#include <unistd.h>", None),
        ("python/src/b.cpp", "#include <pthread.h>", None),
        ("src/base/b.cpp", "#include <vector>", None),
        ("src/base/b.cpp", "#include <sys/mman.h>", "`base` may not include sys/mman.h"),
        ("src/store/valkey/b.cpp", "#include <poll.h>", "`store` may not include poll.h"),
        ("src/backend/cpu/b.cpp", "#include <cpuid.h>", "go through src/platform"),
        ("src/c/b.cpp", "#include <unistd.h>", "`c` may not include unistd.h"),
        ("include/pagedkv/b.h", "#include <fcntl.h>", "`include` may not include fcntl.h"),
        ("src/model/b.cpp", '#include "platform/a.h"', None),
        ("src/base/b.cpp", '#include "platform/a.h"', "`base` may not include"),
        ("src/model/b.cpp", '#include "plan/a.h"', "`model` may not include"),
        ("src/ops/b.cpp", '#include "backend/a.h"', None),
        ("src/cache/b.cpp", '#include "pages/a.h"', None),
        ("src/ops/b.cpp", '#include "pages/a.h"', "`ops` may not include src/pages/a.h"),
        ("src/c/b.cpp", '#include "base/format.h"', None),
        ("python/src/b.cpp", '#include "base/sizes.h"', None),
        ("python/src/b.cpp", '#include "base/interrupt.h"', None),
        ("src/c/b.cpp", '#include "base/interrupt.h"', "`c` may not include"),
        ("include/pagedkv/b.h", '#include "base/format.h"', "`include` may not include"),
        ("src/base/b.cpp", '#include "pages/a.h"', "b.cpp:1: `base` may not include src/pages/a.h"),
        ("src/base/b.h", '#  include "../pages/a.h"', "`base` may not include src/pages/a.h"),
        ("src/pages/b.h", "#include <store/a.h>", "`pages` may not include src/store/a.h"),
        ("src/backend/cuda/b.cuh", '#include "pages/a.h"', "`backend` may not include"),
        ("src/cli/b.cpp", '#include "base/a.h"', "`cli` may not include"),
        ("python/src/b.cpp", '#include "base/a.h"', "`python` may not include"),
        ("include/pagedkv/b.h", '#include "base/a.h"', "`include` may not include"),
        ("src/novel/b.cpp", "", "gives `novel` no place"),
    ],
)
def test_only_includes_of_lower_levels_pass(tmp_path, file, line, complaint):
    for name, text in {**dict.fromkeys(HEADERS, ""), file: line}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    done = check(tmp_path)
    assert done.returncode == (1 if complaint else 0), done.stderr
    assert (complaint or "") in done.stderr


@pytest.mark.skipif(not shutil.which("clang-tidy"), reason="clang-tidy is not installed")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("int* second = nullptr;", None),
        ("static int first = 0;", None),  # The two cannot be joined.
        ("int* second = 0;", "modernize-use-nullptr"),
        ("namespace n { void f(); }\nusing n::f;", "misc-unused-using-decls"),
    ],
)
def test_clang_tidy_finds_in_a_batch_what_it_finds_in_one_file(tmp_path, order, code, complaint):
    (tmp_path / "src").mkdir()
    files = [tmp_path / "src" / name for name in ("a.cpp", "b.cpp")]
    for file, text in zip(files, ["static int first = 1;", code], strict=True):
        file.write_text(text + "\n")
    commands = [
        {"directory": str(tmp_path), "file": str(file), "command": f"c++ -o {file}.o -c {file}"}
        for file in files
    ]
    (tmp_path / "compile_commands.json").write_text(json.dumps(commands))
    shutil.copy(ROOT / ".clang-tidy", tmp_path)
    command = [sys.executable, LINTERS / "tidy.py", tmp_path, "1", *files[::order]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == (1 if complaint else 0), done.stdout + done.stderr
    assert (complaint or "") in done.stdout
