"""Puts the questions to the model, with pagedkv and without, and reports on the answers."""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from errors import DemoError
from progress import Progress

import pagedkv
import pagedkv.transformers

# No tokenizer packs more characters than this into a token of prose, so the rest need not be read.
MAX_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    seconds: float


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
def counting_tokens(model: Any, progress: Progress) -> Iterator[None]:
    """Shows how many tokens the model has taken in."""
    embedding, seen = model.get_input_embeddings(), 0
    embed = embedding.forward

    def count(ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal seen
        seen += ids.numel()
        task.detail = f"{seen:,} tokens"
        return embed(ids, *args, **kwargs)

    # A hook would change the model in pagedkv's eyes, and no cached prefix would be reused.
    with progress.task("computing") as task, patch.object(embedding, "forward", count):
        yield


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
    model: Any,
    tokenizer: Any,
    prompts: list[list[int]],
    arguments: argparse.Namespace,
    progress: Progress,
) -> list[Answer]:
    stores = [pagedkv.DirectoryStore(arguments.store)] if arguments.store else []
    with progress.task("enabling pagedkv"):
        handle = pagedkv.transformers.enable(
            model, format=arguments.format, memory=arguments.memory, stores=stores
        )
    answers = []
    for question, prompt in zip(arguments.question, prompts, strict=True):
        print(f"\nQ: {question}", flush=True)
        before = handle.cache.stats().hit_tokens
        with counting_tokens(model, progress):
            result = answer(model, tokenizer, prompt, arguments.max_new_tokens)
        reused = handle.cache.stats().hit_tokens - before
        print(f"A: {as_line(tokenizer, result.tokens)}")
        print(
            f"   {len(prompt) - reused:,} prompt tokens computed, {reused:,} reused, "
            f"{len(result.tokens)} generated, in {result.seconds:.1f} s"
        )
        answers.append(result)
    stats = handle.cache.stats()
    print(
        f"\npagedkv:            {sum(a.seconds for a in answers):5.1f} s, "
        f"{sum(map(len, prompts)) - stats.hit_tokens:,} prompt tokens computed, "
        f"{stats.hit_tokens:,} reused, "
        f"{(stats.used_bytes + stats.cached_bytes) / 2**20:,.1f} MiB of KV cache",
        flush=True,
    )
    handle.disable()
    if errors := handle.cache.stats().store_errors:
        print(f"Note: {errors} reads or writes in {arguments.store} failed, and cost only time.")
    elif stores:
        print(f"The text's KV cache is in {arguments.store}, where the next run will find it.")
    return answers


def compare(
    model: Any,
    tokenizer: Any,
    prompts: list[list[int]],
    ours: list[Answer],
    arguments: argparse.Namespace,
    progress: Progress,
) -> None:
    theirs = []
    with progress.task("asking stock Transformers the same") as task:
        for number, prompt in enumerate(prompts, 1):
            task.detail = f"question {number} of {len(prompts)}"
            theirs.append(answer(model, tokenizer, prompt, arguments.max_new_tokens))
    seconds = sum(a.seconds for a in theirs)
    print(
        f"stock Transformers: {seconds:5.1f} s, {sum(map(len, prompts)):,} prompt tokens computed"
    )
    start = f"what {arguments.store} held" if arguments.store else "an empty cache"
    print(
        f"\npagedkv was {seconds / sum(a.seconds for a in ours):.1f} times as fast as one plain "
        "generate() of stock Transformers for each question.\n"
        f"Stock computed the whole text every time. pagedkv started from {start}.\n"
        "The gain grows with the length of the text and the number of questions."
    )
    differing = [i for i, stock in enumerate(theirs) if stock.tokens != ours[i].tokens]
    if not differing:
        print(f"The answers agree: all {sum(len(a.tokens) for a in ours)} tokens are the same.")
    for index in differing:
        stock = as_line(tokenizer, theirs[index].tokens)
        print(f"Answer {index + 1} differs. Stock Transformers says: {stock}")


def answer_questions(
    model: Any, tokenizer: Any, text: str, arguments: argparse.Namespace, progress: Progress
) -> None:
    name = arguments.file.name
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    room = None if context is None else context - arguments.max_new_tokens
    prompts, length = fit_prompts(tokenizer, text, arguments.question, room)
    if length < len(text):
        print(
            f"Note: {name} is longer than the model's context of {context:,} tokens. The "
            f"answers rest on its first {length:,} of {len(text):,} characters."
        )
    print(
        f"Each prompt is {name} and a question, up to {max(map(len, prompts)):,} tokens in all. "
        "pagedkv computes the text once, and reuses it."
    )
    try:
        ours = run_pagedkv(model, tokenizer, prompts, arguments, progress)
    except pagedkv.Error as error:
        raise DemoError(error) from error
    if arguments.compare:
        compare(model, tokenizer, prompts, ours, arguments, progress)
