"""vLLM asks its users to preload Intel's OpenMP, and binds that runtime's threads to the cores."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_COUNT_THREADS = """
import os, torch
from pagedkv import ops

torch.ones(1 << 22).exp_()
before = len(os.listdir("/proc/self/task"))
cache = torch.zeros(1, 8192, 8, 64)
plan = ops.plan_attention([0, 1], [8192], [[0]], 8192)
ops.paged_attention(plan, torch.zeros(1, 8, 64), cache, cache)
print(len(os.listdir("/proc/self/task")) - before)
"""


def test_no_second_team_starts_beside_a_preloaded_runtime():
    runtime = Path(sys.prefix, "lib", "libiomp5.so")
    if not runtime.exists():
        pytest.skip("vLLM brings Intel's OpenMP only on x86")
    environment = os.environ | {"LD_PRELOAD": str(runtime), "OMP_NUM_THREADS": "2"}
    assert (
        int(subprocess.check_output([sys.executable, "-c", _COUNT_THREADS], env=environment)) == 0
    )
