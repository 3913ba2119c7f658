"""Models with cross-attention give eager attention's results, and hold each input's keys once."""

import copy
import functools
from unittest.mock import patch

import pytest
import torch
from tiny_models import (
    VOCABULARY,
    assert_close,
    assert_generates_like,
    assert_same,
    build,
    enabled,
    from_config,
    generate,
    left_padded,
    prompt,
    warning_once,
)
from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    DynamicCache,
    EncoderDecoderCache,
)

import pagedkv
from pagedkv import InvalidArgument, ops
from pagedkv.transformers import enable

SIZES = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 48,
    "init_std": 0.25,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "decoder_start_token_id": 1,
    "eos_token_id": None,
    "forced_eos_token_id": None,
}
KINDS = ["bart", "marian", "m2m_100"]


@functools.cache
def translator(kind, seed=0):
    return from_config(AutoConfig.for_model(kind, **SIZES), AutoModelForSeq2SeqLM, seed)


@functools.cache
def whisper():
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 64}
    tokens = {"eos_token_id": 2, "begin_suppress_tokens": None}
    config = AutoConfig.for_model("whisper", **SIZES | sizes | tokens)
    return from_config(config, AutoModelForSpeechSeq2Seq)


def sources():
    """Whole, padded on the right, and padded on the left with a hole."""
    mask = torch.ones(3, 40, dtype=torch.long)
    mask[1, 13:] = mask[2, :9] = mask[2, 20:23] = 0
    ids = torch.cat([prompt(40, seed) for seed in range(3)])
    return {"input_ids": ids * mask, "attention_mask": mask}


def starts(*lengths):
    padded = left_padded([prompt(length, seed=length) for length in lengths])
    padded["input_ids"][:, 0] = 1
    return {f"decoder_{name}": value for name, value in padded.items()}


