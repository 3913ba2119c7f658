"""Whole-model timings. Every side is made to emit the same tokens, and its logits are checked."""

import functools
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers

import pagedkv.transformers
from bench.case import Array, relative_error
from bench.estimate import ratio
from bench.formats import TOLERANCE
from bench.session import OURS, Session, timed

_PROMPT = 4096
_QUICK_PROMPT = 256  # Enough to see that it works; no target applies.
_SAMPLES = 16
_NEW_TOKENS = 64
_ROUND_TOKENS = 16
_KEPT_LOGITS = 2048
_SAMPLING: dict[str, Any] = {"do_sample": True, "max_new_tokens": _NEW_TOKENS}
STOCK = "stock Transformers"
_EXACT = "float32 weights"
_REPEATED = "stock with one shared prefill"
_DYNAMIC, _STATIC, _COMPILED = "DynamicCache", "StaticCache", "StaticCache and torch.compile"


class Script:
    """A logits processor that notes the logits and the time, and then dictates the next token."""

    def __init__(self, tokens: torch.Tensor) -> None:
        self._tokens = tokens
        self._logits: list[torch.Tensor] = []
        self.times: list[float] = []

    def __call__(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        forced = self._tokens[:, len(self.times), None]
        self.times.append(time.perf_counter())
        self._logits.append(scores[:, :_KEPT_LOGITS].clone())
        return scores.scatter(1, forced, 1e4)

    def generate(self, model: Any, prompt: torch.Tensor, **options: Any) -> None:
        mask = torch.ones_like(prompt)
        model.generate(prompt, attention_mask=mask, logits_processor=[self], **options)

    def logits(self) -> Array:
        logits = torch.cat(self._logits)
        return (logits - logits.mean(-1, keepdim=True)).numpy()


_Run = tuple[list[float], Script]  # The seconds of each round, and the last round's script.


def prepare(session: Session) -> None:
    torch.set_num_threads(session.options.threads)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    session.results.versions["transformers"] = transformers.__version__


def load(session: Session, weights: str = "float32") -> Any:
    session.progress(f"loading {session.options.model}")
    return transformers.AutoModelForCausalLM.from_pretrained(session.options.model, dtype=weights)


def prompt_length(session: Session) -> int:
    return _QUICK_PROMPT if session.options.quick else _PROMPT


def random_tokens(model: Any, *shape: int) -> torch.Tensor:
    """From the middle of the vocabulary, since special tokens lie at its ends."""
    vocabulary, generator = model.config.vocab_size, torch.Generator().manual_seed(shape[0])
    return torch.randint(vocabulary // 8, vocabulary // 2, shape, generator=generator)


def tolerance(format: str) -> float:
    """For logits. Keys are rounded when stored, and the error passes through all the layers."""
    return max(0.02, 10 * TOLERANCE[format])


def _copy(source: Any, target: Any, times: int = 1) -> Any:
    """Makes `target`, a StaticCache, hold the one sequence of `source` that many times."""
    target.reset()
    for index, layer in enumerate(source.layers):
        target.update(*(x.expand(times, -1, -1, -1) for x in (layer.keys, layer.values)), index)
    return target


class _Bench:
    def __init__(self, session: Session, formats: list[str], weights: str) -> None:
        self._session, self._formats, self._weights = session, formats, weights
        self._full = not session.options.quick
        self._stock = load(session, weights)
        length = prompt_length(session)
        self._prompt = random_tokens(self._stock, 1, length)
        self._tokens = random_tokens(self._stock, _SAMPLES, _NEW_TOKENS)
        self._work = f"{session.options.model}, a prompt of {length}"

    @contextmanager
    def _paged(self, format: str) -> Iterator[Any]:
        model = load(self._session, self._weights)
        with pagedkv.transformers.enable(model, format=format):
            yield model

    def _prefilled(self) -> Any:
        cache = transformers.DynamicCache(config=self._stock.config)
        with torch.no_grad():
            self._stock.base_model(self._prompt[:, :-1], cache=cache, use_cache=True)
        return cache

    def _static_cache(self) -> Any:
        length = self._prompt.shape[1] + _NEW_TOKENS
        return transformers.StaticCache(config=self._stock.config, max_cache_len=length)

    def _compiled(self) -> Any:
        model = load(self._session, self._weights)
        model.forward = torch.compile(model.forward, dynamic=False)
        return model

    def _report(
        self,
        case: str,
        rival: str,
        ours: dict[str, _Run],
        theirs: dict[str, _Run],
        targets: dict[str, float],
        expected: Script | None = None,
    ) -> None:
        """Compares each of our formats with the fastest of the rival's ways."""
        session, name = self._session, case + ("" if self._full else "-short")
        for way, (seconds, _) in theirs.items():
            session.timing(name, self._work, rival, f"{way}, {self._weights}", seconds, storage=way)
        best = min(theirs, key=lambda way: statistics.median(theirs[way][0]))
        expected = expected or theirs[best][1]
        for format, (seconds, script) in ours.items():
            error = relative_error(script.logits(), expected.logits())
            if session.check(f"{case}: {format}", error, tolerance(format)):
                session.timing(name, self._work, OURS, format, seconds, storage=format, error=error)
                speed, wanted = ratio(theirs[best][0], seconds), targets if self._full else {}
                session.figure(name, format, f"speed over {rival}", speed, against=best, **wanted)

    def decode(self, case: str) -> None:
        """The time from token to token, after a prompt that is not timed."""
        scripts: dict[str, Script] = {}

        def sample(side: str, model: Any, **options: Any) -> float:
            script = scripts[side] = Script(self._tokens[:1])
            options |= {"do_sample": False, "max_new_tokens": _ROUND_TOKENS + 1}
            script.generate(model, self._prompt, **options)
            if "cache" in options:
                options["cache"].crop(-_ROUND_TOKENS - 1)
            return (script.times[-1] - script.times[0]) / _ROUND_TOKENS

        prefilled = self._prefilled()
        ways = {_DYNAMIC: (self._stock, prefilled)}
        ways[_STATIC] = self._stock, _copy(prefilled, self._static_cache())
        if self._full:  # Compiling takes a minute.
            ways[_COMPILED] = self._compiled(), _copy(prefilled, self._static_cache())
        sides = {
            way: functools.partial(sample, way, model, cache=cache)
            for way, (model, cache) in ways.items()
        }
        with ExitStack() as stack:
            for format in self._formats:
                model = stack.enter_context(self._paged(format))
                sides[format] = functools.partial(sample, format, model)
            for side in sides.values():
                side()
            seconds = self._session.interleave(sides, least=11)
        if self._weights != "float32":  # Stock's own rounding would add to the distance.
            sample(_EXACT, load(self._session))
        ours, theirs = (
            {side: (seconds[side], scripts[side]) for side in group}
            for group in (self._formats, ways)
        )
        self._report(case, STOCK, ours, theirs, {"at_least": 1.5, "aim": 2}, scripts.get(_EXACT))

    def _plain_samples(self, model: Any) -> _Run:
        script = Script(self._tokens)
        options = _SAMPLING | {"num_return_sequences": _SAMPLES}
        return [timed(lambda: script.generate(model, self._prompt, **options))], script

    def _shared_samples(self, way: str) -> _Run:
        """What a careful user of stock does: compute the prompt once, and repeat its cache."""
        self._session.progress(f"samples: {way}")
        model = self._compiled() if way == _COMPILED else self._stock
        script, static = Script(self._tokens), self._static_cache()
        prompts = self._prompt.repeat(_SAMPLES, 1)

        def call(script: Script, **options: Any) -> None:
            cache = self._prefilled()
            if way == _DYNAMIC:
                cache.batch_repeat_interleave(_SAMPLES)
            else:
                cache = _copy(cache, static, _SAMPLES)
            script.generate(model, prompts, cache=cache, **_SAMPLING | options)

        if way == _COMPILED:  # The time to compile is not counted.
            call(Script(self._tokens), max_new_tokens=3)
        return [timed(lambda: call(script))], script

    def samples(self, cases: list[str]) -> None:
        """The whole call from an empty cache; once each, since the baselines take minutes."""
        ours = {}
        for format in self._formats:
            with self._paged(format) as model:
                ours[format] = self._plain_samples(model)
        if "samples-repeated" in cases:
            ways = [_DYNAMIC, _STATIC, *[_COMPILED] * self._full]
            theirs = {way: self._shared_samples(way) for way in ways}
            self._report("samples-repeated", _REPEATED, ours, theirs, {"at_least": 2.5})
        if "samples-stock" in cases:
            self._session.progress(f"samples: {STOCK}")
            theirs = {_DYNAMIC: self._plain_samples(self._stock)}
            self._report("samples-stock", STOCK, ours, theirs, {"at_least": 8, "aim": 15})


def measure(session: Session, cases: list[str], formats: list[str]) -> None:
    prepare(session)
    # The model's own dtype is the default format.
    with_default = list(session.options.formats or ["float32", *formats])
    if "generate" in cases:
        _Bench(session, with_default, "float32").decode("generate")
    if "generate-bf16" in cases:
        _Bench(session, ["bfloat16"], "bfloat16").decode("generate-bf16")
    if samples := [case for case in cases if case.startswith("samples")]:
        _Bench(session, with_default, "float32").samples(samples)
