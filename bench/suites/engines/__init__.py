"""Whole models in other people's engines, with pagedkv and at each engine's best stock setting."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bench.session import Session


def run(session: "Session") -> None:
    # The engines' own environments import this package too, and lack what a session needs.
    for engine in ("llama", "vllm"):
        importlib.import_module(f"{__name__}.{engine}").run(session)
