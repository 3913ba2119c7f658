"""Runs an unmodified Transformers model on pagedkv: ``enable(model)``, then ``model.generate``."""

import importlib
from typing import TYPE_CHECKING

from pagedkv.transformers import _requirements as _requirements

if TYPE_CHECKING:
    from pagedkv.transformers._enable import Handle, enable
    from pagedkv.transformers._trial import Loss

__all__ = ["Handle", "Loss", "enable"]


def __getattr__(name: str) -> object:
    """Imports torch at first use. `python -m pagedkv.transformers` only starts a program."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("pagedkv.transformers._enable"), name)


def __dir__() -> list[str]:
    return __all__
