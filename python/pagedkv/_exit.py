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
            "A store has stopped answering, so the process ends without it. Writes may be lost."
        )


@atexit.register
def _at_exit() -> None:
    try:
        _finish_writes()
    finally:
        _core.shut_down()


def _other_threads() -> list[threading.Thread]:
    """Those that the process waits for before it ends."""
    current = threading.current_thread()
    return [t for t in threading.enumerate() if t.is_alive() and not t.daemon and t is not current]


def _finish_after_threads() -> None:
    while threads := _other_threads():
        threads[0].join()
    _finish_writes()


def _finish_worker() -> None:
    # A worker may run its finalizers first, and only then tell its other threads to end.
    if _other_threads():
        threading.Thread(target=_finish_after_threads, daemon=False).start()
    else:
        _finish_writes()


class _WorkerExit:
    """A forked worker of `multiprocessing` ends without running the handlers of `atexit`."""

    def __init__(self) -> None:
        self._watching = False
        self._finalized: int | None = None  # The process that has our finalizer.

    def watch(self) -> None:
        """Call it whenever a cache with stores is made."""
        util = sys.modules.get("multiprocessing.util")
        if util is None:
            return
        if not self._watching:
            self._watching = True
            # A worker forgets its finalizers as it starts, which may be after it imported `main`.
            util.register_after_fork(self, _WorkerExit._add_finalizer)
        self._add_finalizer()

    def _add_finalizer(self) -> None:
        from multiprocessing import parent_process, util

        if parent_process() is None or self._finalized == os.getpid():
            return
        self._finalized = os.getpid()
        # The lowest priority runs last, after the finalizers that may still commit tokens.
        finalizer = util.Finalize(None, _finish_worker, exitpriority=-sys.maxsize)
        if util.is_exiting():  # A thread has outlived the worker's function.
            finalizer()


worker_exit = _WorkerExit()

_core.start_process(threading.main_thread().ident or 0)
after_fork_in_child(lambda: _core.start_process(threading.get_ident()))
