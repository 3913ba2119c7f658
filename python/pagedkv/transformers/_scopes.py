"""Gives each request the scope of the model's present state, and decides when to read the weights.

Only a checksum shows that the weights are those that made a prefix, and it takes about as long as
a token. A prompt that opens like no earlier one has no prefix to find, so it need not wait:

- In `generate`, its tokens go under the last scope, and the checksum follows the last token, or
  the first that a streamer gets. If that shows a change, the scope holds wrong keys, and is never
  used again.
- A call that is hardly more work than the checksum keeps nothing. If its opening comes again, it is
  no longer new.
"""

import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

from pagedkv.transformers._checksum import current_checksum
from pagedkv.transformers._hooks import HookGuard
from pagedkv.transformers._identity import Identity, Surroundings
from pagedkv.transformers._members import Members
from pagedkv.transformers._plan import Segment

_SMALL_MODEL_BYTES = 16 << 20  # Reading this takes no longer than deciding whether to.
_OPENING_TOKENS = 8  # A shorter hit would save less than the checksum costs.
_REMEMBERED_OPENINGS = 1 << 16
# Work is counted in reads of the weights. A new token takes one, as do this many prompt tokens.
_PROMPT_TOKENS_PER_READ = 8
_READS_WORTH_KEEPING = 8


@dataclass(eq=False)
class Scope:
    """One request's share of the prefix index."""

    name: str
    variant: str  # What sets its results apart, besides the model.
    identity: Identity | None = None
    is_checked: bool = True  # Until then nothing may be found in it.


@dataclass(frozen=True)
class Outlook:
    """What a call of `generate` says about the decoder calls that are to come."""

    new_tokens: int | None  # At most.
    afterwards: ExitStack | None  # It is closed after the last of them.


class FixedScopes:
    """For a model that cannot change, as during the self-check."""

    def open(
        self, members: Members, segments: list[Segment], variant: str, outlook: Outlook | None
    ) -> Scope | None:
        """The scope of a new request, or None if its tokens are not to be kept."""
        return Scope(variant, variant)

    def holds(self, scope: Scope, variant: str) -> bool:
        """Whether a request's next tokens still belong in its scope."""
        return scope.variant == variant

    def release(self) -> None:
        """Undoes what was done to the model."""


class Scopes(FixedScopes):
    def __init__(self, members: Members, *, frozen: bool, has_stores: bool) -> None:
        self._frozen, self._device = frozen, members.decoder.device
        self._members, self._hooks = members, HookGuard(members)
        size = sum(parameter.numel() * parameter.element_size() for parameter in members.parameters)
        # A store may hold any opening, and what has gone there cannot be taken back.
        self._may_wait = size > _SMALL_MODEL_BYTES and not has_stores
        self._lock = threading.Lock()
        self._openings: dict[int, None] = {}  # Their hashes, the oldest first.
        self._retired: Counter[str] = Counter()
        self._last: tuple[Identity, str] | None = None
        if frozen or self._may_wait:
            self._read(members, self._surroundings())

    def open(
        self, members: Members, segments: list[Segment], variant: str, outlook: Outlook | None
    ) -> Scope | None:
        if members is not self._members:
            self._members, self._hooks = members, HookGuard(members)
        surroundings = self._surroundings()
        if surroundings.hooks:
            self._hooks.watch()
        elif self._may_wait:
            are_new = self._note_openings([segment.ids for segment in segments])
            may_hit = not are_new and any(segment.skippable for segment in segments)
            if not (may_hit or self._frozen or _is_worth_keeping(segments, outlook)):
                return None
            afterwards = outlook.afterwards if outlook and are_new else None
            if afterwards and (scope := self._assume(surroundings, variant, afterwards)):
                return scope
        return self._scope(*self._read(members, surroundings), variant)

    def holds(self, scope: Scope, variant: str) -> bool:
        identity = scope.identity
        assert identity is not None
        surroundings = self._surroundings()
        # A hook may begin to steer at any token, and by then the call cannot go to stock.
        if surroundings.hooks or identity.surroundings != surroundings:
            return False
        return scope.variant == variant and identity.holds()

    def release(self) -> None:
        self._hooks.release()

    def _surroundings(self) -> Surroundings:
        return Surroundings.now(self._device, self._hooks.keys())

    def _scope(self, identity: Identity, name: str, variant: str) -> Scope:
        return Scope(name + "'" * self._retired[name] + variant, variant, identity)

    def _read(self, members: Members, surroundings: Surroundings) -> tuple[Identity, str]:
        earlier = self._last[0].checksum if self._last else None
        checksum = current_checksum(members, earlier, self._frozen)
        identity = Identity(members, checksum, surroundings)
        self._last = last = identity, identity.name()
        return last

    def _assume(
        self, surroundings: Surroundings, variant: str, afterwards: ExitStack
    ) -> Scope | None:
        """The last scope, to be checked afterwards, unless a change shows at a glance."""
        assert self._last is not None
        identity, name = self._last
        if identity.surroundings != surroundings or not identity.holds():
            return None
        scope = self._scope(identity, name, variant)
        scope.is_checked = False
        afterwards.callback(self._check, scope, name)
        return scope

    def _check(self, scope: Scope, assumed: str) -> None:
        identity = scope.identity
        assert identity is not None
        try:
            if identity.members.are_current():
                scope.is_checked = self._read(identity.members, identity.surroundings)[1] == assumed
        finally:  # An interrupted check has shown nothing.
            if not scope.is_checked:
                with self._lock:
                    self._retired[assumed] += 1

    def _note_openings(self, prompts: list[list[int]]) -> bool:
        """Returns whether none of them opens like an earlier prompt, or like another of them."""
        are_new = True
        with self._lock:
            for ids in prompts:
                opening = tuple(ids[:_OPENING_TOKENS])
                # An earlier prompt may have been shorter than an opening.
                starts = (hash(opening[: length + 1]) for length in range(len(opening)))
                are_new = are_new and self._openings.keys().isdisjoint(starts)
                self._openings.pop(hash(opening), None)
                self._openings[hash(opening)] = None
            while len(self._openings) > _REMEMBERED_OPENINGS:
                del self._openings[next(iter(self._openings))]
        return are_new


def _is_worth_keeping(segments: list[Segment], outlook: Outlook | None) -> bool:
    new_tokens = 0 if outlook is None else outlook.new_tokens
    reads = sum(len(segment.ids) for segment in segments) / _PROMPT_TOKENS_PER_READ
    return new_tokens is None or reads + new_tokens >= _READS_WORTH_KEEPING
