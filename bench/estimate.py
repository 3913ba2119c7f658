"""A median over rounds, and how sure it is."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

CONFIDENCE = 0.95
#: Rounds go on until each interval reaches no further than this share from its median.
PRECISION = 0.02
#: A figure whose interval reaches further than this is too noisy to judge.
NOISY = 0.05
#: With fewer, not even the least and the greatest sample bound the median.
LEAST_ROUNDS = math.ceil(math.log2(2 / (1 - CONFIDENCE)))


@dataclass(frozen=True)
class Estimate:
    """A median and its interval, which is unbounded if the rounds were too few."""

    value: float
    low: float = -math.inf
    high: float = math.inf

    @property
    def reach(self) -> float:
        """How far the interval's further end lies, as a share of the value."""
        return max(self.value - self.low, self.high - self.value) / self.value

    def __mul__(self, factor: float) -> "Estimate":
        """`factor` is positive."""
        return Estimate(self.value * factor, self.low * factor, self.high * factor)

    def __truediv__(self, divisor: float) -> "Estimate":
        return self * (1 / divisor)


def median(samples: Iterable[float]) -> Estimate:
    """The sign test's interval, which assumes nothing about the shape of the noise."""
    ordered = sorted(samples)
    count = len(ordered)
    # Each sample falls below the true median like a fair coin. Drop as many as that allows.
    dropped, outside = -1, 0
    while 2 * (outside := outside + math.comb(count, dropped + 1)) / 2**count <= 1 - CONFIDENCE:
        dropped += 1
    ends = (ordered[dropped], ordered[-1 - dropped]) if dropped >= 0 else ()
    return Estimate(statistics.median(ordered), *ends)


def ratio(numerators: Iterable[float], denominators: Iterable[float]) -> Estimate:
    """The median over rounds of their ratio, so that a slow spell of the machine cancels out."""
    return median(a / b for a, b in zip(numerators, denominators, strict=True))
