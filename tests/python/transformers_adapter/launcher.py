"""For the tests that run `python -m pagedkv.transformers`."""

import re

LAUNCHER = ["-m", "pagedkv.transformers"]


def counts(log):
    """The tokens computed and reused."""
    (found,) = re.findall(r"^pagedkv: (\d+) tokens computed, (\d+) reused", log, re.MULTILINE)
    return tuple(map(int, found))
