"""Where a model lies, and how much memory its cache takes there."""

import torch

from pagedkv import _core
from pagedkv.transformers._errors import Unservable


def device_of(parameters: list[torch.Tensor]) -> torch.device:
    """The one device on which all of a decoder's layers compute."""
    device = parameters[0].device
    names = set(map(str, {parameter.device for parameter in parameters}))
    if device.type == "cpu":
        names.discard("meta")  # Weights that wait on a disk come to the CPU for their turn.
    if len(names) > 1:
        raise Unservable(
            f"the model is spread over {' and '.join(sorted(names))}, but a cache lies on one "
            "device; load it without `device_map`, or with one that names a single device"
        )
    if device.type not in ("cpu", "cuda"):
        raise Unservable(f"the model is on {device}, not on the CPU or a CUDA GPU")
    return device


def default_memory(device: torch.device) -> int:
    if device.type == "cuda":
        # All of it is reserved at once, and activations need the rest.
        return torch.cuda.mem_get_info(device)[0] // 2
    return _core.memory_limit() // 4
