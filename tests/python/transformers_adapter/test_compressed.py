"""Models on compressed caches."""

import pytest
import torch
from tiny_models import CHECKED, MIXED, build, enabled, generate, prompt, stock, warning_once

import pagedkv


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("kind", CHECKED)
@pytest.mark.parametrize("calibrate", [None, True])
@torch.no_grad()
def test_int8_stays_close_to_the_stock_model_and_reuses_prefixes(kind, calibrate):
    model, handle = enabled(stock(kind), format="int8", calibrate=calibrate)
    cold = generate(model, prompt(30))
    expected = stock(kind)(cold.sequences).logits[0, 29:-1]
    assert 1e-4 < error(torch.cat(cold.logits), expected) < 0.03
    warm = generate(model, prompt(30))
    assert handle.cache.stats().hit_tokens == 29
    assert warm.sequences.tolist() == cold.sequences.tolist()


@torch.no_grad()
def test_coarser_formats_take_less_memory_and_lose_more():
    reference = stock("qwen3")
    exact = reference(prompt(40)).logits
    errors, sizes = [], []
    for storage in (
        {"format": "float16"},
        {"format": "int8"},
        {"format": "int8", "value_format": "float8_e4m3", "value_scale": 0.5},
        {"format": "int4"},
    ):
        model, handle = enabled(reference, calibrate=False, **storage)
        output = model(prompt(40))
        errors.append(error(output.logits, exact))
        sizes.append(handle.cache.stats().used_bytes)
    assert errors == sorted(set(errors))
    assert errors[-1] < 0.3
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] == 2 * sizes[-1]


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "deepseek_v3", "qwen3_5_text"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_calibrated_and_left_as_it_was(kind, dtype):
    reference = build(kind).to(dtype)
    state = torch.get_num_threads(), torch.random.get_rng_state().tolist()
    model, handle = enabled(reference, format="int8", calibrate=True)
    assert (torch.get_num_threads(), torch.random.get_rng_state().tolist()) == state
    assert model.config.to_dict() == reference.config.to_dict()
    assert 0 < handle.check(prompt(60)).kl < 0.01


def test_layers_that_share_keys_share_their_constants():
    layers = {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2}
    sizes = {"head_dim": 16, "vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 4}
    reference = build(
        "gemma4_text", **MIXED | layers | sizes, num_kv_shared_layers=2, global_head_dim=16
    )
    _, handle = enabled(reference, format="int8", calibrate=True)
    assert 0 < handle.check(prompt(60)).kl < 0.01


def test_a_model_that_loses_little_stores_what_it_would_without_calibration(tmp_path, caplog):
    hits = []
    for calibrate in (False, None, True):
        stores = [pagedkv.DirectoryStore(tmp_path)]
        model, handle = enabled(stock("llama"), format="int8", calibrate=calibrate, stores=stores)
        generate(model, prompt(100))
        handle.disable()
        hits.append(handle.cache.stats().hit_tokens > 0)
    assert hits == [False, True, False]
    assert caplog.messages == []


@torch.no_grad()
def test_each_layer_takes_its_own_formats():
    formats = {"format": [torch.float32, "float8_e4m3"], "value_format": ("int8", None)}
    model, handle = enabled(stock("qwen3"), **formats, key_scale=2, calibrate=False)
    sequence = model(prompt(8)).cache.rows[0].sequence
    exact = stock("qwen3")(prompt(8)).cache.layers[0]
    keys, values = map(torch.as_tensor, sequence.read(0))
    assert error(keys, exact.keys[0].transpose(0, 1)) < 1e-6
    assert 1e-4 < error(values, exact.values[0].transpose(0, 1)) < 0.01
    for stored, scale in zip(map(torch.as_tensor, sequence.read(1)), (2, 1), strict=True):
        assert stored.equal((stored / scale).to(torch.float8_e4m3fn).float() * scale)
    assert handle.cache.stats().used_bytes == 8 * 2 * (4 * 16 + (16 + 8) + 16 + 16)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("format is a list of 3, but the model has 2 attention", {"format": ["int8"] * 3}),
        ("value_format is a list of 0", {"value_format": []}),
        ("format is 'int3'", {"format": ["int8", "int3"]}),
        ("key_scale is for the FP8 formats", {"format": "int8", "key_scale": 2}),
        ("calibrate is 'yes'", {"format": "int8", "calibrate": "yes"}),
        ("calibrate=True is for keys in int8", {"value_format": "int8", "calibrate": True}),
    ],
)
def test_bad_formats_are_refused_by_name(message, options):
    with pytest.raises(pagedkv.InvalidArgument, match=message):
        enabled(stock("llama"), **options)


def test_a_model_that_cannot_be_measured_is_still_served_with_a_warning():
    reference = build("llama")
    reference.model.embed_tokens.weight.data[50:] = torch.nan
    with warning_once("could not measure what its formats cost LlamaForCausalLM: .* NaN"):
        model, _ = enabled(reference, format="int8")
    assert generate(model, prompt(9) % 50, max_new_tokens=1).logits[0].isfinite().all()
    with pytest.raises(pagedkv.InvalidArgument, match="could not measure"):
        enabled(reference, format="int8", calibrate=True)
