"""BUILD JOBS FILE...: runs clang-tidy, on several files at once where they can be joined.

Nearly all of its time goes into the libraries' headers, which a batch reads once. A batch that is
not clean is run again file by file, so a complaint is never an effect of joining.
"""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

# From version 22 on it does not search the libraries' headers, which halves its time.
CLANG_TIDY = shutil.which("clang-tidy-22") or "clang-tidy"
MAX_BATCH = 16
LOCAL_SCOPE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
DECLARED = re.compile(
    r"^(?!TEST|template|static_assert)\w[^\n(={]*?\b(\w+) ?(?:[(={;[]|:(?!:))", re.M
)
# The checks for unused declarations of these kinds look at the main file alone.
NEEDS_TO_BE_MAIN = re.compile(r"^\s*(using (::)?\w+::|namespace \w+ =)", re.MULTILINE)
# Highway's files include themselves.
STANDS_ALONE = re.compile(r"^#\s*(define|undef)\b", re.MULTILINE)


@dataclass
class Batch:
    flags: str
    files: list[Path] = field(default_factory=list)  # The last is the main file.
    names: set[str] = field(default_factory=set)


def read_commands(build: Path) -> dict[Path, dict[str, str]]:
    """One for each file. CUDA's kernels are checked as the emulation compiles them."""
    entries = json.loads((build / "compile_commands.json").read_bytes())
    return {Path(e["file"]).resolve(): e for e in entries if " -x cu " not in e["command"]}


def make_batches(files: list[Path], flags: dict[Path, str]) -> list[Batch]:
    """Joins files that are compiled alike and whose private names differ."""
    batches: list[Batch] = []
    for file in files:
        text = file.read_text(encoding="utf-8")
        names = set(DECLARED.findall("".join(LOCAL_SCOPE.findall(text))))
        if main := NEEDS_TO_BE_MAIN.search(text):
            names.add("the main file")
        alone = file not in flags or STANDS_ALONE.search(text)
        key = str(file) if alone else flags[file]
        fitting = (b for b in batches if b.flags == key and len(b.files) < MAX_BATCH)
        batch = next((b for b in fitting if not b.names & names), None)
        if batch is None:
            batches.append(batch := Batch(key))
        batch.files.insert(len(batch.files) if main else 0, file)
        batch.names |= names
    return sorted(batches, key=lambda batch: -len(batch.files))


def complaints(build: Path, files: list[Path]) -> str:
    command = [CLANG_TIDY, "-p", str(build), "--quiet", "--extra-arg=-w", str(files[-1])]
    if files[-1].suffix != ".c":  # A file that CMake does not build borrows the flags of any other.
        command += ["--extra-arg=-std=c++20"]
    if len(files) > 1:
        command += ["--checks=-bugprone-suspicious-include"]
        command += [f"--extra-arg=-include{file}" for file in files[:-1]]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 0:
        return ""
    if len(files) == 1:
        return done.stdout or done.stderr or f"clang-tidy failed on {files[0]}\n"
    alone = "".join(complaints(build, [file]) for file in files)
    if not alone:
        reason = done.stdout.partition("\n")[0]
        print(f"note: {len(files)} files were checked one by one, which is slow: {reason}")
    return alone


def main(build: str, jobs: str, *names: str) -> int:
    commands = read_commands(Path(build))
    flags = {file: entry["command"].rpartition(" -o ")[0] for file, entry in commands.items()}
    files = [Path(name).resolve() for name in names]
    batches = make_batches([file for file in files if file in flags or file.suffix != ".cu"], flags)
    with TemporaryDirectory() as folder, ThreadPoolExecutor(int(jobs)) as pool:
        Path(folder, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        found = "".join(pool.map(lambda batch: complaints(Path(folder), batch.files), batches))
    print(found, end="")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
