import pytest

import pagedkv


def _runs(target):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PAGEDKV_CPU_TARGET", target)
        try:
            return pagedkv._core.cpu_target() == target
        except pagedkv.InvalidArgument:
            return False


@pytest.fixture(params=list(filter(_runs, ["avx512vnni", "avx512", "avx2", "neon", "portable"])))
def cpu_target(request, monkeypatch):
    """Runs a test on each set of kernels that this CPU has."""
    monkeypatch.setenv("PAGEDKV_CPU_TARGET", request.param)
