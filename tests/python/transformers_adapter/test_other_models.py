"""Model types that are not listed. Multimodal ones are served by their decoder."""

import pytest
import torch
from tiny_models import (
    CHECKED,
    COMMON,
    MIXED,
    assert_generates_like,
    assert_same,
    build,
    computed,
    counting_tokens,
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


IMAGE, IMAGE_START = 95, 94


def multimodal(kind, text_kind, vision, **settings):
    text = COMMON | CHECKED[text_kind]
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, **settings)
    return from_config(config, AutoModelForImageTextToText)


def around_an_image():
    text = prompt(20).clamp(max=90)
    return torch.cat([text[:, :9], torch.tensor([[IMAGE_START] + [IMAGE] * 4]), text[:, 9:]], dim=1)


def test_the_same_placeholders_with_another_image_are_not_reused():
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": 2,
        "temporal_patch_size": 1,
        "num_position_embeddings": 16,
    }
    reference = multimodal(
        "qwen3_5", "qwen3_5_text", vision, image_token_id=IMAGE, vision_start_token_id=IMAGE_START
    )
    model, _ = enabled(reference)
    ids, images = around_an_image(), torch.randn(2, 16, 12)
    shared = {
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (ids == IMAGE).long(),
    }
    prompt_tokens = []
    for image in (images[0], images[1], images[0]):
        with counting_tokens(model) as passes:
            actual = generate(model, ids, pixel_values=image, **shared)
        assert_same(actual, generate(reference, ids, pixel_values=image, **shared))
        prompt_tokens.append(sum(passes) - 7)
    assert prompt_tokens == [25, 25, 1]


def test_multimodal_gemma3_is_served_for_text_and_left_to_stock_for_images():
    vision = {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 2,
    }
    reference = multimodal(
        "gemma3", "gemma3_text", vision, image_token_index=IMAGE, mm_tokens_per_image=4
    )
    model, handle = enabled(reference)
    batch = left_padded([prompt(20).clamp(max=90), prompt(5).clamp(max=90)])
    types = torch.zeros_like(batch["input_ids"])
    for _ in ("cold", "warm"):
        assert_generates_like(model, reference, **batch, token_type_ids=types)
    assert handle.cache.stats().hit_tokens == 19 + 4
    ids, image = around_an_image(), torch.randn(1, 3, 8, 8)
    inputs = {"pixel_values": image, "token_type_ids": (ids == IMAGE).long()}
    with warning_once("image tokens"):
        assert_generates_like(model, reference, ids, **inputs)


def test_chameleon_is_served_for_text_though_generate_passes_it_no_images():
    vq = {"base_channels": 32, "channel_multiplier": [1], "embed_dim": 8, "latent_channels": 8}
    config = AutoConfig.for_model(
        "chameleon", **COMMON, vocabulary_map={"<image>": IMAGE}, vq_config=vq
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
