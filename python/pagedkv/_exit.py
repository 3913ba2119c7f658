"""Finishes the writes to stores when the process ends."""

import atexit
import logging
import os
import sys
import threading

from pagedkv import _core
from pagedkv._fork import after_fork_in_child


def _finish_writes() -> None:
    if not _core.finish_writes():
        logging.getLogger("pagedkv").warning(
            "A store has stopped answering, so the process ends with writes to it pending."
        )


@atexit.register
def _at_exit() -> None:
    try:
        _finish_writes()
    finally:
        _core.shut_down()


class _WorkerExit:
    """A forked worker of `multiprocessing` ends without running the handlers of `atexit`."""

    def __init__(self) -> None:
        self._process: int | None = None

    def watch(self) -> None:
        """Call it whenever a cache with stores is made."""
        util = sys.modules.get("multiprocessing.util")
        if util is None or self._process == os.getpid():
            return
        self._process = os.getpid()
        # A worker forgets its finalizers as it starts, which may be after it has imported `main`.
        util.register_after_fork(self, _WorkerExit._add_finalizer)
        self._add_finalizer()

    def _add_finalizer(self) -> None:
        from multiprocessing import parent_process, util

        if parent_process() is not None:
            # The lowest priority runs last, after the finalizers that may still commit tokens.
            util.Finalize(None, _finish_writes, exitpriority=-sys.maxsize)


worker_exit = _WorkerExit()

_core.start_process(threading.main_thread().ident or 0)
after_fork_in_child(lambda: _core.start_process(threading.get_ident()))
