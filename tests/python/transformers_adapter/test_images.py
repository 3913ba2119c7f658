"""Images: tokens that see each other, prefixes past them, and towers that run once."""

import copy
import functools
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from tiny_models import (
    CHECKED,
    COMMON,
    MIXED,
    assert_close,
    assert_generates_like,
    assert_same,
    computed,
    counting_tokens,
    enabled,
    from_config,
    generate,
    left_padded,
    prompt,
    warning_once,
)
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.gemma3 import modeling_gemma3

IMAGE, IMAGE_START = 95, 94
SIGLIP = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "image_size": 10,
    "patch_size": 2,
}
TOKENS = 25  # Of an image, which is longer than the window.


def multimodal(kind, text, vision, **settings):
    config = AutoConfig.for_model(kind, text_config=COMMON | text, vision_config=vision, **settings)
    return from_config(config, AutoModelForImageTextToText)


@functools.cache
def gemma3():
    settings = {"image_token_index": IMAGE, "mm_tokens_per_image": TOKENS}
    model = multimodal("gemma3", CHECKED["gemma3_text"], SIGLIP, **settings)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()  # It starts at 0.
    return model


def words(count, seed=0):
    return prompt(count, seed).clamp(max=90)


def image(seed=0):
    return torch.randn(1, 3, 10, 10, generator=torch.Generator().manual_seed(seed))


def joined(*parts):
    """`None` stands for the tokens of an image."""
    return torch.cat([torch.full((1, TOKENS), IMAGE) if x is None else x for x in parts], dim=1)


def shown(texts, *seeds):
    batch = left_padded(texts)
    types = (batch["input_ids"] == IMAGE).long()
    return batch | {"token_type_ids": types, "pixel_values": torch.cat(list(map(image, seeds)))}


