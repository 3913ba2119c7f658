"""A real model's predictions of each next token, with its keys and values rounded."""

import logging
import time
from collections.abc import Callable, Iterator
from logging.handlers import BufferingHandler
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from bench import ours
from bench.case import Array
from bench.session import Session
from bench.suites.quality.rivals import BLOCK, RIVALS
from pagedkv.transformers import enable

_ROOT = Path(__file__).parents[3]
_TOKENS = 8000
# The most KL divergence that a model may have with plain `format="int8"`, the aim, and the bits.
_INT8_TARGETS = 0.02, 0.005, 10


def _text() -> str:
    """Model-written prose, a licence, and the chapter on types of Python's language reference."""
    files = [(_ROOT / path).read_text() for path in ("scripts/lib/demo/demo.txt", "LICENSE")]
    paragraphs = "\n\n".join([*files, topics["types"]]).split("\n\n")
    return "\n\n".join(" ".join(words) for part in paragraphs if (words := part.split()))


class _Reader:
    def __init__(self, session: Session, case: str, name: str) -> None:
        self._session, self._case = session, case
        load = transformers.AutoModelForCausalLM.from_pretrained
        self._model: Any = load(name, dtype=torch.float32, attn_implementation="sdpa")
        config = self._model.config
        self.head_dim = int(
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = torch.tensor([tokenizer(_text(), verbose=False).input_ids[:_TOKENS]])
        self._contexts = torch.split(ids, config.max_position_embeddings, dim=1)
        session.progress(f"{name}: {ids.numel()} tokens in {len(self._contexts)} contexts")
        self._exact = [chunk.log_softmax(-1) for chunk in self._logits(use_cache=False)]
        self.divergence: dict[str, float] = {}

    def _logits(self, **options: Any) -> Iterator[torch.Tensor]:
        for ids in self._contexts:
            yield from self._model(ids, **options).logits[0].split(64)

    def _record(self, name: str, logits: Iterator[torch.Tensor], **target: Any) -> None:
        total = agreed = tokens = 0.0
        for p, q in zip(self._exact, logits, strict=True):
            total += float((p.exp() * (p - q.log_softmax(-1))).sum())
            agreed += float((p.argmax(-1) == q.argmax(-1)).sum())
            tokens += len(p)
        self.divergence[name] = total / tokens
        self._session.progress(f"{name}: KL divergence {total / tokens:.3g}")
        self._session.figure(self._case, name, "KL divergence", total / tokens, unit="", **target)
        self._session.figure(self._case, name, "same top token", agreed / tokens, unit="%")

    def paged(self, name: str, **options: Any) -> bool:
        """Returns whether `enable` said that it had changed how keys are stored."""
        most, aim, most_bits = _INT8_TARGETS if name == "int8" else (None, None, None)
        said, logger = BufferingHandler(8), logging.getLogger("pagedkv")
        logger.addHandler(said)
        start = time.perf_counter()
        with enable(self._model, reuse=False, **options) as handle:
            self._session.figure(self._case, name, "enable", time.perf_counter() - start, unit="s")
            logger.removeHandler(said)
            self._record(name, self._logits(use_cache=True), at_most=most, aim=aim)
            used = ours.bytes_per_token(handle.cache)
        with enable(self._model, format="float16") as handle:
            bits = 16 * used / ours.bytes_per_token(handle.cache)
        self._session.figure(self._case, name, "bits per value", bits, unit="", at_most=most_bits)
        return bool(said.buffer)

    def rounded(self, name: str, bits: float, rounding: Callable[[Array], Array]) -> None:
        """Stock float32 attention on rounded keys and values, a query's own among them."""

        def attend(module: Any, q: Any, k: Any, v: Any, *rest: Any, **options: Any) -> Any:
            k, v = (torch.from_numpy(rounding(x.numpy())) for x in (k, v))
            return sdpa_attention_forward(module, q, k, v, *rest, **options)

        transformers.AttentionInterface.register("rounded", attend)
        transformers.AttentionMaskInterface.register("rounded", sdpa_mask)
        self._model.set_attn_implementation("rounded")
        self._record(name, self._logits(use_cache=False))
        self._model.set_attn_implementation("sdpa")
        self._session.figure(self._case, name, "bits per value", bits, unit="")


@torch.no_grad()
def measure(session: Session, case: str, model: str, formats: list[str]) -> None:
    torch.set_num_threads(session.options.threads)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    session.results.versions["transformers"] = transformers.__version__
    reader = _Reader(session, case, model)
    for format in formats:
        if reader.paged(format, format=format):
            reader.paged(f"{format}, calibrate=False", format=format, calibrate=False)
        rivals = [r for r in RIVALS if r.format == format and reader.head_dim % BLOCK == 0]
        if not rivals:
            continue
        calibrated = f"{format}, calibrate=True"
        reader.paged(calibrated, format=format, calibrate=True)
        for rival in rivals:
            reader.rounded(rival.name, rival.bits, rival.rounding)
        best = min(reader.divergence[rival.name] for rival in rivals)
        times = reader.divergence[calibrated] / best
        measure = f"KL divergence over the better {rivals[0].name}'s"
        session.figure(case, calibrated, measure, times, at_most=1)
    if {"int8", "int4"} <= set(formats):
        reader.paged("int8 keys, int4 values", format="int8", value_format="int4")
