"""Prints a shell script of the commands that install pagedkv, exactly as the manual has them.

Each is followed by a check of what it made. Progress goes to file descriptor 3.
"""

import re
import shlex
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "docs"))
from manual import ROOT, blocks  # noqa: E402

# These install nothing, and other stages of CI run them.
ELSEWHERE = re.compile(r"^scripts/|\bvllm serve\b|\bllama-server\b")
WHEEL = f"python -I {HERE}/check_wheel.py && pip uninstall -y pagedkv && rm -rf build-wheel"
CHECKS = {
    r"^pip install .*\[transformers\]'": f"python -I {HERE}/generate.py && {WHEEL}",
    r"^(uv )?pip install (\.|.*git\+file|dist/)": WHEEL,
    r"^PAGEDKV_CUDA=OFF python -m pip install \.": f"PAGEDKV_CUDA=OFF {WHEEL}",
    r"^cmake --install build ": (
        "[[ $(~/.local/bin/pagedkv info) == *cuda* ]] && has=nvcc || has=\n"
        '[[ $has == "$(basename "$(command -v nvcc)")" ]]'
    ),
    r"^cmake --build build-core ": (
        f"c++ -std=c++20 -Iinclude {HERE}/core_only.cpp -Lbuild-core/src -lpagedkv -o core_only\n"
        "LD_LIBRARY_PATH=build-core/src ./core_only"
    ),
    r"^export GGML_BACKEND_PATH=": 'test -f "$GGML_BACKEND_PATH"',
}


def main():
    done, unused = set(), set(CHECKS)
    for page in (ROOT / "README.md", ROOT / "docs/install.md"):
        for block in (block for block in blocks(page) if block.language == "sh"):
            for line in block.code.splitlines():
                command = line.split("  #")[0].strip()
                if ELSEWHERE.search(command) or command in done:
                    continue
                done.add(command)
                if command.startswith("uv "):
                    print("pip install uv")
                print(f"start=$SECONDS\n{line}\n(($? == 0))")  # `set -e` overlooks `a && b`.
                for pattern in (pattern for pattern in CHECKS if re.search(pattern, command)):
                    print(f"{CHECKS[pattern]}\n(($? == 0))")
                    unused.discard(pattern)
                print(f'echo {shlex.quote(command)} "($((SECONDS - start)) s)" >&3')
    assert not unused, f"the manual has no command like {unused}"


main()
