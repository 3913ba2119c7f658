"""The emulated CUDA runtime, in the build of the package that has it, and a tiny array library."""

import ctypes as c
from contextlib import contextmanager

import numpy as np

import pagedkv
from capsules import CUDA, Producer

_library = c.CDLL(pagedkv._core.__file__)
IN_USE = hasattr(_library, "emulator_configure")
_COUNTERS = "calls", "allocations", "live", "synchronisations", "uploads", "launches"


def call(name, *arguments):
    """A function of controls.cpp. Integers go at the width of a pointer."""
    passed = [c.c_void_p(x) if isinstance(x, int) else x for x in arguments]
    assert getattr(_library, f"emulator_{name}")(*passed) == 0


@contextmanager
def on_gpu(gpu):
    call("set_device", gpu)
    try:
        yield
    finally:
        call("set_device", 0)


def counters():
    values = (c.c_int64 * len(_COUNTERS))()
    call("count", values)
    return dict(zip(_COUNTERS, values, strict=True))


def free_and_total_bytes(gpu):
    free, total = c.c_size_t(), c.c_size_t()
    with on_gpu(gpu):
        call("measure", c.byref(free), c.byref(total))
    return free.value, total.value


def make_stream(gpu=0):
    """It neither waits for the default stream nor holds that up."""
    handle = c.c_void_p()
    with on_gpu(gpu):
        call("make_stream", c.byref(handle))
    return handle.value


def end_capture(stream):
    handle = c.c_void_p()
    call("end_capture", stream, c.byref(handle))
    return handle.value


class Array(Producer):
    """In a GPU's memory, which the host cannot touch. It is filled when `stream` gets to it."""

    def __init__(self, values, gpu=0, stream=0, **options):
        values, start = np.ascontiguousarray(values), c.c_void_p()
        with on_gpu(gpu):
            call("allocate", c.byref(start), values.nbytes)
            call("copy", start, values.ctypes.data, values.nbytes, stream)
        super().__init__(start.value, values.shape, values.dtype, (CUDA, gpu), **options)
        self._gpu, self._stream = gpu, stream

    def __dlpack__(self, **options):
        consumer = options.get("stream") or 1
        assert options.get("stream") != 0, "DLPack forbids it"
        if consumer != (self._stream or 1):
            with on_gpu(self._gpu):
                call("order", self._stream, consumer)
        return super().__dlpack__(**options)

    def download(self, stream=0):
        values = np.empty(self.shape, self.dtype)
        with on_gpu(self._gpu):
            call("copy", values.ctypes.data, self.address, values.nbytes, stream)
            call("synchronize", stream)
        return values
