"""The installed wheel is whole, and loads nothing from where it was built."""

import importlib.metadata
import json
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

# What is fetched leaves a folder of that name beside the sources.
loaded = Path("/proc/self/maps").read_text()
assert "/.deps/" not in loaded, loaded
pagedkv.ValkeyStore("valkey://localhost")  # It connects only when used.
pagedkv.ValkeyStore("valkeys://localhost")  # The build has found OpenSSL, and carries no copy.
assert not list(package.rglob("libssl*"))

credited = {file.parent.name for file in wheel.files if "licenses" in file.parts}
needed = {"licenses", "nanobind", "robin_map", *sys.argv[1:]}
if (package / "lib").exists():
    needed.add("hiredis")
if "cuda" in info["back_ends"]:
    needed.add("cuda-runtime")
assert needed <= credited, f"no licence text for {needed - credited}"
