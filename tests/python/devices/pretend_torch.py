"""Has torch act as if it had the emulated GPUs.

A tensor "on a GPU" is a CPU tensor whose storage is marked. As on a real one, it has no NumPy view
and does not mix with tensors elsewhere. A torch call on it first finishes the current stream, and
no other, so work that was not ordered before it is missing from its result. In a graph,
it takes the calls that work in place and those that make a view or an empty tensor.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import emulator
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from capsules import CUDA, tensor_in

_METADATA = {"__set__", "is_neg", "_parse_to", "_has_compatible_shallow_copy_type"}
_MAY_MIX = {"__getitem__", "__setitem__", "copy_"}
_WAIT = {"tolist", "item", "equal", "allclose", "nonzero", "__bool__", "__int__", "__float__"}
_COMPUTE_NOTHING = {"__getitem__", "view", "detach", "size", "dim", "is_conj", "new_empty"}
_to_dlpack = torch.utils.dlpack.to_dlpack
_in_flight = []  # Real memory is reused in stream order. This is kept until the test ends.


def _gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "gpu", None)


def _number(device):
    device = torch.device(device)
    return (device.index or 0) if device.type == "cuda" else None


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _mark(result, gpu):
    for tensor in _tensors(result):
        tensor.untyped_storage().gpu = gpu
    return result


def _export(tensor):
    capsule = _to_dlpack(tensor)
    if (gpu := _gpu(tensor)) is not None:
        tensor_in(capsule).device_type, tensor_in(capsule).device_id = CUDA, gpu
        _in_flight.append(tensor)
    return capsule


class _Stream:
    def __init__(self, handle, device):
        self.cuda_stream, self.device_index = handle, device

    def synchronize(self):
        with emulator.on_gpu(self.device_index):
            emulator.call("synchronize", self.cuda_stream)

    def wait_stream(self, other):
        with emulator.on_gpu(self.device_index):
            emulator.call("order", other.cuda_stream, self.cuda_stream)


class _Graph:
    """Runs of captured work, with torch's own calls between them."""

    def __init__(self, current):
        self._current, self.steps = current, []

    def end_run(self, stream):
        graph = emulator.end_capture(stream)
        self.steps.append(lambda: emulator.call("launch", graph, self._current[0]))

    def replay(self):
        for step in self.steps:
            step()


class PretendTorch(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = 0  # Calls that would have made the host wait.
        self._current = [0, 0]
        self._finishes = 0
        self._graph = None  # The one under capture.

    @contextmanager
    def installed(self):
        cuda = {
            "is_initialized": lambda: True,
            "manual_seed_all": lambda seed: None,
            "device_count": lambda: 2,
            "current_device": lambda: 0,
            "mem_get_info": lambda device: emulator.free_and_total_bytes(_number(device)),
            "Stream": lambda device=0: _Stream(emulator.make_stream(device), device),
            "ExternalStream": _Stream,
            "default_stream": lambda device: _Stream(0, device),
            "current_stream": lambda device: SimpleNamespace(record_event=self._event),
            "stream": self._using,
            "synchronize": lambda device=0: self._finish(0),
            "CUDAGraph": lambda: _Graph(self._current),
            "graph": self._capturing,
            "_sleep": lambda cycles: None,  # Emulated work is always as late as it can be.
        }
        with ExitStack() as stack:
            stack.callback(_in_flight.clear)
            stack.callback(emulator.call, "configure", False, False)
            emulator.call("configure", True, False)
            stack.enter_context(patch.multiple(torch.cuda, **cuda))
            current = self._current.__getitem__
            stack.enter_context(
                patch.object(torch._C, "_cuda_getCurrentRawStream", current, create=True)
            )
            stack.enter_context(self)
            yield self

    @contextmanager
    def _using(self, stream):
        gpu = stream.device_index
        before, self._current[gpu] = self._current[gpu], stream.cuda_stream
        try:
            yield
        finally:
            self._current[gpu] = before

    @contextmanager
    def _capturing(self, graph):
        self._finish(0)
        with self._using(_Stream(emulator.make_stream(), 0)):
            emulator.call("begin_capture", self._current[0])
            self._graph = graph
            try:
                yield
            finally:
                self._graph = None
                graph.end_run(self._current[0])

    def _capture(self, func, args, kwargs):
        self._graph.end_run(self._current[0])
        self._graph.steps.append(lambda: func(*args, **kwargs))
        emulator.call("begin_capture", self._current[0])
        return args[0]

    def _event(self):
        before = self._finishes
        return SimpleNamespace(query=lambda: self._finishes > before)

    def _finish(self, gpu):
        self._finishes += 1
        with emulator.on_gpu(gpu):
            emulator.call("synchronize", self._current[gpu])

    def _move(self, tensor, gpu, dtype=None, copy=False):
        source = _gpu(tensor)
        if source is not None:
            self._finish(source)
        self.waits += source is not None and gpu is None
        return _mark(tensor.to(dtype or tensor.dtype, copy=copy or gpu != source), gpu)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            if func.__self__ is torch.Tensor.device and _gpu(args[0]) is not None:
                return torch.device("cuda", _gpu(args[0]))
            return func(*args)
        if name in _METADATA or func is torch.device:
            return func(*args, **kwargs)
        if name == "pin_memory":
            pinned = args[0].clone()
            pinned.untyped_storage().pinned = True
            return pinned
        if name == "is_pinned":
            return hasattr(args[0].untyped_storage(), "pinned")
        if name == "cpu":
            return self._move(args[0], None)
        if name == "to":
            copy = kwargs.pop("copy", False)
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            like = _tensors(args[1:]) or (args[:1] if device is None else None)
            return self._move(args[0], _gpu(like[0]) if like else _number(device), dtype, copy)
        if name == "as_tensor" and torch.is_tensor(args[0]) and kwargs.get("device"):
            return self._move(args[0], _number(kwargs["device"]), kwargs.get("dtype"))
        return self._compute(func, args, kwargs)

    def _compute(self, func, args, kwargs):
        name, tensors = func.__name__, _tensors([args, kwargs])
        places = {_gpu(tensor) for tensor in tensors if tensor.ndim or _gpu(tensor) is not None}
        gpu = next(iter(places - {None}), None)
        if len(places) > 1 and not (name in _MAY_MIX and _gpu(args[0]) is not None):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        if gpu is not None:
            if name in ("numpy", "__array__"):
                raise TypeError("a tensor on a GPU has no NumPy view")
            if self._graph is None:
                self._finish(gpu)
            elif name.endswith("_") and not name.endswith("__"):
                return self._capture(func, args, kwargs)
            else:
                assert name in _COMPUTE_NOTHING, f"{name} cannot be captured here"
            self.waits += name in _WAIT
        if kwargs.get("device") is not None and (gpu := _number(kwargs["device"])) is not None:
            kwargs["device"] = "cpu"
        result = func(*args, **kwargs)
        return result if gpu is None else _mark(result, gpu)


if emulator.IN_USE:
    torch.utils.dlpack.to_dlpack = _export  # For good: the binding looks it up once.
