"""The memory of a language model: a paged KV cache with its own attention kernels."""

import contextlib as _contextlib
from importlib.util import find_spec as _find_spec

# A process holds one OpenSSL. Python's own, as in conda, may be newer than the system's, which the
# compiled module would load, and `ssl` could then no longer be imported.
with _contextlib.suppress(ImportError):
    import _ssl  # noqa: F401

if _find_spec("pagedkv._core") is None:
    raise ImportError(
        f"{__path__[0]} has no compiled module for this Python. If that is pagedkv's source "
        "folder, install the package with pip, and start Python in another folder."
    )

from pagedkv import _core, ops
from pagedkv._cache import Cache, Stats
from pagedkv._core import Prefetch, Sequence, Step, merge_states
from pagedkv._errors import BadRecord, CannotRewind, Error, InvalidArgument, IoError, OutOfPages
from pagedkv._layers import Layer, Rope, State
from pagedkv._page_table import PageTable
from pagedkv._spill import Spill
from pagedkv._stores import DirectoryStore, Store, ValkeyStore

__all__ = [
    "BadRecord",
    "Cache",
    "CannotRewind",
    "DirectoryStore",
    "Error",
    "InvalidArgument",
    "IoError",
    "Layer",
    "OutOfPages",
    "PageTable",
    "Prefetch",
    "Rope",
    "Sequence",
    "Spill",
    "State",
    "Stats",
    "Step",
    "Store",
    "ValkeyStore",
    "merge_states",
    "ops",
]
__version__: str = _core.version

# Tracebacks and pickles then name the classes as users do.
for _name in __all__:
    if isinstance(_class := globals()[_name], type):
        _class.__module__ = __name__
