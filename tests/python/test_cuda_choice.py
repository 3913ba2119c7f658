"""What cmake/Cuda.cmake makes of an nvcc. Enabling the language is replaced by a message."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")

SCRIPT = f"""
cmake_minimum_required(VERSION 3.25)
macro(enable_language)
  message(STATUS "Enabled")
endmacro()
macro(find_package)
endmacro()
include("{ROOT}/cmake/Cuda.cmake")
message(STATUS "Has CUDA: ${{PAGEDKV_HAS_CUDA}}")
"""


@pytest.mark.parametrize(
    ("wanted", "release", "used"),
    [("AUTO", "9.2", False), ("AUTO", "11.8", False), ("AUTO", "12.0", True), ("ON", "11.8", True)],
)
def test_an_old_nvcc_is_left_out_unless_cuda_is_demanded(tmp_path, wanted, release, used):
    nvcc, script = tmp_path / "nvcc", tmp_path / "choose.cmake"
    nvcc.write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}, V{release}.89\n")
    nvcc.chmod(0o755)
    script.write_text(SCRIPT)
    command = ["cmake", f"-DPAGEDKV_CUDA={wanted}", f"-DCMAKE_CUDA_COMPILER={nvcc}", "-P", script]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"Has CUDA: {'ON' if used else 'OFF'}" in output
    assert ("Enabled" in output) == used
    assert ("is not nvcc 12 or later" in output) != used
