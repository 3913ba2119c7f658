"""The time to a prompt's first token, in a cache that has never seen it."""

import functools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

import pagedkv
import pagedkv.transformers
from bench.case import Array, relative_error
from bench.estimate import ratio
from bench.session import OURS, Session
from bench.suites.model import generation

_COMPUTING = "computing"
_COLD = "a directory, read from the disk"
_TARGETS = {"a directory": 10, _COLD: None, "Valkey on loopback": 5}


@contextmanager
def _valkey(program: str, folder: Path) -> Iterator[pagedkv.Store]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not any("Ready to accept" in line for line in server.stdout or ()):
                raise RuntimeError(f"{program} did not start")
            yield pagedkv.ValkeyStore(f"valkey://127.0.0.1:{port}")
        finally:
            server.kill()


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _first_token(
    model: Any, prompt: torch.Tensor, format: str, stores: list[pagedkv.Store]
) -> tuple[float, Array]:
    """The seconds that `generate` takes, and its logits."""
    handle = pagedkv.transformers.enable(model, format=format, stores=stores)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    start = time.perf_counter()
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    seconds = time.perf_counter() - start
    handle.disable()
    logits = output.logits[0]
    return seconds, (logits - logits.mean()).numpy()


def _measure_format(session: Session, model: Any, format: str, folder: Path) -> None:
    full = not session.options.quick
    prompt = generation.random_tokens(model, 1, generation.prompt_length(session))
    stores: dict[str, pagedkv.Store] = {
        "a directory": pagedkv.DirectoryStore(folder / "warm"),
        _COLD: pagedkv.DirectoryStore(folder / "cold"),
    }
    errors = dict.fromkeys([_COMPUTING, *_TARGETS], 0.0)

    def sample(side: str) -> float:
        if side == _COLD:
            _drop_from_page_cache(folder / "cold")
        seconds, logits = _first_token(
            model, prompt, format, [stores[side]] if side in stores else []
        )
        errors[side] = max(errors[side], relative_error(logits, expected))
        return seconds

    with ExitStack() as stack:
        if program := shutil.which("valkey-server") or shutil.which("redis-server"):
            stores["Valkey on loopback"] = stack.enter_context(_valkey(program, folder))
        else:
            session.results.skipped["Valkey"] = "there is no valkey-server on PATH"
        _, expected = _first_token(model, prompt, format, list(stores.values()))
        sides = [_COMPUTING, *stores]
        seconds = session.interleave({side: functools.partial(sample, side) for side in sides})

    case = "first-token" if full else "first-token-short"
    work = f"{session.options.model}, a prompt of {prompt.shape[1]}"
    for side in sides:
        # Stored values are exact, but the last tokens meet the model in a chunk of another size.
        if not session.check(f"{case}: {side}", errors[side], generation.tolerance(format)):
            continue
        way = f"{format}, {side}"
        session.timing(case, work, OURS, way, seconds[side], storage=format, error=errors[side])
        if side != _COMPUTING:
            speedup = ratio(seconds[_COMPUTING], seconds[side])
            target = _TARGETS[side] if full else None
            session.figure(
                case, format, f"speed over computing, from {side}", speedup, at_least=target
            )


def measure(session: Session, formats: list[str]) -> None:
    generation.prepare(session)
    model = generation.load(session)
    for format in formats:
        session.progress(f"first-token ({format})")
        with tempfile.TemporaryDirectory() as folder:
            _measure_format(session, model, format, Path(folder))
