"""Settings that vLLM reads when it is imported, and the models that the tests share."""

import functools
import os

import pytest

os.environ.pop("PAGEDKV_VLLM", None)
os.environ.update(
    # No usage reports, and no socket beyond loopback.
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    # A new process takes far longer to import vLLM than an engine takes to start.
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)
pytest.register_assert_rewrite("vllm_engines")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a model of `tiny_models`, by its name."""
    import tiny_models

    return functools.cache(lambda name: tiny_models.save(name, tmp_path_factory.mktemp(name)))
