"""How a cache calls a store that is written in Python."""

import gc
import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from pagedkv import _core
from pagedkv._errors import InvalidArgument
from pagedkv._stores import BuiltinStore, Store, as_bytes

_T = TypeVar("_T")
_METHODS = ("contains", "get", "put")


class _Checked:
    """A store written in Python, as the compiled module calls it."""

    def __init__(self, store: Store) -> None:
        self._store, self._warned = store, False

    def contains(self, keys: list[str]) -> list[bool]:
        return self._call("contains", bool, keys)

    def get(self, keys: list[str]) -> list[bytes | None]:
        return self._call("get", lambda value: None if value is None else as_bytes(value), keys)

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
                message = (
                    "%s failed. For further failures, see store_errors and last_store_error()."
                )
                logging.getLogger("pagedkv").warning(message, name, exc_info=True)
            raise


def for_cache(store: Store) -> object:
    """What the compiled module takes. Its own stores need no GIL, unless a method is overridden."""
    if isinstance(store, BuiltinStore) and all(
        getattr(getattr(store, name), "__func__", None) is getattr(BuiltinStore, name)
        for name in _METHODS
    ):
        return store._core
    if _core.note_collection not in gc.callbacks:  # It lets a cycle through the store be collected.
        gc.callbacks.append(_core.note_collection)
    return _Checked(store)
