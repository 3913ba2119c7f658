"""Byte counts written as text. The parser is in C++, where the command uses it too."""

import unicodedata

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
