"""Checks that includes point one way, and that only src/platform names the operating system."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

PUBLIC = "include"
# A part may include itself, the public headers, and the parts in the rows above its own.
ORDER = (
    ("base",),
    ("platform",),
    ("model",),
    ("plan",),
    ("pages", "backend", "store"),
    ("tiers",),
    ("cache", "ops"),
)
# The operators work on the caller's memory, so they must never come to need a pool.
FORBIDDEN = {("ops", "pages")}
# These are built on the public headers, like any user's program, and on two that need no linking.
FRONT_ENDS = {"c", "cli", "python"}
# These get the public headers alone.
INTEGRATIONS = "integrations"
LINK_FREE = {"src/base/format.h", "src/base/sizes.h"}
# The Python module also needs these, for Ctrl-C and for its garbage collector.
FOR_PYTHON = {"src/base/interrupt.h", "src/cache/shutdown.h"}
# The command and the Python module are not part of the library.
MAY_NAME_THE_SYSTEM = {"platform", "cli", "python"}
SYSTEM_HEADER = re.compile(r"(unistd|fcntl|poll|pthread|sched|cpuid)\.h|(sys|linux)/.*")

LEVELS = {part: level for level, parts in enumerate(ORDER) for part in parts}
SUFFIXES = {".c", ".cpp", ".cu", ".cuh", ".h"}
INCLUDE = re.compile(r'\s*#\s*(?:include|define\s+HWY_TARGET_INCLUDE)\s*["<]([^">]+)[">]')


def part_of(file: Path) -> str:
    return file.parts[1] if file.parts[0] == "src" else file.parts[0]


def may_include(part: str, header: Path) -> bool:
    other = part_of(header)
    if other in (part, PUBLIC):
        return True
    if part in FRONT_ENDS:
        return header.as_posix() in (LINK_FREE | FOR_PYTHON if part == "python" else LINK_FREE)
    if part in (PUBLIC, INTEGRATIONS) or (part, other) in FORBIDDEN:
        return False
    return other in LEVELS and LEVELS[other] < LEVELS[part]


def violations_in(file: Path, root: Path) -> Iterator[str]:
    name = file.relative_to(root)
    part = part_of(name)
    if part not in {PUBLIC, INTEGRATIONS, *LEVELS, *FRONT_ENDS}:
        yield f"{name}: {Path(__file__).name} gives `{part}` no place in the order of includes"
        return
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
        if not (match := INCLUDE.match(line)):
            continue
        places = (folder / match[1] for folder in (file.parent, root / "src", root / PUBLIC))
        if found := next((place for place in places if place.is_file()), None):
            header = found.resolve().relative_to(root)
            if not may_include(part, header):
                yield f"{name}:{number}: `{part}` may not include {header}"
        elif SYSTEM_HEADER.fullmatch(match[1]) and part not in MAY_NAME_THE_SYSTEM:
            yield f"{name}:{number}: `{part}` may not include {match[1]}; go through src/platform"


def main(root: Path) -> int:
    root = root.resolve()
    files = [file for top in (PUBLIC, "src", "python") for file in (root / top).rglob("*")]
    files += (root / INTEGRATIONS).glob("*/*")  # Build folders lie deeper.
    sources = sorted(file for file in files if file.suffix in SUFFIXES)
    found = [violation for file in sources for violation in violations_in(file, root)]
    for violation in found:
        print(violation, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[3]))
