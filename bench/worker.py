"""Each side lives in a process of its own, which is stopped whenever it is not the side's turn.

So no side's spinning threads slow the next, libraries with clashing symbols or pins can be
compared, and one that aborts takes only itself down.
"""

import importlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.case import Case, Data, Expected, Rotation
from bench.side import Runner, Way

_PASS_FLOP = 64e9  # Bounds a pass of compute-bound work to about half a second.
_AUDITION_SHARE = 8  # Ways are compared on this fraction of a pass.
_CLOSE_CALL = 1.4  # Ways within this factor of the best are timed again.


@dataclass(frozen=True)
class Prepared:
    """A way that is ready to be timed."""

    index: int
    way: str
    bits: float
    tolerance: float
    amx: bool
    rotation: Rotation


@dataclass(frozen=True)
class _Built:
    runner: Runner
    layers: int
    expected: Expected

    def sample(self) -> tuple[float, float]:
        start = time.perf_counter()
        self.runner.run()
        seconds = time.perf_counter() - start
        error = self.expected.error(self.runner.output())
        self.runner.reset()
        return seconds / self.layers, error


def _import(source: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location("side", source)
    if spec is None or spec.loader is None:
        return importlib.import_module(source)
    module = sys.modules["side"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _audition(ways: list[Way], data: Data, expected: Expected, size: int) -> Way:
    """The fastest way that is right. If none is, the first, for the race to report."""
    if len(ways) == 1:
        return ways[0]
    built: dict[Way, _Built] = {}
    best: dict[Way, float] = {}
    for way in ways:
        rotation = Rotation.covering(
            data.case, way.bits, size // _AUDITION_SHARE, _PASS_FLOP / _AUDITION_SHARE
        )
        built[way] = _Built(way.build(data, rotation), rotation.layers, expected)
        seconds, error = built[way].sample()
        if seconds * rotation.layers < 0.2:  # Short enough for one-time costs to matter.
            seconds = min(seconds, built[way].sample()[0])
        if error <= way.tolerance:
            best[way] = seconds
        else:
            print(f"  {way.name} is left out: off by {error:.2g}", file=sys.stderr)
    for _ in range(2):
        close = [way for way in best if best[way] < _CLOSE_CALL * min(best.values())]
        if len(close) > 1:
            best |= {way: min(best[way], built[way].sample()[0]) for way in close}
    return min(best, key=best.__getitem__, default=ways[0])


class _Server:
    """The calls that `Worker.call` names."""

    def __init__(self) -> None:
        self._built: list[_Built] = []

    def load(self, source: str, threads: int) -> str:
        self._module = _import(source)
        return str(self._module.load(threads))

    def prepare(self, case: Case, storage: str, expected: Expected, size: int) -> list[Prepared]:
        ways: list[Way] = self._module.ways(case, storage)
        data = Data(case)
        prepared = []
        for amx in sorted({way.amx for way in ways}):
            way = _audition([way for way in ways if way.amx == amx], data, expected, size)
            rotation = Rotation.covering(case, way.bits, size, _PASS_FLOP)
            built = _Built(way.build(data, rotation), rotation.layers, expected)
            built.sample()
            index = len(self._built)
            prepared.append(Prepared(index, way.name, way.bits, way.tolerance, amx, rotation))
            self._built.append(built)
        return prepared

    def sample(self, index: int) -> tuple[float, float]:
        return self._built[index].sample()

    def run(self, function: str, *arguments: object) -> object:
        """Calls a function of the loaded module, for suites that time other work than attention."""
        return getattr(self._module, function)(*arguments)

    def release(self) -> None:
        self._built.clear()


class SideError(Exception):
    """A side raised an exception, or its process ended."""


class SideAbsentError(SideError):
    """A side is not installed."""


class Worker:
    """The parent's handle on a side's process."""

    def __init__(
        self, python: str, environment: dict[str, str], packages: Path | None = None
    ) -> None:
        """The folder `packages` is searched before any other that Python knows."""
        self._connection, theirs = Pipe()
        root = str(Path(__file__).parents[1])
        folders = [root, packages, os.environ.get("PYTHONPATH")]
        path = os.pathsep.join(str(folder) for folder in folders if folder)
        with theirs:
            # In a group of its own, a stopped child is hung up on if the parent is killed.
            self._process = subprocess.Popen(
                [python, "-c", f"import bench.worker as w; w.serve({theirs.fileno()})"],
                env=os.environ | environment | {"PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: object) -> Any:
        self._process.send_signal(signal.SIGCONT)
        try:
            self._connection.send((method, arguments))
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise SideError(f"its process ended with status {self._process.wait()}") from None
        self._process.send_signal(signal.SIGSTOP)
        if isinstance(reply, SideError):
            raise reply
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


def serve(descriptor: int) -> None:
    connection, server = Connection(descriptor), _Server()
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            reply = getattr(server, method)(*arguments)
        except ImportError as error:
            reply = SideAbsentError(str(error))
        except Exception as error:
            reply = SideError(f"{type(error).__name__}: {error}")
        connection.send(reply)
