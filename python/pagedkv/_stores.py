"""Where a cache keeps prefixes for other processes."""

import atexit
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from pagedkv import _core
from pagedkv._errors import InvalidArgument
from pagedkv._fork import after_fork_in_child
from pagedkv._sizes import parse_size

_T = TypeVar("_T")
_METHODS = ("contains", "get", "put")

atexit.register(_core.stop_calling_python)
after_fork_in_child(_core.forget_other_threads)


class Store(ABC):
    """Bytes under keys. Subclass it to keep prefixes anywhere; it may forget any entry at any time.

    Each method returns one result for each key, in order. A cache calls them from several threads
    at once, its own among them, and takes an exception for a miss, counted in `store_errors`.
    They must return in bounded time, and must not use that cache.
    """

    @abstractmethod
    def contains(self, keys: Sequence[str]) -> Sequence[bool]:
        """Which keys are present. Changes nothing, not even what is forgotten next."""

    @abstractmethod
    def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        """The values, with None for each that is missing or cannot be read."""

    @abstractmethod
    def put(self, keys: Sequence[str], values: Sequence[bytes]) -> Sequence[bool]:
        """Stores each value whole, in place of any earlier one, and tells which were stored."""


def _as_bytes(value: Any) -> bytes:
    try:
        return value if isinstance(value, bytes) else memoryview(value).tobytes()
    except TypeError:
        raise InvalidArgument(f"a value is of type {type(value).__name__}; pass bytes") from None


class _Builtin(Store):
    """A call of which every key fails raises IoError, with the reason."""

    _core: _core.Store

    def contains(self, keys: Sequence[str]) -> list[bool]:
        return self._core.contains(keys)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._core.get(keys)

    def put(self, keys: Sequence[str], values: Sequence[bytes]) -> list[bool]:
        if not isinstance(values, Iterable):
            raise InvalidArgument(f"put: values is {values!r:.60}; pass a list of bytes")
        return self._core.put(keys, tuple(map(_as_bytes, values)))


class DirectoryStore(_Builtin):
    """Files in a directory that any number of processes may share, private to their owner.

    Any threads may call it at once.

    Args:
        path: The directory. It is made if need be, and other files in it are left alone.
        size: The most that the entries may take, those of earlier runs included, in bytes or as
            text such as "50GiB". The entries used longest ago make room.

    Raises:
        InvalidArgument: For a size below 8 KiB.
        IoError: If the directory cannot be used, and from a call of which every key fails.
    """

    def __init__(self, path: str | os.PathLike[str], *, size: int | str = "10GiB") -> None:
        try:
            encoded = os.fsencode(path)
        except (TypeError, UnicodeError):
            raise InvalidArgument(f"DirectoryStore: path is {path!r:.60}; pass a path") from None
        self._core = _core.directory_store(encoded, parse_size(size, "DirectoryStore: size"))
        self._arguments = f"{os.fsdecode(encoded)!r}, size={size!r}"

    def __repr__(self) -> str:
        return f"pagedkv.DirectoryStore({self._arguments})"


class ValkeyStore(_Builtin):
    """Entries in Valkey or Redis, on one server or a cluster. It connects when first used.

    Any threads may call it at once. No message or `repr` shows the password.

    Args:
        url: `valkey://[[user]:password@]host[:port][/database][?timeout=seconds]`, or the same
            with `redis://`. Any node stands for its cluster. `timeout`, 2 by default, is how long
            a server may keep a call waiting.

    Raises:
        InvalidArgument: For a malformed URL, or in a build without hiredis.
        IoError: From a call of which every key fails.
    """

    def __init__(self, url: str) -> None:
        # No message may quote it: it holds the password.
        if not isinstance(url, str):
            raise InvalidArgument(f"ValkeyStore: url is of type {type(url).__name__}; pass a str")
        try:
            encoded = url.encode(errors="surrogateescape")
        except UnicodeError:
            raise InvalidArgument("ValkeyStore: url is not valid Unicode") from None
        self._core = _core.valkey_store(encoded)

    def __repr__(self) -> str:
        return f"<pagedkv.ValkeyStore at {self._core.address()}>"


class _Checked:
    """A store written in Python, as the compiled module calls it."""

    def __init__(self, store: Store) -> None:
        self._store, self._warned = store, False

    def contains(self, keys: list[str]) -> list[bool]:
        return self._call("contains", bool, keys)

    def get(self, keys: list[str]) -> list[bytes | None]:
        return self._call("get", lambda value: None if value is None else _as_bytes(value), keys)

    def put(self, keys: list[str], values: list[bytes]) -> list[bool]:
        return self._call("put", bool, keys, values)

    def _call(self, method: str, convert: Callable[[Any], _T], *lists: list[Any]) -> list[_T]:
        name, count = f"{type(self._store).__name__}.{method}", len(lists[0])
        try:
            returned = getattr(self._store, method)(*lists)
            results = list(map(convert, returned)) if isinstance(returned, Iterable) else None
            if results is None or len(results) != count:
                raise InvalidArgument(f"{name} must return one result for each of {count} keys")
            return results
        except Exception:
            if not self._warned:  # The cache only counts it, which would hide a plain mistake.
                self._warned = True
                message = "%s failed. Further failures are only counted, in store_errors."
                logging.getLogger("pagedkv").warning(message, name, exc_info=True)
            raise


def for_cache(store: Store) -> object:
    """What the compiled module takes. Its own stores need no GIL, unless a method is overridden."""
    if isinstance(store, _Builtin) and all(
        getattr(getattr(store, name), "__func__", None) is getattr(_Builtin, name)
        for name in _METHODS
    ):
        return store._core
    return _Checked(store)
