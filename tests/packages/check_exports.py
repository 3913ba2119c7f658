#!/usr/bin/env python3
"""LIBRARY INCLUDE-FOLDER: a shared pagedkv exports what its headers declare, and nothing else."""

import re
import subprocess
import sys
from pathlib import Path

# No header that is installed declares these. A Python module that links the library needs them.
FOR_PYTHON = {"InterruptScope", "Interrupted", "drain", "is_flushed"}

library, include = sys.argv[1:]
headers = "\n".join(path.read_text() for path in Path(include, "pagedkv").glob("*.h"))
code = re.sub(r"//.*|/\*(?s:.*?)\*/|^#.*", "", headers, flags=re.MULTILINE)
words = FOR_PYTHON | set(re.findall(r"\w+", code))
declared = FOR_PYTHON | {
    kind or function
    for kind, function in re.findall(
        r"PAGEDKV_API (?:(\w+)(?= final| :| \{)|[^;{(]*?(\w+)\()", code
    )
}

listing = subprocess.check_output(["nm", "-DCj", "--defined-only", library], text=True)
exported, leaks = set(), []
for symbol in listing.splitlines():
    name = re.sub(r"^(typeinfo|typeinfo name|vtable) for |\[abi:\w+\]|\(.*", "", symbol)
    parts = re.findall(r"\w+", name)
    ours = re.fullmatch(r"pagedkv_\w+|pagedkv(::~?\w+)+(::operator\W+)?", name)
    private = re.search(r"detail::|Impl\b", symbol)
    if ours and not private and words >= set(parts) and declared & set(parts):
        exported.update(parts)
    else:
        leaks.append(symbol)

assert not leaks, "exported, but not public:\n" + "\n".join(leaks)
assert declared > FOR_PYTHON, f"{include} declares nothing"
assert declared <= exported, f"public, but not exported: {declared - exported}"
dynamic = subprocess.check_output(["readelf", "-d", library], text=True)
assert re.search(r"soname: \[libpagedkv\.so\.\d", dynamic), dynamic
print(f"{len(listing.splitlines())} symbols are exported, all of them meant to be")
