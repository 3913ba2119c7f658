"""Python imports this at the start of each process under `python -m pagedkv.transformers`.

It imports nothing large, since a program may set variables that torch reads at its own import.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys
import threading
import warnings
from types import ModuleType
from typing import Any

_loading = threading.local()


def _enable(model: Any) -> None:
    if importlib.util.find_spec("pagedkv") is None:
        problem = f"{sys.executable} does not have it"
    else:
        try:
            from pagedkv.transformers._launch.models import enable_or_warn
        except ImportError as error:
            problem = str(error)
        else:
            return enable_or_warn(model)
    warnings.warn(f"{type(model).__name__} runs without pagedkv: {problem}", stacklevel=1)


def _patch(model_class: Any) -> None:
    load = model_class.from_pretrained.__func__

    @functools.wraps(load)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        is_part = getattr(_loading, "is_under_way", False)  # Some models load others as parts.
        _loading.is_under_way = True
        try:
            loaded = load(*args, **kwargs)
        finally:
            _loading.is_under_way = is_part
        if not is_part and "_PAGEDKV_LAUNCHER" in os.environ:
            _enable(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    model_class.from_pretrained = classmethod(from_pretrained)


class _Finder:
    """Patches Transformers' base class as soon as it exists."""

    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> Any:
        if name != "transformers.modeling_utils":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _patch(module.PreTrainedModel)

            spec.loader.exec_module = exec_module
        return spec


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Finder)
_run_the_one_that_this_hides()
