"""Names a missing or old dependency before anything trips over it. It imports neither."""

import sys
from importlib import metadata, util

# CI runs the adapter's tests on these. On any other, every model gets the self-check.
TESTED_VERSIONS = ("5.24.0", "5.27.1")
_OLDEST = (5, 24)

for _name in ("torch", "transformers"):
    if sys.modules.get(_name) is None and util.find_spec(_name) is None:
        raise ImportError(
            f"pagedkv.transformers needs torch and transformers, and {_name} is missing; "
            "install pagedkv with its `transformers` extra"
        )

# Older releases pass the cache under another name.
_imported = sys.modules.get("transformers")
_version = metadata.version("transformers") if _imported is None else _imported.__version__
if tuple(int(part) for part in _version.split(".")[:2]) < _OLDEST:
    raise ImportError(
        f"pagedkv.transformers needs transformers {TESTED_VERSIONS[0]} or later, not {_version}; "
        "run `pip install --upgrade transformers`"
    )
