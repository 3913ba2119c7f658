"""The demo's one exception."""


class DemoError(Exception):
    """The message is for the user, and is shown without a traceback."""
