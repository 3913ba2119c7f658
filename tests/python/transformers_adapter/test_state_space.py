"""Mamba and its kin. Stock's scan in most of them forgets its state in a pass of several tokens."""

import functools

import pytest
import torch
from tiny_models import (
    assert_close,
    assert_generates_like,
    assert_same,
    build,
    computed,
    enabled,
    generate,
    left_padded,
    needs_transformers,
    prompt,
)

import pagedkv

JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
KINDS = {
    "mamba": {"state_size": 4},
    "falcon_mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 16},
    "jamba": JAMBA | {"num_experts": 2},
    "zamba": {
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "num_hidden_layers": 4,
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "use_mamba_kernels": False,
        "tie_word_embeddings": True,
    },
}


@functools.cache
def stock(kind):
    return build(kind, **KINDS[kind])


MODES = {
    "greedy": {"input_ids": prompt(22)},
    "samples": {"input_ids": prompt(22), "do_sample": True, "num_return_sequences": 3},
    "padded_beams": left_padded([prompt(9, 1), prompt(17, 2), prompt(40, 3)]) | {"num_beams": 2},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_matches_stock_cold_and_after_a_prefix_hit(kind, mode):
    model, handle = enabled(stock(kind))
    expected = generate(stock(kind), **MODES[mode])
    for _ in ("cold", "warm"):
        assert_same(generate(model, **MODES[mode]), expected)
    assert handle.cache.stats().hit_tokens > 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_longer_prompt_goes_on_from_the_state_of_an_earlier_one(kind):
    model, _ = enabled(stock(kind))
    text = prompt(110)
    assert computed(model, text[:, :100]) == 100
    assert computed(model, text[:, :105]) == 5
    assert_generates_like(model, stock(kind), text)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_returned_cache_takes_several_tokens_as_one_whole_pass_would(kind):
    model, _ = enabled(stock(kind))
    text = prompt(30)
    actual = model(text[:, 20:], cache=model(text[:, :20]).cache).logits
    assert_close(actual, stock(kind)(text).logits[:, 20:])


@torch.no_grad()
def test_jamba_in_bfloat16_keeps_its_state_past_the_usual_end_of_a_pass():
    reference = build("jamba", **JAMBA, num_experts=1, initializer_range=0.09).bfloat16()
    model, _ = enabled(reference)
    text = prompt(515)
    expected = reference(text, use_cache=True, logits_to_keep=3)
    actual = model(text[:, 512:], cache=model(text[:, :512]).cache).logits
    assert (actual - expected.logits).norm() < 0.02 * expected.logits.norm()
    forgetful = reference(text[:, 512:], cache=reference(text[:, :512]).cache).logits
    assert (forgetful - expected.logits).norm() > 0.04 * expected.logits.norm()


def test_mamba_saves_a_state_within_a_long_prompt():
    needs_transformers(26, "the scan cannot be asked to go token by token")
    model, _ = enabled(stock("mamba"))
    text = prompt(560)
    generate(model, torch.cat([text[:, :520], prompt(20, seed=1)], dim=1), max_new_tokens=1)
    assert computed(model, text) == 560 - 512
    assert_generates_like(model, stock("mamba"), text, max_new_tokens=2)


def test_a_hit_is_passed_over_where_going_on_token_by_token_would_be_slower():
    model, _ = enabled(stock("zamba"))
    text = prompt(60)
    generate(model, text[:, :20])
    assert computed(model, text) == 60


@pytest.mark.parametrize("kind", ["mamba", "jamba"])
def test_drafts_are_taken_back(kind):
    needs_transformers(26, "stock cannot take a recurrent state back")
    model, _ = enabled(stock(kind))
    text = prompt(11).repeat(1, 2)
    actual = generate(model, text, prompt_lookup_num_tokens=4, max_new_tokens=12)
    assert_same(actual, generate(stock(kind), text, max_new_tokens=12))


def test_another_cache_finds_a_state_in_a_store(tmp_path):
    prompt_tokens = []
    for _ in range(2):
        model, handle = enabled(stock("mamba"), stores=[pagedkv.DirectoryStore(tmp_path)])
        with handle:
            prompt_tokens.append(computed(model, prompt(65)))
            assert_generates_like(model, stock("mamba"), prompt(65))
    assert prompt_tokens == [65, 1]
