"""An attention workload, the data that every side gets for it, and the right answer."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_POOL_ROWS = 4096
_CHECKED_TOKENS = 12


@dataclass(frozen=True)
class Case:
    """One layer call: each sequence attends causally with its last `new` tokens."""

    name: str
    query_heads: int
    kv_heads: int
    head_dim: int
    lengths: tuple[int, ...]  # The new tokens included.
    new: int = 1
    shared: int = 0  # Leading tokens that all sequences have in common.
    window: int | None = None
    latent_dim: int | None = None  # The value is this much of the key (MLA).
    calibrated: bool = False  # Whether our keys have a center and a spread.
    depth: int = 32  # Layers in one step, at most.

    @property
    def group(self) -> int:
        return self.query_heads // self.kv_heads

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def uniform(self) -> bool:
        """Whether a dense [batch, heads, tokens, dim] tensor and a causal mask describe it."""
        return len(set(self.lengths)) == 1 and self.window is None

    def first_visible(self, position: int) -> int:
        return max(0, position + 1 - self.window) if self.window else 0

    @property
    def stored_tokens(self) -> int:
        """Tokens that some query sees, the shared ones counted once."""
        seen = sum(n - self.first_visible(n - self.new) for n in self.lengths)
        return seen - self.shared * (len(self.lengths) - 1)

    def kv_bytes(self, bits: float) -> float:
        channels = self.head_dim if self.latent_dim else 2 * self.head_dim
        return self.stored_tokens * self.kv_heads * channels * bits / 8

    @property
    def flop(self) -> int:
        """The two matrix products, over the pairs that the mask allows."""
        positions = (p for n in self.lengths for p in range(n - self.new, n))
        pairs = sum(p + 1 - self.first_visible(p) for p in positions)
        return 2 * pairs * self.query_heads * (self.head_dim + self.value_dim)

    def __str__(self) -> str:
        low, high = min(self.lengths), max(self.lengths)
        text = f"{self.query_heads}/{self.kv_heads}x{self.head_dim}, {len(self.lengths)} x "
        text += f"{low}" if low == high else f"{low}..{high}"
        details = {
            "new": self.new if self.new > 1 else 0,
            "shared": self.shared,
            "in the window": self.window,
            "latent": self.latent_dim,
        }
        text += ", calibrated" * self.calibrated
        return text + "".join(f", {n} {what}" for what, n in details.items() if n)


@dataclass(frozen=True)
class Rotation:
    """One timed pass is `steps` steps of `depth` layers, each layer with KV of its own."""

    steps: int
    depth: int

    @property
    def layers(self) -> int:
        return self.steps * self.depth

    @staticmethod
    def covering(case: Case, bits: float, size: int, flop: float) -> "Rotation":
        """Enough layers for `size` bytes, or as many as `flop` pays for if that is fewer."""
        layers = max(1, min(math.ceil(size / case.kv_bytes(bits)), int(flop / case.flop)))
        steps = math.ceil(layers / case.depth)
        return Rotation(steps, math.ceil(layers / steps))


def random_values(seed: int, *shape: int) -> Array:
    """Normal float32 values that float16 and bfloat16 both hold exactly."""
    # RandomState gives the same stream in every NumPy, and peers may have their own.
    values = np.random.RandomState(seed).standard_normal(shape).astype(np.float32)
    values[np.abs(values) < 2.0**-14] = 0
    return (values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)


def attention(q: Array, k: Array, v: Array) -> Array:
    """Unmasked attention of rows [n, dim] in float64."""
    scores = q.astype(np.float64) @ k.astype(np.float64, copy=False).T / math.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    result: Array = weights @ v.astype(np.float64, copy=False) / weights.sum(-1, keepdims=True)
    return result


def relative_error(got: Array, expected: Array) -> float:
    """The worst relative L2 error over the leading axis; infinite if anything is not a number."""
    rows = len(expected)
    miss = np.linalg.norm((got - expected).reshape(rows, -1), axis=1)
    worst = float(np.max(miss / np.linalg.norm(expected.reshape(rows, -1), axis=1)))
    return math.inf if math.isnan(worst) else worst


class Data:
    """The inputs of a case, the same in every process and for every layer.

    Each key and value is a row of a small `pool`, drawn on its own. So a side converts the pool
    once and fills its cache at the speed of a copy, and yet no stretch of a context repeats
    another: a side that skips tokens gets a wrong answer.
    """

    def __init__(self, case: Case) -> None:
        self.case = case
        self.pool = random_values(0, _POOL_ROWS, case.head_dim)
        draw = np.random.RandomState(1).randint
        shapes = [(n, case.kv_heads) for n in case.lengths]
        #: For each sequence, [tokens, kv_heads] indexes into `pool`.
        self.keys = [draw(_POOL_ROWS, size=shape) for shape in shapes]
        self.values = [draw(_POOL_ROWS, size=shape) for shape in shapes]
        if case.latent_dim:
            self.values = self.keys
        for rows in (self.keys, self.values):
            for sequence in rows[1:]:
                sequence[: case.shared] = rows[0][: case.shared]
        #: [sequences * new, query_heads, head_dim]
        self.q = random_values(2, _POOL_ROWS, case.head_dim)[
            draw(_POOL_ROWS, size=(len(case.lengths) * case.new, case.query_heads))
        ]

    def new_tokens(self, rows: list[Array]) -> Array:
        """The step's own `keys` or `values`, [sequences * new, kv_heads, head_dim]."""
        return self.pool.take(np.concatenate([each[-self.case.new :] for each in rows]), axis=0)

    @staticmethod
    def head_major(rows: list[Array]) -> Array:
        """`keys` or `values` of a uniform case as one index, [sequences, kv_heads, tokens]."""
        return np.ascontiguousarray(np.stack(rows).transpose(0, 2, 1))

    def expected(self) -> "Expected":
        """Every head's output for a spread of each sequence's tokens, the first and last too."""
        case = self.case
        pool = self.pool.astype(np.float64)
        picks = np.unique(np.linspace(0, case.new - 1, _CHECKED_TOKENS).astype(int))
        rows = np.arange(len(case.lengths))[:, None] * case.new + picks
        out = np.empty((*rows.shape, case.kv_heads, case.group, case.value_dim))
        for s, head in np.ndindex(len(case.lengths), case.kv_heads):
            k = pool[self.keys[s][:, head]]
            v = pool[self.values[s][:, head], : case.value_dim]
            for i, pick in enumerate(picks):
                position = case.lengths[s] - case.new + int(pick)
                seen = slice(case.first_visible(position), position + 1)
                q = self.q[rows[s, i], head * case.group : (head + 1) * case.group]
                out[s, i, head] = attention(q, k[seen], v[seen])
        return Expected(rows.ravel(), out.reshape(rows.size, case.query_heads, case.value_dim))


@dataclass(frozen=True)
class Expected:
    rows: Array
    output: Array

    def error(self, output: Array) -> float:
        return relative_error(output[self.rows], self.output)
