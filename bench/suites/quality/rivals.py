"""llama.cpp's q8_0 and q4_0 rounding, with and without its rotation."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bench.case import Array

BLOCK = 32


def q8_0(x: Array) -> Array:
    """Blocks of 32 share a float16 step, 1/127 of their largest magnitude."""
    blocks = x.reshape(-1, BLOCK)
    step = np.abs(blocks).max(axis=1, keepdims=True) / 127
    codes = np.trunc(blocks * _inverse(step) + np.copysign(0.5, blocks))
    return np.asarray(codes * step.astype(np.float16), np.float32).reshape(x.shape)


def q4_0(x: Array) -> Array:
    """Blocks of 32 share a float16 step that gives their largest magnitude the code -8."""
    blocks = x.reshape(-1, BLOCK)
    step = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1) / -8
    codes = np.minimum(np.floor(blocks * _inverse(step) + 8.5), 15) - 8
    return np.asarray(codes * step.astype(np.float16), np.float32).reshape(x.shape)


def _inverse(step: Array) -> Array:
    inverse = np.zeros_like(step)
    np.divide(1, step, out=inverse, where=step != 0)
    return inverse


def _rotated(rounding: Callable[[Array], Array], x: Array) -> Array:
    """Rounds in a Hadamard basis, as recent versions of llama.cpp do."""
    size = x.shape[-1] & -x.shape[-1]
    sylvester = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1))
    basis = (sylvester / size**0.5).astype(np.float32)
    rounded: Array = rounding(x.reshape(-1, size) @ basis) @ basis
    return rounded.reshape(x.shape)


@dataclass(frozen=True)
class Rival:
    name: str
    format: str  # Ours of the same width.
    bits: float
    rounding: Callable[[Array], Array]


RIVALS = (
    Rival("q8_0", "int8", 8.5, q8_0),
    Rival("q8_0, rotated", "int8", 8.5, functools.partial(_rotated, q8_0)),
    Rival("q4_0", "int4", 4.5, q4_0),
    Rival("q4_0, rotated", "int4", 4.5, functools.partial(_rotated, q4_0)),
)
