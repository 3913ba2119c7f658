"""Carries out the plan of one decoder call, as lookups and steps of the cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pagedkv import InvalidArgument, Sequence
from pagedkv.transformers._batch import Batch
from pagedkv.transformers._cache import Draft, PagedCache, Row
from pagedkv.transformers._cross_cache import PassCache
from pagedkv.transformers._dispatch import current, serving
from pagedkv.transformers._encoder import CrossAttender, EncoderKeys, EncoderOutput
from pagedkv.transformers._engine import Engine
from pagedkv.transformers._errors import Unservable
from pagedkv.transformers._layout import Resuming
from pagedkv.transformers._outputs import Outputs, Reads
from pagedkv.transformers._plan import Compute, LookUp, Rules, Segment, merge, schedule
from pagedkv.transformers._scopes import Scope
from pagedkv.transformers._step_attender import StepAttender

# What a token costs, in tokens of a first pass, where going on from a state has no fast path.
_SLOW_RESUME_COST = 8


class Request:
    """If `run` raises, the Transformers cache is as it was.

    Args:
        forward: Runs the decoder's own code on per-token inputs and a cache.
        inner: The caller or a hook reads more of a token than the last hidden state in its page.
    """

    def __init__(
        self,
        engine: Engine,
        cache: PagedCache,
        batch: Batch,
        reads: Reads,
        forward: Callable[..., Any],
        inner: bool = False,
        encoded: EncoderOutput | None = None,
    ) -> None:
        self._engine, self._cache, self._batch, self._forward = engine, cache, batch, forward
        self._outputs = Outputs(batch, reads)
        self._encoded, self._encoder = encoded, self._encoder_keys(encoded)
        self._before = cache.rows if cache.columns else self._first_rows()
        self._recording = cache.recording and engine.layout.forgets
        hidden = None if inner or cache.recording else engine.hidden
        self._hidden = hidden if hidden is not None and hidden.are_exact() else None
        self._scope: Scope | None = None
        self._rows: dict[Segment, Row] = {}
        self._found: list[tuple[Segment, int, int, torch.Tensor]] = []  # Hidden states from pages.
        self.segments = self._make_segments()
        self.computed = 0

    def _encoder_keys(self, encoded: EncoderOutput | None) -> EncoderKeys | None:
        cache = self._cache
        if cache.columns and (cache.encoder is None) != (encoded is None):
            raise Unservable("only some of the calls with this cache have an encoder's states")
        if encoded is None:
            return None
        encoded.check(self._batch.rows)
        if cache.encoder is None or not cache.columns:
            return EncoderKeys(encoded)
        cache.encoder.check(encoded, [row.source for row in cache.rows])
        return cache.encoder

    def _first_rows(self) -> list[Row]:
        sources = [0] * self._batch.rows if self._encoder is None else self._encoder.sources
        rows = {source: Row(source=source) for source in set(sources)}
        return [rows[source] for source in sources]

    def _make_segments(self) -> list[Segment]:
        batch, before = self._batch, self._before
        starts = [row.length for row in before]
        self._check_positions(starts)
        ids = batch.ids(starts, self._engine.layout.by_column)
        segments = []
        for index, (row, unread) in enumerate(zip(before, self._outputs.unread, strict=True)):
            last = max(len(ids[index]) - 1, 0)  # No lookup includes it.
            is_scored = self._hidden is not None and unread < last
            skippable = last if is_scored else min(unread, last)
            # Scorers go on from copies of one cache, and may find what another copy computed.
            missed = row.missed and not is_scored
            start, real = starts[index], batch.real[index]
            segments.append(Segment([index], id(row), start, ids[index], real, skippable, missed))
            if batch.two_way is not None:
                segments[-1].spans = batch.two_way.spans[index]
        return merge(segments)

    def _check_positions(self, starts: list[int]) -> None:
        if not self._batch.has_positions:
            return
        # Transformers does this to an assistant with its own tokenizer. It only spoils a draft.
        may_restart = self._cache.is_assistants
        for start, positions in zip(starts, self._batch.positions, strict=True):
            if start and positions and positions[0] == 0 and not may_restart:
                raise InvalidArgument(
                    f"`position_ids` start again at 0 though `cache` holds {start} tokens. "
                    "generate() does that to a filled cache in assisted decoding, or if no prompt "
                    "token is new; leave `cache` out, since prefixes are reused anyway"
                )
            if self._engine.window and positions != list(range(start, start + len(positions))):
                raise InvalidArgument(
                    "with `window`, pagedkv numbers the tokens itself, from 0; leave "
                    "`position_ids` out, or else `window` if the model makes them"
                )

    def run(self, scope: Scope | None, drafted: int = 0) -> list[torch.Tensor | None]:
        """Returns the last hidden state, then any others, each as [rows, columns, ...].

        New tokens become prefixes within `scope`. `crop` may take back the last `drafted`.
        """
        cache, batch = self._cache, self._batch
        rules = self._rules(scope, drafted)
        self._scope = scope if rules.reuse else None
        self._assign_rows()
        draft = None
        for action in schedule(self.segments, rules):
            if isinstance(action, LookUp):
                self._look_up(action.segment, rules)
            else:
                draft = self._compute(action)
        for segment, start, stop, hidden in self._found:
            self._outputs.take([(segment, start, stop)], [hidden])

        if self._recording:
            cache.record(self._before, batch.tokens, batch.positions)
        rows = list(self._before)
        for segment, row in self._rows.items():
            for index in segment.rows:
                rows[index] = row
        cache.rows, cache.columns = rows, cache.columns + batch.width
        cache.mask, cache.draft, cache.scope = batch.mask, draft, self._scope
        cache.encoder = self._encoder
        return self._outputs.finish(self._engine.layout.hidden)

    def _rules(self, scope: Scope | None, drafted: int) -> Rules:
        engine, batch, layout = self._engine, self._batch, self._engine.layout
        # Past this length the rotary frequencies follow the greatest position in a pass, so the
        # call cannot be split, and its keys are of no use to another.
        limit = engine.stable_length if engine.window is None else None
        indivisible = limit is not None and batch.greatest_position + 1 >= limit
        indivisible = indivisible or batch.has_skipped_pad
        if indivisible and layout.by_column and batch.is_padded:
            raise Unservable("it has padding, and this model can neither split nor pack the rows")
        earlier: list[int] = []
        is_scored = not batch.first_column and self._outputs.unread[0] + 1 < len(batch.real[0])
        if layout.states and self._hidden is not None and is_scored:
            # Scorers try endings in turn, and a state is needed just where those part.
            earlier = list(engine.last_prompt)
            engine.last_prompt[:] = self.segments[0].ids
        singly = layout.resuming is Resuming.ONLY_DECODING
        # On the CPU, stock's scan is itself a loop over the tokens.
        is_slow = singly or (layout.resuming is Resuming.IF_ASKED and not layout.hidden.is_cpu)
        return Rules(
            reuse=scope is not None and not indivisible,
            recurrent=bool(layout.states),
            by_column=layout.by_column,
            has_encoder=self._encoder is not None,
            indivisible=indivisible,
            drafted=drafted if self._recording and not singly else 0,
            earlier_prompt=earlier,
            resume_cost=_SLOW_RESUME_COST if is_slow else 1,
            singly=singly,
        )

    def _assign_rows(self) -> None:
        # A single step is a transaction already. Several steps must work on forks.
        in_place = self._batch.width == 1 and not self._recording
        taken: set[int] = set()
        for segment in self.segments:
            row = self._before[segment.rows[0]]
            self._rows[segment] = (
                row if in_place and segment.start and segment.history not in taken else row.fork()
            )
            taken.add(segment.history)

    def _look_up(self, segment: Segment, rules: Rules) -> None:
        engine, row, scope = self._engine, self._rows[segment], self._scope
        history = row.sequence.tokens if row.sequence is not None and segment.start else []
        if scope is not None and len(history) == segment.start:
            limit = segment.start + segment.skippable
            find = partial(engine.cache.sequence, history + segment.ids, scope=scope.name)
            found = find(limit=limit if scope.is_checked else 0)
            if len(found) and not rules.is_worth_resuming(segment, len(found)):
                found = find(limit=0)
            row.missed = len(found) < limit
        else:
            found, row.missed = engine.cache.sequence(), True
        if len(found) <= segment.start and segment.start:
            return
        row.sequence, segment.done = found, len(found) - segment.start
        first = min(self._outputs.unread[index] for index in segment.rows)
        if self._hidden is not None and first < segment.done:
            hidden = self._hidden.read(found, segment.start + first, len(found))
            self._found.append((segment, first, segment.done, hidden))
        if engine.window is not None:
            found.slide(engine.window, sinks=engine.sinks)

    def _compute(self, action: Compute) -> Draft | None:
        """One pass. Pieces of unequal length are packed into a single row."""
        engine, batch = self._engine, self._batch
        pieces = [
            (segment, segment.done, segment.done + count)
            for segment, count in action.counts.items()
        ]
        total = sum(action.counts.values())
        is_whole = total == batch.rows * batch.width
        inputs: dict[str, Any] = self._inputs(action, is_whole) | {"cache": self._cache}
        appends: dict[Any, Any] = {
            self._rows[segment].sequence: stop - start
            if self._scope is None
            else segment.ids[start:stop]
            for segment, start, stop in pieces
        }
        first = pieces[0][0]
        column = engine.origin + batch.first_column + first.columns[first.done]
        per_token = action.is_draft and bool(engine.layout.states)
        is_resumed = engine.layout.resuming is Resuming.IF_ASKED and any(map(len, appends))
        if (cross := self._cross_attender(action)) is not None:
            inputs |= cross.inputs() | {"cache": PassCache(self._cache, cross.cached_layers)}
        spans = None
        if batch.two_way is not None:
            within = (segment.spans_within(start, stop) for segment, start, stop in pieces)
            spans = dict(zip(appends, within, strict=True))
        step = engine.cache.step(appends, per_token=per_token, bidirectional=spans)
        try:
            attender = StepAttender(
                engine,
                step,
                column=column,
                per_token=total if per_token else 0,
                stepwise=action.counts[first] if per_token or is_resumed else 0,
                is_kept=self._scope is not None,
                causal=frozenset() if batch.two_way is None else batch.two_way.causal,
                cross=cross,
            )
            with serving(current.call, attender):
                output = self._forward(**inputs)
            attender.finish(output)
            if engine.hidden is not None:
                engine.hidden.write(step, output.last_hidden_state)
            hidden = [output.last_hidden_state, *(output.hidden_states or ())]
            if is_whole:
                self._outputs.take_whole(hidden)
            else:
                self._outputs.take(pieces, hidden)
            if not action.is_draft:
                step.commit()
        except BaseException:
            step.abort()
            raise
        self.computed += total
        for segment, _, stop in pieces:
            segment.done = stop
        sequence: Sequence = next(iter(appends))
        return Draft(step, sequence, total) if action.is_draft else None

    def _cross_attender(self, action: Compute) -> CrossAttender | None:
        if self._encoder is None or self._encoded is None:
            return None
        rows = [segment.rows[0] for segment in action.counts]
        sources = [self._before[row].source for row in rows]
        return CrossAttender(self._encoder, self._encoded, rows, sources)

    def _inputs(self, action: Compute, is_whole: bool) -> dict[str, torch.Tensor]:
        batch, counts = self._batch, action.counts
        if is_whole:
            inputs = batch.gather(None, batch.rows)
        else:
            tokens = [
                segment.rows[0] * batch.width + column
                for segment, count in counts.items()
                for column in segment.columns[segment.done : segment.done + count]
            ]
            inputs = batch.gather(tokens, len(counts) if len(set(counts.values())) == 1 else 1)
        if self._engine.window is not None:
            # The model turns nothing at position 0, and the cache does it instead.
            inputs["position_ids"] = torch.zeros_like(inputs["position_ids"])
        return inputs
