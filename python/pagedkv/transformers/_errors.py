"""Why a call cannot run on pagedkv."""

from pagedkv import InvalidArgument


class Unservable(InvalidArgument):
    """The call may be fine for stock Transformers, which then runs it if it can.

    The message completes "pagedkv cannot serve a call: ...".
    """


class ModelChanged(Unservable):
    """The cache was made for the model as it was at `enable`."""

    def __init__(self, change: str) -> None:
        super().__init__(f"{change} after enable(); call enable() again")
