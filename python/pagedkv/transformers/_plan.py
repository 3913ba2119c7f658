"""Decides what one decoder call computes: equal rows once, cached prefixes and padding never.

All here is plain data. `_request` carries it out.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

# Tokens in a step. It bounds activations and what windowed layers hold, and it is the spacing of
# the recurrent states that later prompts can resume from.
_STEP_TOKENS = 512
# Rows that share fewer new tokens than this compute them side by side, which saves a pass.
_MIN_SHARED_TOKENS = 16


@dataclass(eq=False, slots=True)
class Job:
    """The new tokens of all the rows that have the same history and the same input."""

    rows: list[int]
    history: int  # The same number for rows with the same past.
    start: int  # The tokens of that past.
    ids: list[int]
    columns: Sequence[int]  # Where the first of the rows has these tokens in the call.
    skippable: int  # How many of the first tokens may come from a cached prefix.
    missed: bool = False  # An earlier lookup for this history fell short, so another would too.
    done: int = 0  # How many are found or computed. Whoever carries out an action updates it.


@dataclass(frozen=True, slots=True)
class Rules:
    reuse: bool = False  # What is computed becomes a cached prefix.
    recurrent: bool = False  # The model has recurrent layers.
    by_column: bool = False  # It asks its cache for the one column where all rows of a pass begin.
    indivisible: bool = False  # Its results depend on the length of a pass.
    drafted: int = 0  # The last tokens, which the caller may take back.
    earlier_prompt: Sequence[int] = ()  # Later prompts may share as much with this one as it does.


@dataclass(frozen=True, slots=True)
class LookUp:
    """Starts a job at its longest cached prefix."""

    job: Job


@dataclass(frozen=True, slots=True)
class Compute:
    """Runs the next tokens of some jobs in one pass."""

    counts: dict[Job, int]
    is_draft: bool = False


def merge(jobs: Iterable[Job]) -> list[Job]:
    """Joins the jobs that would compute the same."""
    merged: dict[tuple[int, ...], Job] = {}
    for job in jobs:
        first = merged.setdefault((job.history, *job.ids), job)
        if first is not job:
            first.rows += job.rows
            first.skippable = min(first.skippable, job.skippable)
    return list(merged.values())


def schedule(jobs: list[Job], rules: Rules) -> Iterator[LookUp | Compute]:
    """Each action depends on how far those before it have brought the jobs."""
    jobs = [job for job in jobs if job.ids]
    yield from _find_prefixes(jobs, rules)
    if rules.drafted > 1 and len(jobs) == 1:
        job = jobs[0]
        if not rules.indivisible:
            yield from _advance({job: len(job.ids) - rules.drafted}, rules)
        yield Compute({job: len(job.ids) - job.done}, is_draft=True)
        return
    if rules.recurrent and rules.reuse:
        # This leaves a state at the furthest point that the same prompt could resume from.
        yield from _advance({job: job.skippable for job in jobs}, rules)
    yield from _advance({job: len(job.ids) for job in jobs}, rules)


def _find_prefixes(jobs: list[Job], rules: Rules) -> Iterator[LookUp | Compute]:
    """Computes an opening that several jobs share for the first of them, so the others find it."""
    searching = [job for job in jobs if not job.start or (job.skippable and not job.missed)]
    searching.sort(key=lambda job: job.ids)
    for job, following in zip_longest(searching, searching[1:]):
        yield LookUp(job)
        if rules.reuse:
            others = rules.earlier_prompt, following.ids if following else ()
            for shared in sorted(min(_common_length(job.ids, x), job.skippable) for x in others):
                if shared - job.done >= _MIN_SHARED_TOKENS:
                    yield from _advance({job: shared}, rules)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _advance(goals: dict[Job, int], rules: Rules) -> Iterator[Compute]:
    while left := {job: goal - job.done for job, goal in goals.items() if job.done < goal}:
        yield Compute(left if rules.indivisible else _next_counts(left, rules))


def _next_counts(left: dict[Job, int], rules: Rules) -> dict[Job, int]:
    room = max(_STEP_TOKENS, len(left))
    if rules.recurrent or rules.by_column:
        return _next_rectangle(left, rules, room)
    if sum(left.values()) <= room:
        return left
    counts = {}
    for job, remaining in left.items():
        if room:
            counts[job] = min(remaining, room)
            room -= counts[job]
    return counts


def _next_rectangle(left: dict[Job, int], rules: Rules, room: int) -> dict[Job, int]:
    """Pieces of one length, for models that cannot take several of them packed into a row."""
    shapes = {job: _next_piece(job, remaining, rules) for job, remaining in left.items()}
    shape = next(iter(shapes.values()))
    count = shape[1]
    return dict.fromkeys([job for job in left if shapes[job] == shape][: room // count], count)


def _next_piece(job: Job, remaining: int, rules: Rules) -> tuple[int, int]:
    """Its first column, where that matters, and its length. Pieces end at fixed positions."""
    count = min(remaining, _STEP_TOKENS - (job.start + job.done) % _STEP_TOKENS)
    if not rules.by_column:
        return 0, count
    columns = job.columns[job.done : job.done + count]
    return columns[0], _common_length(columns, range(columns[0], columns[0] + count))
