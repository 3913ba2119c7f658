"""Counts of tokens that outlast the process that made them, however it ends."""

import tempfile
import threading
from pathlib import Path

import numpy as np

from pagedkv._fork import after_fork_in_child

_COUNTS = ("models", "computed", "reused")


class Tally:
    """Each process has a mapped file, so counting costs no system call."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._start()
        after_fork_in_child(self._start)

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._counts: np.ndarray | None = None

    def add_model(self) -> None:
        self._add(1, 0, 0)

    def add_tokens(self, computed: int, reused: int) -> None:
        self._add(0, computed, reused)

    def _add(self, *counts: int) -> None:
        with self._lock:
            if self._counts is None:
                self._counts = self._map()
            self._counts += counts

    def _map(self) -> np.ndarray:
        try:
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                return np.memmap(file, np.int64, "w+", shape=len(_COUNTS))
        except FileNotFoundError:  # This process has outlived the launcher.
            return np.zeros(len(_COUNTS), np.int64)


def summary(folder: str) -> str:
    files = (np.fromfile(path, np.int64) for path in Path(folder).iterdir())
    rows = [counts for counts in files if len(counts) == len(_COUNTS)]
    models, computed, reused = sum(rows, np.zeros(len(_COUNTS), np.int64))
    note = "" if models else " (no model was enabled)"
    return f"pagedkv: {computed} tokens computed, {reused} reused{note}"
