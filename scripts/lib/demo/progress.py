"""Says on stderr what the demo is busy with, so that it is never silent for long."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

TERMINAL_INTERVAL = 0.5  # In seconds.
PIPE_INTERVAL = 10.0
_ERASE_LINE = "\r\033[K"


@dataclass(eq=False)
class Task:
    name: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.detail})" if self.detail else self.name


class Progress:
    """Lists the tasks under way: on a terminal in one changing line, in a pipe in a line at times.

    The line is erased when a task ends, so whoever has no task under way may print.
    """

    def __init__(self) -> None:
        self.on_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._start = time.monotonic()
        self._tasks: list[Task] = []
        self._hidden = self._drawn = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._report_until_closed, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        self._erase()

    @contextmanager
    def task(self, name: str) -> Iterator[Task]:
        task = Task(name)
        with self._lock:
            self._tasks.append(task)
        try:
            yield task
        finally:
            with self._lock:
                self._tasks.remove(task)
                self._erase()

    @contextmanager
    def leaving_the_terminal(self) -> Iterator[None]:
        """Draws nothing on a terminal, for the sake of a library that has progress bars."""
        with self._lock:
            self._hidden = self.on_terminal
            self._erase()
        try:
            yield
        finally:
            self._hidden = False

    def say(self, message: str) -> None:
        """Prints a line that stays, whatever tasks are under way."""
        with self._lock:
            self._erase()
            print(message, file=sys.stderr, flush=True)

    def _erase(self) -> None:
        if self._drawn:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
            self._drawn = False

    def _report(self) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._start), 60)
        line = f"[{minutes}:{seconds:02}] " + ", ".join(map(str, self._tasks))
        if self.on_terminal:
            # A line that wraps could not be erased.
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(_ERASE_LINE + line[: columns - 1], end="", file=sys.stderr, flush=True)
            self._drawn = True
        else:
            print(line, file=sys.stderr, flush=True)

    def _report_until_closed(self) -> None:
        while not self._closed.wait(TERMINAL_INTERVAL if self.on_terminal else PIPE_INTERVAL):
            with self._lock:
                if self._tasks and not self._hidden:
                    self._report()
