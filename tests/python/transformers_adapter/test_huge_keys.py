"""Models whose key bias, like that of the released Qwen2 models, is huge in a few channels."""

import copy
import dataclasses
import functools
import logging
import re

import pytest
import torch
from tiny_models import build, enabled, generate, prompt, warning_once

import pagedkv
from pagedkv.transformers import _calibration

TEXT = prompt(300, seed=5)


def with_offsets(offsets, layers=(0, 1), **settings):
    model = build("qwen2", hidden_size=256, initializer_range=0.06, rope_theta=1e6, **settings)
    for index in layers:
        bias = model.model.layers[index].self_attn.k_proj.bias.data.view(2, 64)
        for channel, offset in offsets.items():
            bias[:, channel] = offset
    return model


@pytest.fixture(scope="module")
def reference():
    # They sit where RoPE turns slowest, so that they add almost the same to every score.
    return with_offsets({31: 2000, 63: -1200}, max_position_embeddings=512)


@torch.no_grad()
def divergence(reference, model, **inputs):
    """The mean KL divergence of the next token, in nats."""
    exact = copy.deepcopy(reference).double()(TEXT, **inputs).logits.log_softmax(-1)
    logits = model(TEXT, **inputs).logits
    assert logits.isfinite().all()
    return float((exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean())


def bytes_per_page(handle):
    step = handle.cache.step({handle.cache.sequence(): 4})
    used = handle.cache.stats().used_bytes
    step.abort()
    return used


@pytest.mark.parametrize(("format", "most"), [("int8", 1e-3), ("int4", 0.01)])
def test_they_are_calibrated_unasked_and_that_is_said(reference, format, most, caplog):
    plain, plain_handle = enabled(reference, format=format, calibrate=False)
    assert caplog.messages == []
    model, handle = enabled(reference, format=format)
    assert bytes_per_page(handle) == bytes_per_page(plain_handle)
    assert divergence(reference, model) < most < divergence(reference, plain) / 10
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert re.search(r"calibrated Qwen2ForCausalLM's keys\. At \d bits .* falls", record.message)


@pytest.mark.filterwarnings("error:attention layer")
@pytest.mark.parametrize("key_scale", [None, 1e-3])
def test_calibration_brings_them_into_the_range_of_fp8(reference, key_scale):
    model, _ = enabled(reference, format="float8_e4m3", key_scale=key_scale, calibrate=True)
    assert divergence(reference, model) < 1e-3


def test_without_calibration_fp8_clips_them_with_a_warning(reference):
    model, _ = enabled(reference, format="float8_e4m3", calibrate=False)
    with pytest.warns(UserWarning, match="layer 0 has a key .* float8_e4m3 holds at most 448"):
        divergence(reference, model)


def test_a_calibrated_key_that_fp8_clips_is_reported_too(reference):
    model, _ = enabled(reference, format="float8_e4m3", calibrate=True)
    model.model.layers[1].self_attn.k_proj.bias.data[31] = 0
    with pytest.warns(UserWarning, match="layer 1 has a calibrated key .* is clipped"):
        generate(model, prompt(8))


def test_calibration_holds_at_the_end_of_a_context_over_which_the_offsets_turn():
    reference = with_offsets({17: 150}, max_position_embeddings=8192)  # Nearly a whole turn.
    late = {"position_ids": torch.arange(7800, 8100)[None]}
    plain, calibrated = (enabled(reference, format="int8", calibrate=c)[0] for c in (False, True))
    assert divergence(reference, calibrated, **late) < divergence(reference, plain, **late) / 3


def test_with_a_window_the_channels_that_turn_without_end_get_no_center():
    reference = with_offsets({17: 150})
    losses = [
        enabled(reference, format="int8", calibrate=calibrate, window=64)[1].check(prompt(6000)).kl
        for calibrate in (False, True)
    ]
    assert losses[1] < losses[0] / 3


def sharp_layer():
    """Its layer 2 has keys so large that int4 is too coarse, however it is centered."""
    model = with_offsets({}, num_hidden_layers=4)
    attention = model.model.layers[2].self_attn
    attention.k_proj.weight.data *= 16
    attention.o_proj.weight.data *= 4
    model.lm_head.weight.data *= 3
    return model


def test_a_layer_that_needs_them_gets_wider_keys(caplog):
    reference = sharp_layer()
    plain, plain_handle = enabled(reference, format="int4", value_format="int8", calibrate=False)
    model, handle = enabled(reference, format="int4", value_format="int8")
    (message,) = caplog.messages
    wider = re.search(r"stores those of layers \[(.*)\] as int8", message)[1].split(", ")
    assert "2" in wider and len(wider) <= 2
    assert bytes_per_page(handle) == bytes_per_page(plain_handle) + len(wider) * 4 * 2 * 32
    assert divergence(reference, model) < divergence(reference, plain) / 2


def test_listed_formats_are_kept_and_a_loss_that_stays_large_names_a_remedy():
    reference = sharp_layer()
    with warning_once(r"sample tokens is 0\.\d+; call .* format='int8', value_format='int8'$"):
        _, handle = enabled(reference, format=["int4"] * 4, value_format="int8")
    plain = enabled(reference, format="int4", value_format="int8", calibrate=False)[1]
    assert bytes_per_page(handle) == bytes_per_page(plain)
    assert divergence(reference, enabled(reference, format="int8")[0]) < 0.01


def test_bfloat16_keys_under_float32_weights_are_warned_of():
    with warning_once(r"change Qwen2ForCausalLM's predictions much.* format='int8'$"):
        enabled(with_offsets({8: 300}), format="bfloat16")


def test_a_store_serves_only_the_same_constants(reference, tmp_path):
    def hit(**options):
        stores = [pagedkv.DirectoryStore(tmp_path)]
        model, handle = enabled(reference, format="int8", stores=stores, **options)
        generate(model, TEXT, max_new_tokens=1)
        handle.disable()
        return handle.cache.stats().hit_tokens

    assert [hit(calibrate=False), hit()] == [0, 0]
    assert min(hit(calibrate=False), hit(page_size=16), hit(calibrate=True)) >= 256


@pytest.mark.parametrize("options", [{"value_format": "int8"}, {"format": ["bfloat16", "int8"]}])
def test_the_rounding_of_a_16_bit_model_is_not_blamed_on_the_formats(options):
    _, handle = enabled(with_offsets({8: 300}, layers=[0]).bfloat16(), **options)
    assert 0 < handle.check(TEXT).kl < 1e-3


def test_a_change_of_the_weights_after_calibration_is_said_once(reference, caplog):
    model, _ = enabled(reference, format="int8", calibrate=True, reuse=False)
    generate(model, prompt(8))
    assert caplog.messages == []
    model.load_state_dict(with_offsets({}).state_dict())
    for _ in range(2):
        generate(model, prompt(8))
    (message,) = caplog.messages
    assert "weights that have changed since" in message


def test_calibration_that_does_harm_is_not_kept(reference, monkeypatch, caplog):
    def harmful(self, layer):
        center = torch.arange(128.0).view(2, 64) * 1e4
        return dataclasses.replace(layer, key_center=center)

    monkeypatch.setattr(_calibration.Sample, "calibrated", harmful)
    with warning_once("predictions much"):
        _, handle = enabled(reference, format=["int8"] * 2)
    assert caplog.messages == []
    assert handle.check(TEXT) == enabled(reference, format="int8", calibrate=False)[1].check(TEXT)


def test_the_pass_that_gives_the_constants_runs_on_one_thread(reference, request):
    """Some CPUs' matrix products have other last bits with another number of threads."""
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    model, threads = copy.deepcopy(reference), {}

    def note(module, inputs, output):
        threads[int(inputs[1].max())] = torch.get_num_threads()

    model.model.rotary_emb.register_forward_hook(note)
    enabled(model, format="int8")
    assert max(threads) > 400 and threads[max(threads)] == 1
