"""The plug-in that gives vLLM's CPU engine pagedkv's attention. It has no public names.

vLLM imports it in every process, wanted or not. So it lies outside `pagedkv`, whose import loads
NumPy and the extension, and imports nothing more until PAGEDKV_VLLM=1 asks for it.
"""

import os

TESTED_VERSIONS = ("0.32.0",)
LOGGER = "vllm.pagedkv"  # Only the children of vLLM's own logger reach its log.


def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    wanted = os.environ.get("PAGEDKV_VLLM", "")
    if wanted in ("", "0"):
        return
    if wanted != "1":
        raise ValueError(f"PAGEDKV_VLLM is {wanted!r}; set it to 1 to use pagedkv in vLLM, or to 0")

    import logging
    import multiprocessing

    import vllm
    from vllm.platforms import current_platform

    def warn(message: str) -> None:
        if multiprocessing.parent_process() is None:  # Each worker would repeat it.
            logging.getLogger(LOGGER).warning(message)

    if not current_platform.is_cpu():
        warn("pagedkv is not active: it serves only vLLM's CPU engine.")
        return
    if vllm.__version__.partition("+")[0] not in TESTED_VERSIONS:
        warn(
            f"pagedkv is tested with vLLM {', '.join(TESTED_VERSIONS)}, but this is "
            f"{vllm.__version__}. Compare some outputs with those of PAGEDKV_VLLM=0."
        )

    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # The CPU platform ignores every other choice of back end, so this one takes its name.
    register_backend(AttentionBackendEnum.CPU_ATTN, f"{__name__}.backend.PagedKVBackend")