MODES = {
    "greedy": {"input_ids": prompt(30)},
    "batch": sources(),
    "beams": sources() | {"num_beams": 3, "num_return_sequences": 2},
    "samples": sources() | {"do_sample": True, "num_return_sequences": 3},
    "decoder_prompts": sources() | starts(9, 9, 9) | {"num_beams": 2},
    "long_decoder_prompts": sources() | starts(600, 600, 600) | {"max_new_tokens": 2},
    "prompt_lookup": {"input_ids": prompt(30), "prompt_lookup_num_tokens": 3, "max_new_tokens": 20},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_matches_eager_attention(kind, mode):
    model, handle = enabled(translator(kind))
    actual = generate(model, **MODES[mode])
    assert_same(actual, generate(translator(kind), **MODES[mode]))
    assert handle.cache.stats().used_bytes > 0
    del actual
    assert handle.cache.stats().used_bytes == 0


def test_decoder_prompts_of_unequal_length_begin_in_passes_of_their_own():
    model, _ = enabled(translator("bart"))
    assert_generates_like(model, translator("bart"), **sources(), **starts(12, 3, 7), num_beams=2)


def test_a_decoder_that_skips_pad_tokens_itself_is_never_split_around_one():
    reference = translator("m2m_100")
    model, _ = enabled(reference)
    start = prompt(600)
    start[0, 0], start[0, 100] = 1, 0
    assert_generates_like(model, reference, prompt(9), decoder_input_ids=start, max_new_tokens=2)
    with warning_once("neither split nor pack"):
        assert_generates_like(model, reference, **sources(), **starts(12, 3, 7))


def test_the_same_decoder_prompt_after_another_input_is_not_reused():
    model, _ = enabled(translator("bart"))
    for seed in (0, 1):
        assert_generates_like(model, translator("bart"), prompt(30, seed), **starts(20))


def test_all_beams_of_an_input_meet_one_copy_of_its_keys_in_one_call():
    model, _ = enabled(translator("bart"))
    projected = []
    projection = model.model.decoder.layers[1].encoder_attn.k_proj
    projection.register_forward_hook(lambda _, x, out: projected.append(len(out)))
    with patch.object(ops, "paged_attention", wraps=ops.paged_attention) as attention:
        generate(model, **sources(), num_beams=5, max_new_tokens=4)
    assert projected == [3]
    assert attention.call_count == 4 * SIZES["decoder_layers"]
    _, q, keys, _ = attention.call_args.args
    assert (len(q), len(keys)) == (15, 3)


@pytest.mark.parametrize("assistant_enabled", [False, True])
def test_assisted_decoding(assistant_enabled):
    model, _ = enabled(translator("bart"))
    assistant, handle = enabled(translator("bart"))
    if not assistant_enabled:
        handle.disable()
    assistant.final_logits_bias += 0.5 * torch.randn(1, VOCABULARY)
    actual = generate(model, prompt(30), assistant_model=assistant, max_new_tokens=20)
    assert_same(actual, generate(translator("bart"), prompt(30), max_new_tokens=20))


@torch.no_grad()
def test_a_returned_cache_can_be_copied_cut_reordered_and_reset():
    reference = translator("bart")
    model, _ = enabled(reference)
    source, text = sources(), torch.cat([prompt(9, seed) for seed in (4, 5, 6)])
    given = EncoderDecoderCache(DynamicCache(), DynamicCache())
    assert model(**source, decoder_input_ids=text[:, :8], cache=given).cache is given
    cache, order = copy.deepcopy(given), torch.tensor([2, 0, 2, 2])
    cache.crop(-3)
    cache.batch_select_indices(order)
    chosen = {name: value[order] for name, value in source.items()}
    expected = reference(**source, decoder_input_ids=text).logits
    actual = model(**chosen, decoder_input_ids=text[order, 5:], cache=cache).logits
    assert_close(actual, expected[order, 5:])
    assert_close(
        model(**source, decoder_input_ids=text[:, 8:], cache=given).logits, expected[:, 8:]
    )
    given.reset()
    assert_close(
        model(**chosen, decoder_input_ids=text[order], cache=given).logits, expected[order]
    )


@torch.no_grad()
def test_a_changed_encoder_mask_is_refused_and_the_cache_goes_on():
    reference = translator("bart")
    model, _ = enabled(reference)
    source, text = sources(), prompt(3).repeat(3, 1)
    cache = model(**source, decoder_input_ids=text[:, :2]).cache
    with pytest.raises(InvalidArgument, match="must stay as it was"):
        model(source["input_ids"], decoder_input_ids=text[:, 2:], cache=cache)
    actual = model(**source, decoder_input_ids=text[:, 2:], cache=cache).logits
    assert_close(actual, reference(**source, decoder_input_ids=text).logits[:, 2:])


def test_guidance_which_lengthens_the_encoders_mask():
    model, _ = enabled(translator("bart"))
    assert_generates_like(model, translator("bart"), prompt(30), guidance_scale=2.0)


@pytest.mark.parametrize("part", ["self_attention_cache", "cross_attention_cache"])
def test_a_returned_cache_says_where_its_tensors_are(part):
    model, _ = enabled(translator("bart"))
    layer = getattr(generate(model, prompt(9)).cache, part).layers[0]
    with pytest.raises(AttributeError, match="held in pagedkv's pages"):
        layer.keys.zero_()
    with pytest.raises(AttributeError, match="held in pagedkv's pages"):
        layer.keys = None


def test_whisper_is_served_in_every_round_as_an_assistant():
    (model, _), (assistant, _) = enabled(whisper()), enabled(whisper())
    assistant.generation_config.num_assistant_tokens = 2
    sound = torch.randn(1, 8, 20, generator=torch.Generator().manual_seed(0))
    actual = model.generate(sound, assistant_model=assistant, max_new_tokens=12)
    assert actual.tolist() == whisper().generate(sound, max_new_tokens=12).tolist()
    assert actual.shape[1] > 6


@pytest.mark.parametrize("beams", [1, 3])
def test_whisper_returns_the_cache_that_stock_does(beams):
    model, _ = enabled(whisper())
    sound = torch.randn(2, 8, 20, generator=torch.Generator().manual_seed(0))
    actual, expected = (
        generate(x, input_features=sound, num_beams=beams) for x in (model, whisper())
    )
    assert_same(actual, expected)
    for ours, theirs in zip(actual.cache, expected.cache, strict=True):
        assert_close(ours, theirs)


def test_attention_weights_are_left_to_stock():
    reference = translator("bart")
    model, _ = enabled(reference)
    with warning_once("output_attentions"):
        actual = generate(model, **sources(), output_attentions=True)
    expected = generate(reference, **sources(), output_attentions=True)
    assert_close(actual.cross_attentions, expected.cross_attentions)


@torch.no_grad()
def test_a_decoder_only_form_is_served_with_and_without_an_encoders_states():
    reference = build("gpt2", add_cross_attention=True)
    model, handle = enabled(reference)
    states = torch.randn(1, 7, 32)
    for inputs in ({}, {"encoder_hidden_states": states}, {"encoder_hidden_states": -states}, {}):
        assert_generates_like(model, reference, prompt(20), **inputs, num_beams=2)
    assert handle.cache.stats().hit_tokens == 19


def test_a_compressed_format_is_measured_and_applies_to_self_attention():
    used = []
    for format in ("float32", "int8"):
        model, handle = enabled(translator("bart"), format=format)
        output = generate(model, prompt(30), **starts(200), max_new_tokens=1)
        used.append(handle.cache.stats().used_bytes)
    expected = generate(translator("bart"), prompt(30), **starts(200), max_new_tokens=1)
    torch.testing.assert_close(output.logits, expected.logits, atol=0.1, rtol=0)
    assert used[1] < 0.6 * used[0]


def test_options_that_need_a_decoder_only_model_say_so(tmp_path):
    model = copy.deepcopy(translator("bart"))
    with pytest.raises(InvalidArgument, match="`window` is for models without an encoder"):
        enable(model, window=16)
    with warning_once("`stores` unused"):
        handle = enable(model, stores=[pagedkv.DirectoryStore(tmp_path)], keep_hidden=True)
    with pytest.raises(InvalidArgument, match="has an encoder"):
        handle.check(prompt(9))
    assert_generates_like(model, translator("bart"), prompt(30))
