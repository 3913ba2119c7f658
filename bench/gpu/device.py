"""The GPU under test: waiting for it, timing it, graphs, and a plain copy to compare with."""

import functools
import math
from collections.abc import Callable

import torch

from bench.session import timed


class Device:
    """`name` is torch's. With "cpu", the benchmark's own logic can be tested without a GPU."""

    def __init__(self, name: str, copy_bytes: int, sample_seconds: float) -> None:
        self.name = name
        self.copy_bytes = copy_bytes
        self._sample_seconds = sample_seconds
        # Zeros may travel faster than real data.
        source = torch.randint(256, (copy_bytes,), dtype=torch.uint8, device=name)
        self.copy = functools.partial(torch.empty_like(source).copy_, source)

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    def wait(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.name)

    def has_faulted(self) -> bool:
        """After a kernel's fault, CUDA fails every call until the process ends."""
        try:
            self.wait()
        except RuntimeError:
            return True
        return False

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """Does `work` once to warm it up, and returns what replays it as a CUDA graph."""
        work()
        if not self.is_gpu:
            return work
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    def seconds(self, work: Callable[[], object], calls: int = 1) -> float:
        """For each of `calls` in a row, until the device is done. Time on the host counts too."""

        def run() -> None:
            for _ in range(calls):
                work()
            self.wait()

        self.wait()
        return timed(run) / calls

    def steady_seconds(self, work: Callable[[], object]) -> float:
        """The same for so many calls that the wait for the first launch is lost in them."""
        return self.seconds(work, max(1, math.ceil(self._sample_seconds / self.seconds(work))))
