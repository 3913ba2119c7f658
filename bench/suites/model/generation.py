"""Whole-model timings. Every side is made to emit the same tokens, and its logits are checked."""

import functools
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
STOCK = "stock Transformers"
_EXACT = "float32 weights"
_REPEATED = "a repeated DynamicCache"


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

    def _compare(
        self,
        case: str,
        format: str,
        rival: str,
        runs: dict[str, tuple[list[float], Script]],
        targets: dict[str, float],
        expected: Script | None = None,
    ) -> None:
        session, (ours, our_script), (theirs, their_script) = (
            self._session,
            runs[format],
            runs[rival],
        )
        error = relative_error(our_script.logits(), (expected or their_script).logits())
        if session.check(f"{case}: {format}", error, tolerance(format)):
            case += "" if self._full else "-short"
            session.timing(case, self._work, OURS, format, ours, storage=format, error=error)
            session.figure(
                case,
                format,
                f"speed over {rival}",
                ratio(theirs, ours),
                **(targets if self._full else {}),
            )

    def _record_rival(self, case: str, rival: str, seconds: list[float]) -> None:
        case += "" if self._full else "-short"
        self._session.timing(case, self._work, rival, f"SDPA, {self._weights}", seconds)

    def decode(self, case: str) -> None:
        """The time from token to token. Each side computes the prompt once, from an empty cache."""
        scripts: dict[str, Script] = {}

        def sample(side: str, model: Any, **options: Any) -> float:
            script = scripts[side] = Script(self._tokens[:1])
            options |= {"do_sample": False, "max_new_tokens": _ROUND_TOKENS + 1}
            script.generate(model, self._prompt, **options)
            if "cache" in options:
                options["cache"].crop(-_ROUND_TOKENS - 1)
            return (script.times[-1] - script.times[0]) / _ROUND_TOKENS

        stock = functools.partial(sample, STOCK, self._stock, cache=self._prefilled())
        sides = {STOCK: stock}
        with ExitStack() as stack:
            for format in self._formats:
                model = stack.enter_context(self._paged(format))
                sides[format] = functools.partial(sample, format, model)
            for side in sides.values():
                side()
            seconds = self._session.interleave(sides, least=11)
        if self._weights != "float32":  # Stock's own rounding would add to the distance.
            sample(_EXACT, load(self._session))
        runs = {side: (seconds[side], scripts[side]) for side in sides}
        self._record_rival(case, STOCK, seconds[STOCK])
        for format in self._formats:
            self._compare(
                case, format, STOCK, runs, {"at_least": 1.5, "aim": 2}, scripts.get(_EXACT)
            )

    def _samples_once(self, model: Any, *, repeat: bool = False) -> tuple[list[float], Script]:
        script = Script(self._tokens)

        def call() -> None:
            prompt, options = self._prompt, {"num_return_sequences": _SAMPLES}
            if repeat:
                cache = self._prefilled()
                cache.batch_repeat_interleave(_SAMPLES)
                prompt, options = prompt.repeat(_SAMPLES, 1), {"cache": cache}
            script.generate(model, prompt, do_sample=True, max_new_tokens=_NEW_TOKENS, **options)

        return [timed(call)], script

    def samples(self, cases: list[str]) -> None:
        """The whole call from an empty cache; once each, since the baselines take minutes."""
        runs = {}
        for format in self._formats:
            with self._paged(format) as model:
                runs[format] = self._samples_once(model)
        rivals: dict[str, tuple[str, dict[str, float]]] = {
            "samples-repeated": (_REPEATED, {"at_least": 2.5}),
            "samples-stock": (STOCK, {"at_least": 8, "aim": 15}),
        }
        for case in cases:
            rival, targets = rivals[case]
            self._session.progress(f"{case}: {rival}")
            runs[rival] = self._samples_once(self._stock, repeat=rival == _REPEATED)
            self._record_rival(case, rival, runs[rival][0])
            for format in self._formats:
                self._compare(case, format, rival, runs, targets)


def measure(session: Session, cases: list[str], formats: list[str]) -> None:
    prepare(session)
    if "generate" in cases:  # The model's own dtype is the default format.
        with_default = session.options.formats or ["float32", *formats]
        _Bench(session, list(with_default), "float32").decode("generate")
    if "generate-bf16" in cases:
        _Bench(session, ["bfloat16"], "bfloat16").decode("generate-bf16")
    if samples := [case for case in cases if case.startswith("samples")]:
        _Bench(session, formats, "float32").samples(samples)
