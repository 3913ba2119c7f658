"""Torch tensors for the operators' tests: random bits, awkward views and exact comparison."""

import pytest
import torch

import pagedkv

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
DTYPES = [
    *FLOATS,
    *(torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]
FLOAT8 = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    """The same memory as integers, which torch can index and compare whatever the type."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def noise(shape, dtype):
    """Random bit patterns, NaNs among them."""
    count = torch.Size(shape).numel()
    words = torch.empty(count * dtype.itemsize // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
    return words.view(dtype)[:count].view(shape)


def half(*shape):
    return noise(shape, torch.float16)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(bits(actual), bits(expected))


def twin(view):
    """The same view of a copy of all the memory behind it, to write expected values into."""
    copy = torch.empty(0, dtype=view.dtype)
    return copy.set_(
        view.untyped_storage().clone(), view.storage_offset(), view.shape, view.stride()
    )


def all_bytes(view):
    return torch.empty(0, dtype=torch.uint8).set_(view.untyped_storage())


def assert_same_memory(actual, expected):
    """Also compares the bytes between and around the elements."""
    assert torch.equal(all_bytes(actual), all_bytes(expected))


def to_float8(values, dtype):
    """Codes as uint8. torch rounds to nearest even, but does not saturate."""
    largest = torch.finfo(dtype).max
    return bits(values.float().clamp(-largest, largest).to(dtype))


def _tensors_in(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif isinstance(value, torch.Tensor):
            yield value


def assert_refused(operator, arguments, message):
    """The error names the operator and matches `message`, and no tensor has changed."""
    tensors = list(_tensors_in(arguments.values()))
    before = [all_bytes(tensor).clone() for tensor in tensors]
    with pytest.raises(pagedkv.InvalidArgument, match=message) as caught:
        operator(**arguments)
    assert str(caught.value).startswith(operator.__name__.removesuffix("_functional") + ": ")
    for tensor, saved in zip(tensors, before, strict=True):
        assert torch.equal(all_bytes(tensor), saved)
