"""One setting of llama.cpp, in a process of its own."""

import contextlib
import logging
import time
from typing import Any

from bench.case import Array
from bench.suites.engines import llama_driver
from bench.suites.engines.llama_driver import Context, Token


class _Side:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.open = contextlib.ExitStack()
        self.context: Context
        self.ids: list[int] = []


_side: _Side


def load(threads: int) -> str:
    global _side
    _side = _Side(threads)
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    return f"with ggml {llama_driver.ggml.ggml_version().decode()}"


def start(model: str, pagedkv: bool, tokens: int, options: dict[str, Any]) -> None:
    """Makes a context for that many tokens, in place of any other."""
    _side.open.close()
    if pagedkv:
        _side.open.enter_context(llama_driver.pagedkv_loaded())
    options |= {"n_threads": _side.threads, "n_threads_batch": _side.threads}
    path = llama_driver.converted(model, "q8_0")
    _side.context = Context(path, n_ctx=tokens, **options)
    _side.open.callback(_side.context.close)
    _side.ids = _side.context.text(tokens)
    feed(0, 64, 32)  # The first calls read the weights from their file.


def feed(start: int, stop: int, at_once: int) -> tuple[float, Array]:
    """Drops the tokens from `start` on, and feeds them again. Gives seconds and the last logits."""
    tokens = [Token(_side.ids[position], position) for position in range(start, stop)]
    _side.context.llama.kv_cache_seq_rm(0, start, -1)
    began = time.perf_counter()
    for first in range(0, len(tokens), at_once):
        logits = _side.context.decode(tokens[first : first + at_once])
    return time.perf_counter() - began, logits[0].copy()
