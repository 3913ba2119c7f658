"""`enable` on a GPU, against the same model with eager attention on the CPU."""

import copy
import gc
from unittest.mock import patch

import pytest
import torch
from test_encoder_decoder import translator
from test_images import QUESTION, paligemma
from test_other_models import LLAMA4
from tiny_models import assert_close, build, enabled, generate, left_padded, prompt, stock

from pagedkv import InvalidArgument, ops
from pagedkv.transformers import enable

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda:0")
REPEATING = {"input_ids": prompt(9).repeat(1, 2)}
PADDED_BEAMS = left_padded([prompt(3, seed=1), prompt(19, seed=2)]) | {"num_beams": 2}


def on_gpu(reference):
    model = copy.deepcopy(reference)
    model.set_experts_implementation("eager")  # The others depend on the model of GPU.
    return model.to(GPU)


def assert_generates_like(model, reference, **options):
    options["max_new_tokens"] = 4
    expected = generate(reference, **options)
    moved = {name: x.to(GPU) if torch.is_tensor(x) else x for name, x in options.items()}
    actual = generate(model, **moved)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(actual.logits).cpu(), torch.stack(expected.logits))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", PADDED_BEAMS),
        ("gpt_oss", REPEATING),
        ("deepseek_v3", REPEATING),
        ("lfm2", PADDED_BEAMS),
        ("qwen3_5_text", REPEATING | {"prompt_lookup_num_tokens": 3}),
        ("gpt_neox", REPEATING),  # It takes the self-check.
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cache_follows_the_model_and_reuses_prefixes(kind, options):
    model, handle = enabled(on_gpu(stock(kind)))
    assert "device='cuda:0'" in repr(handle.cache)
    for _ in "cold", "warm":
        assert_generates_like(model, stock(kind), **options)
    assert handle.cache.stats().hit_tokens > 0


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: build("llama4_text", **LLAMA4), PADDED_BEAMS),
        (lambda: build("mamba", state_size=4), PADDED_BEAMS),
        # Gemma 3 makes its masks with vmap, which the emulation lacks.
        (paligemma, QUESTION | {"token_type_ids": (torch.arange(41) > 35).long()[None]}),
    ],
    ids=["chunks", "states", "image"],
)
def test_chunks_states_alone_and_an_image(make, options):
    reference = make()
    model, handle = enabled(on_gpu(reference))
    for _ in "cold", "warm":
        assert_generates_like(model, reference, **options)
    assert handle.cache.stats().hit_tokens > 0


def test_an_encoder_decoder_model_with_padding_and_beams():
    model, _ = enabled(on_gpu(translator("bart")))
    with patch.object(ops, "paged_attention", wraps=ops.paged_attention) as attend:
        assert_generates_like(model, translator("bart"), **PADDED_BEAMS)
    assert {call.args[2].device for call in attend.call_args_list} == {GPU}


def test_endless_generation_and_embeddings():
    reference = stock("llama")
    model, _ = enabled(on_gpu(reference), window=32)
    assert_generates_like(model, reference, **REPEATING)
    embeddings = reference.get_input_embeddings()(prompt(6)).detach()
    assert_generates_like(model, reference, inputs_embeds=embeddings)


@pytest.mark.filterwarnings("error:pagedkv", "error:attention layer")
@pytest.mark.parametrize(("format", "most"), [("int8", 1e-3), ("float8_e4m3", 0.03)])
@torch.no_grad()
def test_keys_with_offsets_are_calibrated(format, most):
    reference = build("qwen2", num_hidden_layers=1, max_position_embeddings=40, rope_theta=1e9)
    reference.model.layers[0].self_attn.k_proj.bias.data[3::4] = 1000
    model, handle = enabled(on_gpu(reference), format=format, calibrate=True)
    p, q = reference(prompt(20)).logits, model(prompt(20).to(GPU)).logits.cpu()
    divergence = float((p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1).mean())
    assert divergence < most
    assert handle.check(prompt(20)).kl == pytest.approx(divergence, rel=0.1)


@torch.no_grad()
def test_the_host_waits_no_more_often_for_more_layers(emulation):
    waits = []
    for layers in 1, 3:
        model, _ = enabled(build("llama", num_hidden_layers=layers).to(GPU))
        before = emulation.waits
        model(prompt(1).to(GPU), cache=model(prompt(5).to(GPU)).cache)
        waits.append(emulation.waits - before)
    assert 0 < waits[0] == waits[1]


@pytest.mark.usefixtures("emulation")  # Other processes use a real GPU too.
def test_half_of_the_free_memory_is_taken_and_comes_back_without_the_collector(monkeypatch):
    measure, model = torch.cuda.mem_get_info, on_gpu(stock("gpt_neox"))
    gc.collect()
    gc.disable()
    try:
        free = measure(GPU)[0]
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**27, 2**30))
        handle = enable(model)
        assert 2**25 < handle.cache.stats().free_bytes <= 2**26
        assert 2**25 < free - measure(GPU)[0] < 2**27  # The self-check's cache is gone.
        handle.disable()
        del handle
        assert free - measure(GPU)[0] < 2**25
    finally:
        gc.enable()


def test_a_spread_model_is_refused_and_a_moved_one_is_left_to_stock():
    model, _ = enabled(stock("llama"))
    model.model.layers[1].to(GPU)
    with pytest.raises(InvalidArgument, match="spread over cpu and cuda:0"):
        enable(model)
    with pytest.warns(UserWarning, match=r"on cpu to .* on cuda:0 after enable"):
        assert_generates_like(model.to(GPU), stock("llama"), input_ids=prompt(3))
