"""What a run found, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from bench.estimate import NOISY, Estimate


@dataclass(frozen=True)
class Figure:
    """A ratio or a size, with the target that it is held to."""

    suite: str
    case: str
    format: str
    measure: str
    value: float
    unit: str = "x"  # "%" shows a fraction as a percentage.
    at_least: float | None = None
    at_most: float | None = None
    aim: float | None = None
    against: str = ""  # Who or what the other side of the ratio turned out to be.
    # Of a timed figure: the two ends, or none if the rounds were too few.
    interval: list[float] | None = None

    @property
    def noisy(self) -> bool:
        return self.interval is not None and Estimate(self.value, *self.interval).reach > NOISY

    @property
    def sure(self) -> bool:
        """Whether the whole interval lies on one side of the target."""
        if self.interval is None:
            return True
        ends = [replace(self, value=end).met for end in self.interval]
        return ends == [self.met] * 2

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


@dataclass(frozen=True)
class Timing:
    """One side's time for a unit of work (for attention, a layer call) in each round."""

    suite: str
    case: str
    work: str
    side: str
    way: str
    seconds: list[float]
    storage: str = ""
    bytes: float = 0
    flop: float = 0
    rotated_bytes: float = 0
    error: float | None = None
    amx: bool = False


@dataclass
class Results:
    cpu: str
    threads: int
    commands: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # What was not measured, and why.
    failures: list[str] = field(default_factory=list)  # Wrong answers and crashes.
    figures: list[Figure] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        fields = json.loads(path.read_text())
        fields["figures"] = [Figure(**figure) for figure in fields["figures"]]
        fields["timings"] = [Timing(**timing) for timing in fields["timings"]]
        return Results(**fields)

    def merge(self, later: "Results") -> None:
        """Adds a later run, whose rows replace those that measure the same thing."""
        if (later.cpu, later.threads) != (self.cpu, self.threads):
            raise ValueError(
                f"a run with {later.threads} threads of {later.cpu} cannot join one with "
                f"{self.threads} threads of {self.cpu}; report them apart"
            )
        figures = {(f.suite, f.case, f.format, f.measure): f for f in self.figures + later.figures}
        timings = {
            (t.suite, t.case, t.side, t.storage, t.amx): t for t in self.timings + later.timings
        }
        self.figures, self.timings = list(figures.values()), list(timings.values())
        self.commands = list(dict.fromkeys(self.commands + later.commands))
        self.failures += later.failures
        self.versions |= later.versions
        skipped = self.skipped | later.skipped
        self.skipped = {what: why for what, why in skipped.items() if what not in self.versions}
