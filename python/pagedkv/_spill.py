"""Where live pages go when memory is full."""

import os
from dataclasses import KW_ONLY, dataclass

from pagedkv._errors import InvalidArgument
from pagedkv._sizes import parse_size


@dataclass(frozen=True)
class Spill:
    """Lets live sequences grow past a cache's `memory`, into a mapped file, on the CPU only.

    Attributes:
        directory: The directory for the file, which is made if need be. The file has no name, so
            nothing is left there however the process ends. Caches may share a directory.
        size: The largest size of each cache's file, in bytes or as text such as "4GiB". Disk space
            is taken only as it is needed.

    Raises:
        InvalidArgument: For a directory that is no path, or a size that cannot be read.
    """

    directory: str | bytes | os.PathLike[str] | os.PathLike[bytes]
    _: KW_ONLY
    size: int | str = "64GiB"

    def __post_init__(self) -> None:
        self._resolve()

    def _resolve(self) -> tuple[bytes, int]:
        try:
            directory = os.fsencode(self.directory)
        except (TypeError, UnicodeError):
            raise InvalidArgument(
                f"Spill: directory is {self.directory!r:.60}; pass a path"
            ) from None
        return directory, parse_size(self.size, "Spill: size")


def resolve_spill(spill: object) -> tuple[bytes, int] | None:
    """The directory and the size, as the compiled module takes them."""
    if spill is None:
        return None
    if not isinstance(spill, Spill):
        raise InvalidArgument(f"Cache: spill is {spill!r:.60}; pass pagedkv.Spill(directory)")
    return spill._resolve()
