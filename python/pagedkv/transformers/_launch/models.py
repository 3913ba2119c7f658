"""Enables the models of a process that the launcher has started."""

import functools
import json
import os
import warnings
from typing import Any

import pagedkv
from pagedkv.transformers._adapter import Adapter
from pagedkv.transformers._enable import enable
from pagedkv.transformers._launch.command import SETTINGS_VARIABLE, open_store
from pagedkv.transformers._launch.tally import Tally

_settings = json.loads(os.environ[SETTINGS_VARIABLE])
_tally = Tally(_settings["tally"])


def enable_or_warn(model: Any) -> None:
    options = dict(_settings["options"])
    options["stores"] = [open_store(place) for place in options["stores"]]
    try:
        enable(model, **options)
    except pagedkv.Error as error:
        if (earlier := Adapter.of(model)) is not None:
            earlier.uninstall()
        warnings.warn(f"{type(model).__name__} runs without pagedkv: {error}", stacklevel=1)
        return
    adapter = Adapter.of(model)
    assert adapter is not None
    # Programs often move a model or change its dtype after they have loaded it.
    adapter.on_change = functools.partial(enable_or_warn, model)
    adapter.decoder.on_tokens = _tally.add_tokens
    _tally.add_model()
