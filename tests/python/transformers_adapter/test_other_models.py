"""Model types that are not listed. Multimodal ones are served by their decoder."""

import pytest
import torch
from tiny_models import (
    COMMON,
    MIXED,
    assert_close,
    assert_generates_like,
    assert_same,
    build,
    computed,
    enabled,
    from_config,
    generate,
    left_padded,
    needs_transformers,
    prompt,
    stock,
    warning_once,
)
from transformers import AutoConfig, AutoModelForImageTextToText

UNLISTED = {
    "gpt_neox": {},
    "falcon": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.25},
    "diffllama": {},  # Two attention calls in each layer.
    "gemma4_text": MIXED  # The last layers read the keys of earlier ones.
    | {
        "num_hidden_layers": 4,
        "layer_types": MIXED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": COMMON["vocab_size"],
        "hidden_size_per_layer_input": 4,
    },
}


@pytest.mark.parametrize("kind", UNLISTED)
def test_an_unlisted_type_that_passes_the_self_check_is_served(kind):
    if kind == "falcon":
        needs_transformers(27, "Falcon may compute attention with code of its own")
    reference = build(kind, **UNLISTED[kind])
    random_state = torch.get_rng_state()
    model, handle = enabled(reference)
    assert torch.get_rng_state().equal(random_state)
    assert handle.cache.stats().lookup_tokens == 0
    for _ in ("cold", "warm"):
        assert_generates_like(model, reference, **left_padded([prompt(20), prompt(4)]), num_beams=2)
    assert handle.cache.stats().hit_tokens > 0


@torch.no_grad()
def test_deepseek_stores_only_its_latent():
    model, handle = enabled(stock("deepseek_v3"))
    held = model(prompt(64)).cache
    config = model.config
    token_bytes = 4 * config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim)
    assert held.get_seq_length() == 64
    assert 64 * token_bytes <= handle.cache.stats().used_bytes < 2 * 64 * token_bytes


def test_chameleon_is_served_for_text_though_generate_passes_it_no_images():
    vq = {"base_channels": 32, "channel_multiplier": [1], "embed_dim": 8, "latent_channels": 8}
    config = AutoConfig.for_model(
        "chameleon", **COMMON, vocabulary_map={"<image>": 95}, vq_config=vq
    )
    reference = from_config(config, AutoModelForImageTextToText)
    model, handle = enabled(reference)
    for _ in ("cold", "warm"):
        assert_generates_like(model, reference, prompt(20).clamp(max=90))
    assert handle.cache.stats().hit_tokens == 19


BART = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}
BY_COLUMN = {
    # Its queries grow with the length that its cache reports.
    "llama4_text": {
        "attention_chunk_size": None,
        "layer_types": ["full_attention"] * 2,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 48,
        "head_dim": 8,
        "floor_scale": 16,
        "attn_scale": 0.5,
    },
    # It takes its positions from that length.
    "bart": BART | {"init_std": 0.25, "forced_eos_token_id": None},
}


@pytest.mark.parametrize("kind", BY_COLUMN)
def test_a_model_that_asks_its_cache_for_the_length_is_told_where_each_piece_begins(kind):
    reference = build(kind, **BY_COLUMN[kind])
    model, handle = enabled(reference)
    text = prompt(1100)
    holed = {"attention_mask": (torch.arange(40)[None] % 7 != 3).long()}
    padded = left_padded([text[:, :50], text[:, :30], prompt(41, seed=1)])
    for inputs in ({"input_ids": text[:, :45]}, {"input_ids": text}, padded, padded):
        assert_generates_like(model, reference, **inputs, max_new_tokens=3)
    assert_generates_like(model, reference, text[:, :40], **holed)
    assert handle.cache.stats().hit_tokens >= 45 + 49 + (49 + 29 + 40)


LLAMA4 = BY_COLUMN["llama4_text"] | {
    "attention_chunk_size": 12,
    "layer_types": ["chunked_attention", "full_attention"],
}


@pytest.mark.parametrize(
    "options",
    [
        {"input_ids": prompt(22), "max_new_tokens": 16},
        {"input_ids": prompt(530)},
        left_padded([prompt(3, 1), prompt(17, 2), prompt(40, 3)]) | {"num_beams": 2},
    ],
    ids=["greedy", "long", "padded_beams"],
)
def test_llama4_with_chunks_and_temperature_tuning(options):
    reference = build("llama4_text", **LLAMA4)
    model, handle = enabled(reference)
    for _ in ("cold", "warm"):
        assert_generates_like(model, reference, **options)
    assert handle.cache.stats().hit_tokens > 0


def test_llama4_takes_back_drafts_across_the_end_of_a_chunk():
    reference = build("llama4_text", **LLAMA4)
    text = prompt(11).repeat(1, 2)
    actual = generate(enabled(reference)[0], text, prompt_lookup_num_tokens=4, max_new_tokens=30)
    assert_same(actual, generate(reference, text, max_new_tokens=30))


@torch.no_grad()
def test_a_chunked_layer_releases_its_earlier_chunks():
    used = []
    for settings in (LLAMA4, BY_COLUMN["llama4_text"]):
        model, handle = enabled(build("llama4_text", **settings))
        held = model(prompt(400)).cache
        used.append(handle.cache.stats().used_bytes / held.get_seq_length())
    assert used[0] < 0.6 * used[1]


@pytest.mark.parametrize("kind", ["opt", "roberta", "granite"])
@torch.no_grad()
def test_a_call_without_positions_is_numbered_as_the_model_would(kind):
    reference = build(kind, is_decoder=True, **UNLISTED.get(kind, {}))
    model, _ = enabled(reference)
    batch = left_padded([prompt(20), prompt(7, seed=1)])
    real = batch["attention_mask"].bool()
    assert_close(model(**batch).logits[real], reference(**batch).logits[real])
    more = {
        "input_ids": prompt(3).repeat(2, 1),
        "attention_mask": torch.cat([real, real[:, -3:]], 1),
    }
    actual, expected = (x(**more, cache=x(**batch).cache).logits for x in (model, reference))
    assert_close(actual, expected)


def test_an_effect_that_starts_past_the_configured_length_is_served_too():
    settings = {"max_position_embeddings": 64, "floor_scale": 600}
    reference = build("llama4_text", **BY_COLUMN["llama4_text"] | settings)
    model, _ = enabled(reference)
    batch = left_padded([prompt(700), prompt(650, seed=1)])
    assert_generates_like(model, reference, **batch, max_new_tokens=2)


def test_a_model_that_asks_for_the_length_and_ignores_it_reuses_past_any_padding():
    model, _ = enabled(build("opt", **UNLISTED["opt"]))
    generate(model, prompt(20))
    assert computed(model, **left_padded([prompt(20), prompt(30, seed=1)])) == 1 + 30


def test_a_window_that_only_stocks_cache_applies_gets_a_warning():
    reference = build("llama", sliding_window=8)
    with warning_once("sliding_window=8.*differ from stock's"):
        model, _ = enabled(reference)
    assert_same(generate(model, prompt(20)), generate(reference, prompt(20), use_cache=False))
