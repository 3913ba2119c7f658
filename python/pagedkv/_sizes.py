"""Byte counts that users give. The parser is in C++, where the command uses it too."""

import unicodedata
import warnings

from pagedkv import _core
from pagedkv._errors import InvalidArgument


def parse_size(size: float | str, argument: str) -> int:
    """The bytes in a number, or in text such as "4GiB" or "1.5 GB", rounded down."""
    # The parser knows only ASCII, and pasted text may have other spaces and digits.
    text = "".join(" " if c.isspace() else str(unicodedata.decimal(c, c)) for c in str(size))
    count = _core.parse_size(text.lower().encode(errors="replace"))
    if count is None:
        raise InvalidArgument(
            f"{argument} is {size!r}; pass bytes below 2**63, or text such as '4GiB' "
            f"({_core.size_units})"
        )
    return count


def warn_above_memory_limit(budget: int) -> None:
    """For `Cache.__init__`, whose caller the warning points at."""
    limit = _core.memory_limit()
    if budget > limit:
        warnings.warn(
            f"Cache: memory is {budget} bytes, but this process may use only {limit}, by its "
            "cgroup's limit or the machine's memory. Cached prefixes grow until the budget is "
            "full, so the system may kill the process; give less, and `spill` for the rest",
            RuntimeWarning,
            stacklevel=3,
        )
