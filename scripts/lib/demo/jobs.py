"""Runs the steps of scripts/lib/setup/setup.sh in the background."""

import re
import subprocess
import threading
from pathlib import Path
from typing import Self

from errors import DemoError
from progress import Progress

SETUP = Path(__file__).parents[1] / "setup" / "setup.sh"
# Ends a job's process group when its input closes, which happens however this program ends. Ninja
# then stops its compilers, and removes their unfinished files.
_WATCHDOG = "{ read -r || kill 0; } <&0 &>/dev/null & exec </dev/null"
_NINJA_STEP = re.compile(r"\[(\d+)/(\d+)\] ")
_SHOWN_LINES = 40  # Of a failed job's output.


class Job:
    """A shell command that shows as one task. Only its notes are printed, unless it fails.

    Leaving `with` stops it, and everything that it started.
    """

    def __init__(self, name: str, command: str, progress: Progress) -> None:
        self._name, self._progress = name, progress
        self._output: list[str] = []
        self._ended = threading.Event()
        self._process = subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", f'{_WATCHDOG}; . "$0"; {command}', SETUP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # That gives it a process group of its own.
        )
        threading.Thread(target=self._follow, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        self._ended.wait()

    def wait(self, watching: "Job | None" = None) -> None:
        """Returns when this job has succeeded. Raises as soon as it or the watched one fails."""
        while not self._ended.wait(0.1):
            if watching:
                watching.check()
        self.check()

    def check(self) -> None:
        """Raises if the job has failed."""
        if self._ended.is_set() and self._process.returncode != 0:
            # A compiler's first error tells the most. Other tools end with theirs.
            failures = (i for i, line in enumerate(self._output) if line.startswith("FAILED: "))
            start = next(failures, max(0, len(self._output) - _SHOWN_LINES))
            shown = "".join(self._output[start : start + _SHOWN_LINES]).rstrip()
            raise DemoError(f"{self._name} failed:\n{shown}")

    def _follow(self) -> None:
        assert self._process.stdout
        try:
            with self._progress.task(self._name) as task, self._process.stdout:
                for line in self._process.stdout:
                    if step := _NINJA_STEP.match(line):
                        task.detail = f"step {step[1]} of {step[2]}"
                    elif line.startswith("note: "):
                        self._progress.say(line.rstrip())
                    else:
                        self._output.append(line)
            self._process.wait()
        finally:
            self._ended.set()
