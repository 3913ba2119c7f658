"""A Transformers model answers questions about one document, with its memory in pagedkv."""

import argparse
import io
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from document import DocumentError, read_document

import pagedkv
import pagedkv.transformers

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TEXT = Path(__file__).with_name("demo.txt")
DEFAULT_QUESTIONS = [
    "How tall is the lighthouse?",
    "Where does the island's electricity come from?",
    "Where do the puffins breed?",
    "How many bedrooms does the inn have?",
]
QUESTIONS_FOR_ANY_TEXT = [
    "What is this text about?",
    "What is the most important fact in this text?",
    "Who would find this text useful?",
]
# No tokenizer packs more characters than this into a token of prose, so the rest need not be read.
MAX_CHARACTERS_PER_TOKEN = 32


class DemoError(Exception):
    """The message is for the user."""


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    seconds: float


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="plain text (default: a short guide)")
    add("-q", "--question", action="append", help="may be given several times")
    add("--model", default=DEFAULT_MODEL, help="a model's name or folder (default: %(default)s)")
    add("--compare", action="store_true", help="also run stock Transformers, and compare")
    add("--max-new-tokens", type=int, default=48, metavar="N", help="default: %(default)s")
    add("--format", help="how keys and values are stored (default: float32)")
    add("--memory", help="the cache's budget, such as 2GiB (default: a quarter of the machine's)")
    add("--store", type=Path, metavar="DIR", help="keep what is computed there, for the next run")
    add("--encoding", help="the encoding of FILE (default: detected)")
    arguments = parser.parse_args(argv)
    if arguments.max_new_tokens < 1:
        parser.error(f"--max-new-tokens is {arguments.max_new_tokens}; give 1 or more")
    if any(not question.strip() for question in arguments.question or ()):
        parser.error("a question is empty")
    if any("\udc80" <= letter <= "\udcff" for letter in "".join(arguments.question or ())):
        parser.error(f"a question is not {sys.getfilesystemencoding()}, the terminal's encoding")
    return arguments


def load(name: str) -> tuple[Any, Any]:
    print(f"Loading {name}", flush=True)
    try:
        # Most CPUs have no 16-bit matrix instructions, and run float32 several times faster.
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise DemoError(f"cannot load the model {name}: {reason}") from error


