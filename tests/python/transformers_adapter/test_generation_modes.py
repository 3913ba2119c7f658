"""Every listed model type gives eager attention's tokens and logits, however it generates."""

import pytest
import torch
from tiny_models import (
    CHECKED,
    HYBRIDS,
    VOCABULARY,
    assert_close,
    assert_generates_like,
    assert_same,
    build,
    counting_tokens,
    enabled,
    generate,
    left_padded,
    needs_transformers,
    prompt,
    stock,
    word_tokenizer,
)
from transformers import DynamicCache

from pagedkv.transformers._self_check import CHECKED_TYPES

PROMPT = prompt(11).repeat(1, 2)  # It repeats itself, which gives prompt lookup its drafts.
RAGGED = left_padded([prompt(3, seed=1), prompt(17, seed=2), prompt(40, seed=3)])
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True},
    "several_samples": {"do_sample": True, "num_return_sequences": 3},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "left_padding": RAGGED,
    "chunked_prefill": {"prefill_chunk_size": 5},
    "chunked_padded_beams": RAGGED | {"prefill_chunk_size": 9, "num_beams": 2},
    "prompt_lookup": {"prompt_lookup_num_tokens": 4, "max_new_tokens": 12},
}


def needs_drafts(kind):
    if kind == "qwen3_5_text":
        needs_transformers(26, "stock cannot take a recurrent state back")


def test_the_types_that_skip_the_self_check_are_those_tested_here():
    assert set(CHECKED) == CHECKED_TYPES


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", CHECKED)
def test_matches_eager_attention_cold_and_after_a_prefix_hit(kind, mode):
    if mode == "prompt_lookup":
        needs_drafts(kind)
    options = {"input_ids": PROMPT} | MODES[mode]
    expected = generate(stock(kind), **options)
    model, handle = enabled(stock(kind))
    assert_same(generate(model, **options), expected)
    cold = handle.cache.stats()
    assert cold.hit_tokens == 0
    assert cold.cached_bytes > 0
    assert_same(generate(model, **options), expected)
    assert handle.cache.stats().hit_tokens > 0
    assert handle.cache.stats().used_bytes == 0


@pytest.mark.parametrize("assistant_enabled", [False, True])
@pytest.mark.parametrize("kind", CHECKED)
def test_assisted_decoding_with_drafts_both_accepted_and_rejected(kind, assistant_enabled):
    needs_drafts(kind)
    assistant, handle = enabled(stock(kind))
    if not assistant_enabled:
        handle.disable()
    torch.manual_seed(2)
    head = assistant.get_output_embeddings().weight
    head.data += 0.3 * head.std() * torch.randn_like(head)  # Right only part of the time.
    assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0)
    model, _ = enabled(stock(kind))
    expected = generate(stock(kind), PROMPT, max_new_tokens=24)
    for _ in ("cold", "warm"):
        with counting_tokens(model) as passes:
            actual = generate(model, PROMPT, max_new_tokens=24, assistant_model=assistant)
        assert_same(actual, expected)
    assert 4 < len(passes) < 24


def test_a_model_can_be_its_own_assistant():
    model, _ = enabled(stock("gemma2"))
    assert_same(generate(model, PROMPT, assistant_model=model), generate(stock("gemma2"), PROMPT))


def test_a_pad_token_in_the_text_is_no_padding_to_an_assistant():
    (model, _), (assistant, _) = enabled(stock("llama")), enabled(stock("llama", seed=1))
    ids = torch.nn.functional.pad(PROMPT, (0, 1))
    assert_same(generate(model, ids, assistant_model=assistant), generate(stock("llama"), ids))


def test_a_draft_longer_than_the_window_can_be_rejected():
    model, _ = enabled(stock("mistral"))
    ids = torch.cat([prompt(50), prompt(50)[:, :5]], dim=1)
    actual = generate(model, ids, max_new_tokens=45, prompt_lookup_num_tokens=40)
    assert_same(actual, generate(stock("mistral"), ids, max_new_tokens=45))


@pytest.mark.parametrize("kind", ["mistral", "gpt_oss", *HYBRIDS])
def test_each_padded_row_matches_its_prompt_run_alone(kind):
    model, _ = enabled(stock(kind))
    batch = generate(model, **RAGGED, max_new_tokens=20)
    for row, ids in enumerate(RAGGED["input_ids"]):
        alone = generate(stock(kind), ids[ids != 0][None], max_new_tokens=20)
        assert_close(torch.stack(batch.logits)[:, row], torch.stack(alone.logits)[:, 0])


@pytest.mark.parametrize("kind", ["llama", *HYBRIDS])
@torch.no_grad()
def test_reordered_beams_match_their_own_histories(kind):
    model, _ = enabled(stock(kind))
    histories = torch.cat([prompt(6, seed) for seed in range(3)])
    cache = model(histories).cache
    for step, order in enumerate([[2, 0, 0], [1, 1, 2], [2, 0, 1], [0, 0, 0]]):
        cache.reorder_cache(torch.tensor(order))
        new = torch.tensor([[1], [2], [3]]) + 3 * step
        histories = torch.cat([histories[order], new], dim=1)
        assert_close(model(new, cache=cache).logits, stock(kind)(histories).logits[:, -1:])


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "lfm2"])
def test_prompts_longer_than_one_step(kind):
    model, _ = enabled(stock(kind))
    batch = left_padded([prompt(700), prompt(530, seed=1), prompt(2, seed=2)])
    assert_generates_like(model, stock(kind), **batch, max_new_tokens=2)


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("kind", ["llama", "mistral", *HYBRIDS])
def test_an_assistant_with_a_tokenizer_of_its_own(kind, reuse):
    words = [f"w{i}" for i in range(VOCABULARY)]
    options = {
        "tokenizer": word_tokenizer(words),
        "assistant_tokenizer": word_tokenizer(words[:1] + words[:15:-1]),
        "max_new_tokens": 30,
    }
    model, _ = enabled(stock("llama"))
    assistant, _ = enabled(build(kind, vocab_size=VOCABULARY - 15), reuse=reuse)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    for seed in range(3):
        ids = prompt(25, seed)
        actual = generate(model, ids, assistant_model=assistant, **options)
        assert_same(actual, generate(stock("llama"), ids, max_new_tokens=30))


@pytest.mark.parametrize("kind", ["mistral", *HYBRIDS])
@torch.no_grad()
def test_a_recording_cache_goes_back_to_any_token(kind):
    needs_drafts(kind)
    model, _ = enabled(stock(kind))
    ids, cache = prompt(60), DynamicCache(config=model.config)
    cache.activate_past_recording()
    for start, stop, drop in (0, 40, 0), (40, 50, 3), (47, 60, 35):
        actual = model(ids[:, start:stop], cache=cache, logits_to_keep=1).logits
        assert_close(actual, stock(kind)(ids[:, :stop]).logits[:, -1:])
        cache.crop(-drop)
    assert_close(model(ids[:, 25:], cache=cache).logits, stock(kind)(ids).logits[:, 25:])