QUESTION = shown([joined(words(9), None, words(7, 1))], 0)
CASES = {
    "one": QUESTION,
    "beams": QUESTION | {"num_beams": 3},
    "at_both_ends": shown([joined(None, words(3), None)], 0, 1),
    "across_a_step": shown([joined(words(500), None, words(4))], 0),
    "padded_batch": shown(
        [joined(words(30), None, words(2)), words(6), joined(words(30), None, words(3), None)],
        *(0, 1, 0),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_gemma3_matches_eager_attention_cold_and_after_a_prefix_hit(case):
    model, handle = enabled(gemma3())
    expected = generate(gemma3(), **CASES[case])
    for _ in ("cold", "warm"):
        assert_same(generate(model, **CASES[case]), expected)
    assert handle.cache.stats().hit_tokens > 0


def test_a_prefix_is_reused_past_an_image_and_only_for_that_image():
    model, _ = enabled(gemma3())
    generate(model, **QUESTION)
    second = [joined(words(9), None, words(5, 2))]
    assert computed(model, **shown(second, 0)) == 5
    assert computed(model, **shown(second, 1)) == TOKENS + 5
    for seed in (0, 1):
        assert_generates_like(model, gemma3(), **shown(second, seed))


def test_the_same_image_without_token_types_is_causal_and_has_its_own_prefix():
    model, _ = enabled(gemma3())
    causal = QUESTION | {"token_type_ids": torch.zeros_like(QUESTION["input_ids"])}
    results = [generate(gemma3(), **inputs) for inputs in (QUESTION, causal)]
    assert (results[0].logits[0] - results[1].logits[0]).abs().max() > 0.01
    for inputs, expected in zip((QUESTION, causal), results, strict=True):
        assert_same(generate(model, **inputs), expected)


def paligemma():
    text = {"model_type": "gemma", "head_dim": 8}
    settings = {"image_token_index": IMAGE, "projection_dim": 32, "hidden_size": 32}
    return multimodal("paligemma", text, SIGLIP | {"vision_use_head": False}, **settings)


def test_drafts_that_the_prompt_sees_are_left_to_stock():
    reference = paligemma()
    inputs = shown([joined(None, words(4), words(4))], 0)
    inputs["token_type_ids"].zero_()
    with warning_once("drafts and its prompt"):
        assert_generates_like(
            enabled(reference)[0], reference, **inputs, prompt_lookup_num_tokens=3
        )


def test_two_prompts_that_see_both_ways_share_nothing_though_they_open_alike():
    reference = paligemma()
    model, _ = enabled(reference)
    for seed in (0, 1, 0):
        inputs = shown([joined(None, words(6, seed)), joined(None, words(3))], 0, 0)
        inputs["token_type_ids"].zero_()
        assert_generates_like(model, reference, **inputs)


def test_in_gemma4_only_the_windowed_layers_see_both_ways():
    text = MIXED | {
        "use_bidirectional_attention": "vision",
        "head_dim": 8,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 0,
        "layer_types": ["full_attention", "sliding_attention"] * 2 + ["full_attention"],
        "num_hidden_layers": 5,
    }
    reference = multimodal("gemma4", text, None, image_token_id=IMAGE)
    model, _ = enabled(reference)
    ids = words(40)
    types = ((torch.arange(40) >= 9) & (torch.arange(40) < 30)).long()[None]
    expected = generate(reference, ids, mm_token_type_ids=types)
    assert (expected.logits[0] - generate(reference, ids).logits[0]).abs().max() > 0.01
    for _ in ("cold", "warm"):
        assert_same(generate(model, ids, mm_token_type_ids=types), expected)


def test_tokens_that_see_each_other_across_a_gap_are_left_to_stock(monkeypatch):
    def one_block(token_type_ids, device=None):
        return token_type_ids - 1

    monkeypatch.setattr(modeling_gemma3, "get_block_sequence_ids_for_mask", one_block)
    model, _ = enabled(gemma3())
    with warning_once("neither causal nor"):
        assert_generates_like(model, gemma3(), **CASES["at_both_ends"])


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
    tokens = {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START}
    reference = multimodal("qwen3_5", CHECKED["qwen3_5_text"], vision, **tokens)
    model, _ = enabled(reference)
    ids = joined(words(9), torch.tensor([[IMAGE_START] + [IMAGE] * 4]), words(11))
    images = torch.randn(2, 16, 12)
    shared = {
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (ids == IMAGE).long(),
    }
    prompt_tokens = []
    with counting_runs(model.model.visual) as runs:
        for pixels in (images[0], images[1], images[0]):
            with counting_tokens(model) as passes:
                actual = generate(model, ids, pixel_values=pixels, **shared)
            assert_same(actual, generate(reference, ids, pixel_values=pixels, **shared))
            prompt_tokens.append(sum(passes) - 7)
    assert (prompt_tokens, runs.call_count) == ([25, 25, 1], 2)


@contextmanager
def counting_runs(tower):
    with patch.object(tower, "forward", wraps=tower.forward) as forward:
        yield forward


def tower_runs(model, *calls):
    with counting_runs(model.model.vision_tower) as runs:
        for inputs in calls:
            generate(model, **inputs, max_new_tokens=1)
    return runs.call_count


def test_a_tower_runs_once_for_each_image():
    model, handle = enabled(gemma3())
    nudged = copy.deepcopy(QUESTION)
    nudged["pixel_values"][0, 2, 9, 9] += 1
    again = shown([joined(words(2), None, words(2))], 0)
    assert tower_runs(model, QUESTION, again, nudged, QUESTION, nudged) == 2
    handle.cache.drop_cached()
    assert tower_runs(model, QUESTION, QUESTION) == 1
    handle.disable()
    assert "get_image_features" not in vars(model.model)
    assert tower_runs(enabled(gemma3(), reuse=False)[0], QUESTION, QUESTION) == 2


@pytest.mark.parametrize("part", ["vision_tower", "multi_modal_projector"])
def test_a_change_to_a_towers_weights_is_noticed(part):
    reference = copy.deepcopy(gemma3())
    model, _ = enabled(reference)
    generate(model, **QUESTION)
    for each in (model, reference):
        next(getattr(each.model, part).parameters()).data[0] += 1
    assert_generates_like(model, reference, **QUESTION)


@torch.no_grad()
def test_a_caller_may_change_the_features_that_it_gets():
    model, _ = enabled(gemma3())
    expected = gemma3().get_image_features(image()).pooler_output
    for _ in range(3):
        features = model.get_image_features(image()).pooler_output
        assert_close(features, expected)
        features.zero_()


def test_a_tower_runs_for_a_hook_and_for_gradients():
    model, _ = enabled(gemma3())
    generate(model, **QUESTION)
    assert model.get_image_features(image()).pooler_output.requires_grad
    model.model.vision_tower.register_forward_hook(lambda *_: None)
    assert tower_runs(model, QUESTION, QUESTION) == 2


@torch.no_grad()
def test_features_take_a_quarter_of_the_memory_at_most_and_the_oldest_go_first():
    model, _ = enabled(gemma3(), memory="1MiB")
    batches = [image(seed).repeat(20, 1, 1, 1) for seed in range(3)]  # Two such results fit.
    with counting_runs(model.model.vision_tower) as runs:
        for index in (0, 1, 0, 2, 0, 1):
            model.get_image_features(batches[index])
    assert runs.call_count == 4
