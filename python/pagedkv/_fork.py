"""Resets state that a forked child must not inherit."""

import os
from collections.abc import Callable


def after_fork_in_child(action: Callable[[], object]) -> None:
    """Has every forked child call `action`. Does nothing on a system without fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)
