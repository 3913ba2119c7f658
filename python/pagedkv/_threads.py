"""Chooses the threads of the operators, and of a cache that was given none."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

from pagedkv import _core
from pagedkv._fork import after_fork_in_child

_IMPORTED_IN = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.


def _in_forked_child() -> bool:
    if os.getpid() != _IMPORTED_IN:
        return True
    # The fork may have come before this module's import, but after torch started its threads.
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _exceeds_cpu_quota(threads: int) -> bool:
    if sys.platform != "linux":
        return False
    # Fewer available CPUs than the process may run on means that there is a quota.
    return _core.available_cpus() < min(threads, len(os.sched_getaffinity(0)))


def default_threads() -> tuple[int | None, bytes | None]:
    """The size of a private pool, or the path of the torch library whose team to borrow.

    With neither, the cache uses the pool that all caches share.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return None, None
    threads = torch.get_num_threads()
    over_quota = _exceeds_cpu_quota(threads)
    if _in_forked_child():
        # GNU OpenMP would wait for ever for the parent's threads.
        return _core.available_cpus() if over_quota else threads, None
    if over_quota:
        # torch sizes its team for the host, and the team's spinning would use up the quota.
        return None, None
    return None, os.fsencode(torch._C.__file__)


@functools.cache
def _choose_threads(with_torch: bool) -> Any:
    return _core.ops.Threads(*default_threads())


after_fork_in_child(_choose_threads.cache_clear)


def operator_threads() -> Any:
    return _choose_threads("torch" in sys.modules)