def encode(tokenizer: Any, text: str, question: str) -> list[int]:
    """The text comes first, so that all the prompts share it."""
    if tokenizer.chat_template is None:
        return list(tokenizer(f"{text}\n\nQuestion: {question}\nAnswer:").input_ids)
    request = f"{text}\n\nAnswer this question about the text above in one sentence: {question}"
    chat = [{"role": "user", "content": request}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def fit_prompts(
    tokenizer: Any, text: str, questions: list[str], room: int | None
) -> tuple[list[list[int]], int]:
    """Returns prompts of at most `room` tokens, and how many characters of the text they hold."""
    length = len(text) if room is None else min(len(text), room * MAX_CHARACTERS_PER_TOKEN)
    while length > 0:
        prompts = [encode(tokenizer, text[:length], question) for question in questions]
        longest = max(map(len, prompts))
        if room is None or longest <= room:
            return prompts, length
        length = min(length - 8, length * room // longest)
    raise DemoError(
        "the question and its answer leave no room for the text in the model's context; "
        "shorten the question or lower --max-new-tokens"
    )


@contextmanager
def showing_progress(model: Any) -> Iterator[None]:
    """On a terminal, counts the tokens as the model takes them in."""
    embedding, seen = model.get_input_embeddings(), 0
    embed = embedding.forward

    def count(ids: torch.Tensor) -> Any:
        nonlocal seen
        seen += ids.numel()
        print(f"\r   computing: {seen:,} tokens", end="", file=sys.stderr, flush=True)
        return embed(ids)

    if not sys.stderr.isatty():
        yield
        return
    with patch.object(embedding, "forward", count):  # A new hook would start with no prefixes.
        yield
    print("\r\033[K", end="", file=sys.stderr, flush=True)


def answer(model: Any, tokenizer: Any, prompt: list[int], limit: int) -> Answer:
    ids = torch.tensor([prompt])
    start = time.perf_counter()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=limit,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
    )
    return Answer(output[0, len(prompt) :].tolist(), time.perf_counter() - start)


def as_line(tokenizer: Any, tokens: list[int]) -> str:
    return " ".join(tokenizer.decode(tokens, skip_special_tokens=True).split())


def run_pagedkv(
    model: Any, tokenizer: Any, prompts: list[tuple[str, list[int]]], arguments: argparse.Namespace
) -> list[Answer]:
    stores = [pagedkv.DirectoryStore(arguments.store)] if arguments.store else []
    handle = pagedkv.transformers.enable(
        model, format=arguments.format, memory=arguments.memory, stores=stores
    )
    answers = []
    for question, prompt in prompts:
        print(f"\nQ: {question}", flush=True)
        before = handle.cache.stats().hit_tokens
        with showing_progress(model):
            result = answer(model, tokenizer, prompt, arguments.max_new_tokens)
        reused = handle.cache.stats().hit_tokens - before
        print(f"A: {as_line(tokenizer, result.tokens)}")
        print(
            f"   {len(prompt) - reused:,} prompt tokens computed, {reused:,} reused, "
            f"{len(result.tokens)} generated, in {result.seconds:.1f} s"
        )
        answers.append(result)
    stats = handle.cache.stats()
    total = sum(len(prompt) for _, prompt in prompts)
    print(
        f"\npagedkv:            {sum(a.seconds for a in answers):5.1f} s, "
        f"{total - stats.hit_tokens:,} prompt tokens computed, {stats.hit_tokens:,} reused, "
        f"{(stats.used_bytes + stats.cached_bytes) / 2**20:,.1f} MiB of KV memory",
        flush=True,
    )
    handle.disable()
    if errors := handle.cache.stats().store_errors:
        print(f"Note: {errors} reads or writes in {arguments.store} failed, and cost only time.")
    elif stores:
        print(f"The text is in {arguments.store}, where the next run will find it.")
    return answers


def compare(
    model: Any,
    tokenizer: Any,
    prompts: list[list[int]],
    ours: list[Answer],
    arguments: argparse.Namespace,
) -> None:
    theirs = []
    for number, prompt in enumerate(prompts, 1):
        print(f"   stock Transformers: question {number} of {len(prompts)}", file=sys.stderr)
        theirs.append(answer(model, tokenizer, prompt, arguments.max_new_tokens))
    seconds = sum(a.seconds for a in theirs)
    print(
        f"stock Transformers: {seconds:5.1f} s, {sum(map(len, prompts)):,} prompt tokens computed"
    )
    start = "with what the store held" if arguments.store else "both from a cold cache"
    print(f"Speed-up: {seconds / sum(a.seconds for a in ours):.1f}x, {start}.")
    differing = [i for i, stock in enumerate(theirs) if stock.tokens != ours[i].tokens]
    if not differing:
        print(f"The tokens agree: all {sum(len(a.tokens) for a in ours)} are the same.")
    for index in differing:
        stock = as_line(tokenizer, theirs[index].tokens)
        print(f"The tokens differ in answer {index + 1}, where stock Transformers says: {stock}")


def run(arguments: argparse.Namespace) -> None:
    path = arguments.file or DEFAULT_TEXT
    document = read_document(path, arguments.encoding)
    if document.guessed_encoding:
        print(
            f"Note: {path} is not UTF-8. It is read as {document.guessed_encoding}; if that is "
            "wrong, name its encoding with --encoding."
        )
    questions = arguments.question or (
        QUESTIONS_FOR_ANY_TEXT if arguments.file else DEFAULT_QUESTIONS
    )
    model, tokenizer = load(arguments.model)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    room = None if context is None else context - arguments.max_new_tokens
    prompts, length = fit_prompts(tokenizer, document.text, questions, room)
    if length < len(document.text):
        print(
            f"Note: {path.name} is longer than the model's context of {context:,} tokens. The "
            f"answers rest on its first {length:,} of {len(document.text):,} characters."
        )
    print(f"Asking about {path.name}, in prompts of up to {max(map(len, prompts)):,} tokens")
    ours = run_pagedkv(model, tokenizer, list(zip(questions, prompts, strict=True)), arguments)
    if arguments.compare:
        compare(model, tokenizer, prompts, ours, arguments)


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    try:
        run(arguments)
    except (DemoError, DocumentError, pagedkv.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    transformers.logging.set_verbosity(logging.ERROR)
    sys.exit(main())
