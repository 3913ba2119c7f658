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
class Segment:
    """The new tokens of all the rows that have the same history and the same input."""

    rows: list[int]
    history: int  # The same number for rows with the same past.
    start: int  # The tokens of that past.
    ids: list[int]
    columns: Sequence[int]  # Where the first of the rows has these tokens in the call.
    skippable: int  # How many of the first tokens may come from a cached prefix.
    missed: bool = False  # An earlier lookup for this history fell short, so another would too.
    done: int = 0  # How many are found or computed. Whoever carries out an action updates it.
    spans: Sequence[tuple[int, int]] = ()  # Tokens that see each other, and so share a pass.

    def spans_within(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Counted from `start`."""
        return [(a - start, b - start) for a, b in self.spans if start <= a < stop]


@dataclass(frozen=True, slots=True)
class Rules:
    reuse: bool = False  # What is computed becomes a cached prefix.
    recurrent: bool = False  # The model has recurrent layers.
    by_column: bool = False  # It asks its cache for the one column where all rows of a pass begin.
    has_encoder: bool = False  # Each row of a pass attends to an input of its own.
    indivisible: bool = False  # Its results depend on the length of a pass.
    drafted: int = 0  # The last tokens, which the caller may take back.
    earlier_prompt: Sequence[int] = ()  # Later prompts may share as much with this one as it does.
    resume_cost: int = 1  # Of a token that follows a recurrent state, in tokens of a first pass.
    singly: bool = False  # Only the first pass of a row may have several tokens.

    @property
    def needs_rectangles(self) -> bool:
        """Whether the pieces of a pass must be rows of one length, and not packed into one row."""
        return self.recurrent or self.by_column or self.has_encoder

    def is_worth_resuming(self, segment: Segment, done: int) -> bool:
        """Whether going on from there is less work than the whole segment in a first pass."""
        total = len(segment.ids)
        return bool(segment.start) or (total - done) * self.resume_cost <= total


@dataclass(frozen=True, slots=True)
class LookUp:
    """Starts a segment at its longest cached prefix."""

    segment: Segment


@dataclass(frozen=True, slots=True)
class Compute:
    """Runs the next tokens of some segments in one pass."""

    counts: dict[Segment, int]
    is_draft: bool = False


def merge(segments: Iterable[Segment]) -> list[Segment]:
    """Joins the segments that would compute the same."""
    merged: dict[tuple[int, ...], Segment] = {}
    for segment in segments:
        first = merged.setdefault((segment.history, *segment.ids), segment)
        if first is not segment:
            first.rows += segment.rows
            first.skippable = min(first.skippable, segment.skippable)
    return list(merged.values())


def schedule(segments: list[Segment], rules: Rules) -> Iterator[LookUp | Compute]:
    """Each action depends on how far those before it have brought the segments."""
    segments = [segment for segment in segments if segment.ids]
    yield from _find_prefixes(segments, rules)
    if rules.drafted > 1 and len(segments) == 1:
        segment = segments[0]
        if not rules.indivisible:
            yield from _advance({segment: len(segment.ids) - rules.drafted}, rules)
        if left := len(segment.ids) - segment.done:
            yield Compute({segment: left}, is_draft=True)
        return
    if rules.recurrent and rules.reuse:
        # This leaves a state at the furthest point that the same prompt could resume from.
        yield from _advance({segment: segment.skippable for segment in segments}, rules)
    yield from _advance({segment: len(segment.ids) for segment in segments}, rules)


def _find_prefixes(segments: list[Segment], rules: Rules) -> Iterator[LookUp | Compute]:
    """Computes a shared opening for the first segment that has it, so that the others find it."""
    searching = [
        each for each in segments if not each.start or (each.skippable and not each.missed)
    ]
    searching.sort(key=lambda segment: segment.ids)
    for segment, following in zip_longest(searching, searching[1:]):
        yield LookUp(segment)
        if rules.reuse:
            others = rules.earlier_prompt, following.ids if following else ()
            for shared in sorted(
                min(_common_length(segment.ids, x), segment.skippable) for x in others
            ):
                is_long = shared - segment.done >= _MIN_SHARED_TOKENS
                if is_long and rules.is_worth_resuming(segment, shared):
                    yield from _advance({segment: shared}, rules)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _advance(goals: dict[Segment, int], rules: Rules) -> Iterator[Compute]:
    while left := {
        segment: goal - segment.done for segment, goal in goals.items() if segment.done < goal
    }:
        counts = left if rules.indivisible else _next_counts(left, rules)
        yield Compute(_with_whole_spans(counts, rules))


def _with_whole_spans(counts: dict[Segment, int], rules: Rules) -> dict[Segment, int]:
    """Lengthens each piece that would end inside a span."""
    if not any(segment.spans for segment in counts):
        return counts
    longer = {}
    for segment, count in counts.items():
        spans = segment.spans_within(segment.done, segment.done + count)
        longer[segment] = max(count, spans[-1][1]) if spans else count
    if rules.needs_rectangles and longer != counts:
        return dict([next(iter(longer.items()))])
    return longer


def _next_counts(left: dict[Segment, int], rules: Rules) -> dict[Segment, int]:
    room = max(_STEP_TOKENS, len(left))
    if rules.needs_rectangles:
        return _next_rectangle(left, rules, room)
    if sum(left.values()) <= room:
        return left
    counts = {}
    for segment, remaining in left.items():
        if room:
            counts[segment] = min(remaining, room)
            room -= counts[segment]
    return counts


def _next_rectangle(left: dict[Segment, int], rules: Rules, room: int) -> dict[Segment, int]:
    """Pieces of one length, for models that cannot take several of them packed into a row."""
    shapes = {
        segment: _next_piece(segment, remaining, rules) for segment, remaining in left.items()
    }
    shape = next(iter(shapes.values()))
    count = shape[1]
    alike = [segment for segment in left if shapes[segment] == shape]
    return dict.fromkeys(alike[: max(room // count, 1)], count)


def _next_piece(segment: Segment, remaining: int, rules: Rules) -> tuple[int, int]:
    """Its first column, where that matters, and its length. Pieces end at fixed positions."""
    position = segment.start + segment.done
    if not position and rules.resume_cost > 1:
        count = remaining
    else:
        count = 1 if rules.singly else min(remaining, _STEP_TOKENS - position % _STEP_TOKENS)
    if not rules.by_column:
        return 0, count
    columns = segment.columns[segment.done : segment.done + count]
    return columns[0], _common_length(columns, range(columns[0], columns[0] + count))
