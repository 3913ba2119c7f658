"""Where a cache keeps prefixes for other processes."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from pagedkv import _core
from pagedkv._errors import InvalidArgument
from pagedkv._sizes import parse_size


class Store(ABC):
    """A key-value store in which a cache keeps prefixes for other processes.

    Subclass it to keep them anywhere. A store may forget any entry at any time.

    Each method returns one result for each key, in order. A cache calls the methods from several
    threads at once, including its own. It treats an exception as a miss, and counts it in
    `store_errors`. They must return in bounded time, and must not use that cache.
    """

    @abstractmethod
    def contains(self, keys: Sequence[str]) -> Sequence[bool]:
        """Tells which keys are present. It changes nothing, not even the order of eviction."""

    @abstractmethod
    def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        """Returns the value of each key, or None where it is missing or cannot be read."""

    @abstractmethod
    def put(self, keys: Sequence[str], values: Sequence[bytes]) -> Sequence[bool]:
        """Stores each value whole, in place of any earlier one, and tells which were stored."""


def as_bytes(value: Any) -> bytes:
    try:
        return value if isinstance(value, bytes) else memoryview(value).tobytes()
    except TypeError:
        raise InvalidArgument(f"a value is of type {type(value).__name__}; pass bytes") from None


class BuiltinStore(Store):
    """A call of which every key fails raises IoError, with the reason."""

    _core: _core.Store

    def contains(self, keys: Sequence[str]) -> list[bool]:
        return self._core.contains(keys)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._core.get(keys)

    def put(self, keys: Sequence[str], values: Sequence[bytes]) -> list[bool]:
        if not isinstance(values, Iterable):
            raise InvalidArgument(f"put: values is {values!r:.60}; pass a list of bytes")
        return self._core.put(keys, tuple(map(as_bytes, values)))


class DirectoryStore(BuiltinStore):
    """A store of files in a directory, which any number of processes may share.

    Only their owner can read the files. Any threads may call it at once.

    Args:
        path: The directory. It is made if need be, and other files in it are left alone.
        size: The most that the entries may take, those of earlier runs included, in bytes or as
            text such as "50GiB". The least recently used entries are evicted at that size, and
            when the disk is full.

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


class ValkeyStore(BuiltinStore):
    """A store in Valkey or Redis, on one server or a cluster. It connects when first used.

    Any threads may call it at once. No message or `repr` shows the password.

    Args:
        url: `valkey://[[user]:password@]host[:port][,host[:port]...][/database][?options]`, the
            same with `valkeys://` for TLS, or `unix://[[user]:password@]/path[?options]`.
            `redis://` and `rediss://` work too. The hosts are nodes of one cluster, or a primary
            and its replicas. The main options, joined by `&`:

            - `timeout`: The seconds for which a server may keep a call waiting, 2 by default.
            - `prefix`: Text to put before every key.
            - `ttl`: The seconds from an entry's last use until it expires.
            - `ssl_ca_certs`: A file of the CAs to trust, in place of the system's.
            - `ssl_certfile`, `ssl_keyfile`: The client's certificate and its key.

    Raises:
        InvalidArgument: For a malformed URL, a certificate or key that cannot be loaded, or in a
            build without hiredis or, for TLS, without OpenSSL.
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
