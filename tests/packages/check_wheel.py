"""The installed wheel is whole, and needs nothing from where it was built.

With --published, it is one for any machine, which has neither TLS nor CUDA.
"""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pagedkv

package = Path(pagedkv.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
assert (package / "transformers/_launch/site/sitecustomize.py").exists()  # Nothing imports it.

wheel = importlib.metadata.distribution("pagedkv")
command = [Path(sys.prefix, "bin", "pagedkv"), "info", "--json"]
info = json.loads(subprocess.check_output(command))
assert wheel.version == pagedkv.__version__ == info["version"]

(plugin,) = wheel.entry_points.select(group="vllm.general_plugins")
assert plugin.load()() is None  # Without PAGEDKV_VLLM=1 it does not need vLLM.
assert (package.parent / plugin.module / "backend.py").exists()

published = sys.argv[1:] == ["--published"]
wants_cuda = not published and os.environ.get("PAGEDKV_CUDA") != "OFF"
assert ("cuda" in info["back_ends"]) == (wants_cuda and bool(shutil.which("nvcc")))
pagedkv.ValkeyStore("valkey://localhost")  # It connects only when used.
try:
    pagedkv.ValkeyStore("valkeys://localhost")
except pagedkv.InvalidArgument as error:
    assert published and "from source" in str(error)
else:
    assert not published
(module,) = (file.name for file in wheel.files if ".so" in file.suffixes)  # No library comes along.
assert (module == "_core.abi3.so") == (sys.version_info >= (3, 12))

credited = {file.parent.name for file in wheel.files if "licenses" in file.parts}
needed = {"licenses", "nanobind", "robin_map"}
# What the system lacks was downloaded, and an sdist has it all.
HEADERS = {
    "cli11": "CLI",
    "dlpack": "dlpack",
    "highway": "hwy",
    "hiredis": "hiredis",
    "json": "nlohmann",
    "libmd": "sha2.h",
    "rapidjson": "rapidjson",
    "xxhash": "xxhash.h",
}
for name, header in HEADERS.items():
    if published or not any(
        Path(top, "include", header).exists() for top in ("/usr", "/usr/local")
    ):
        needed.add(name)
if "cuda" in info["back_ends"]:
    needed.add("cuda-runtime")
assert needed <= credited, f"no licence text for {needed - credited}"
