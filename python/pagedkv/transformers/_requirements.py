"""Names a missing or old dependency before anything trips over it. It imports neither."""

from importlib import metadata, util

# The oldest and the newest run the adapter's tests. On any other, every model gets the self-check.
TESTED_VERSIONS = ("5.25.0", "5.27.1")
_OLDEST = (5, 25)

for _name in ("torch", "transformers"):
    if util.find_spec(_name) is None:
        raise ImportError(
            f"pagedkv.transformers needs torch and transformers, and {_name} is missing; "
            "install pagedkv with its `transformers` extra"
        )

# Older releases pass the cache under another name.
_version = metadata.version("transformers")
if tuple(int(part) for part in _version.split(".")[:2]) < _OLDEST:
    raise ImportError(
        f"pagedkv.transformers needs transformers {TESTED_VERSIONS[0]} or later, not {_version}; "
        "run `pip install --upgrade transformers`"
    )
