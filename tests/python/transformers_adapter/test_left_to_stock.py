"""A call that pagedkv cannot serve gives just what stock gives, with one warning."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_models import (
    assert_close,
    assert_generates_like,
    build,
    computed,
    enabled,
    generate,
    left_padded,
    prompt,
    stock,
    warning_once,
)
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

from pagedkv.transformers import enable

IDS = prompt(6)
RIGHT_PADDED = {name: x.flip(1) for name, x in left_padded([prompt(3), IDS]).items()}
MASK = torch.randn(1, 1, 6, 6, generator=torch.Generator().manual_seed(0))


def logits(model, input_ids=None, **options):
    return torch.stack(generate(model, input_ids, **options).logits)


def continued_after_attentions(model):
    first = model(IDS, output_attentions=True)
    return first.attentions, model(IDS, cache=first.cache).logits


CALLS = [
    ("output_attentions", lambda m: generate(m, IDS, output_attentions=True).attentions),
    ("output_attentions", continued_after_attentions),
    ("right padding", lambda m: logits(m, **RIGHT_PADDED)),
    ("right padding", lambda m: logits(m, **RIGHT_PADDED, prefill_chunk_size=2)),
    ("StaticCache", lambda m: logits(m, IDS, cache_implementation="static")),
    ("assistant_early_exit", lambda m: logits(m, IDS, assistant_early_exit=1)),
    ("prefix tuning", lambda m: m(IDS, cache=stock("llama")(IDS).cache).logits),
    ("prepared mask", lambda m: m(IDS, attention_mask=MASK).logits),
    ("is_causal", lambda m: m(IDS, is_causal=False).logits),
    ("cu_seq_lens_q", lambda m: m(IDS, cu_seq_lens_q=torch.tensor([0, 2, 6])).logits),
    ("position_ids", lambda m: m(IDS, position_ids=torch.tensor([[3]])).logits),
    ("use_cache", lambda m: logits(m, IDS, use_cache=False)),
]


@pytest.mark.parametrize(("reason", "call"), CALLS, ids=[reason for reason, _ in CALLS])
@torch.no_grad()
def test_it_equals_stock_to_the_bit_and_later_calls_are_served(reason, call):
    model, handle = enabled(stock("llama"))
    expected = call(build("llama"))
    with warning_once(reason):
        for _ in range(2):
            torch.testing.assert_close(call(model), expected, atol=0, rtol=0)
    assert handle.cache.stats().cached_bytes == 0
    assert_generates_like(model, stock("llama"), IDS, max_new_tokens=2)
    assert handle.cache.stats().cached_bytes > 0


@torch.no_grad()
def test_an_output_that_only_shows_in_the_pass_leaves_the_callers_cache_to_stock():
    reference = build("mixtral", num_local_experts=2)
    model, handle = enabled(reference)
    model.config.output_router_logits = reference.config.output_router_logits = True
    cache = DynamicCache(config=model.config)
    with warning_once("router_logits"):
        actual = model.model(IDS), model(IDS, cache=cache)
    assert_close(actual[1].router_logits, reference(IDS).router_logits)
    assert cache.layers[0].keys.shape[2] == 6
    assert handle.cache.stats().cached_bytes == 0


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("llama", lambda m: m.bfloat16()),
        ("llama", lambda m: m.model.layers.pop(1)),
        ("mistral", lambda m: setattr(m.config, "sliding_window", 3)),
        (
            "deepseek_v3",
            lambda m: setattr(
                a := m.model.layers[0].self_attn, "kv_b_proj", torch.nn.Sequential(a.kv_b_proj)
            ),
        ),
    ],
)
def test_a_model_whose_shape_changed_runs_as_stock_until_it_is_enabled_again(kind, change):
    model, reference = enabled(stock(kind))[0], build(kind)
    change(model)
    change(reference)
    with warning_once(r"enable\(\) again"):
        assert_generates_like(model, reference, IDS)
    handle = enable(model)
    generate(model, IDS)
    assert handle.cache.stats().cached_bytes > 0


def test_a_layer_that_reads_its_cache_only_for_some_inputs():
    reference = build("llama")
    model, _ = enabled(reference)
    for each in model, reference:
        layer = each.model.layers[1]

        def forward(x, *, cache, plain=layer.forward, **rest):
            return plain(x + cache.layers[0].keys.mean(), cache=cache, **rest)

        layer.forward = forward
    with warning_once("reach into the tensors"):
        assert_generates_like(model, reference, IDS)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_training_mode_without_dropout_is_served(kind):
    reference = build(kind).train()
    model, _ = enabled(reference)
    assert model.training
    assert computed(model, prompt(20), do_sample=True, num_return_sequences=4) == 20
    assert_generates_like(model, reference, prompt(20), do_sample=True, num_return_sequences=4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_mode_is_served_while_another_thread_draws_numbers(mode):
    reference = build("gpt2", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0).train()
    model, handle = enabled(reference)
    with ThreadPoolExecutor(1) as pool, mode():
        plain = model.transformer.ln_f.forward
        model.transformer.ln_f.forward = lambda x: [pool.submit(torch.rand, 1).result(), plain(x)][
            1
        ]
        assert_generates_like(model, reference, IDS)
    assert handle.cache.stats().cached_bytes > 0


NOISY = {
    "attention dropout": lambda: build("llama", attention_dropout=0.3),
    "dropout modules": lambda: build("gpt2", attn_pdrop=0.0),
    "a router's jitter": lambda: build("mixtral", num_local_experts=4, router_jitter_noise=0.5),
}


@pytest.mark.parametrize("noise", NOISY)
def test_training_mode_with_noise_draws_the_same_numbers_as_stock(noise):
    reference = NOISY[noise]().train()
    model, handle = enabled(reference)
    with warning_once("training mode"):
        assert_generates_like(model, reference, IDS, do_sample=True)
    assert handle.cache.stats().cached_bytes == 0
    assert_generates_like(model.eval(), reference.eval(), IDS, do_sample=True)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_continuous_batching_runs_on_its_own_cache(implementation):
    reference = build("llama")
    reference.set_attn_implementation(implementation)
    model, handle = enabled(reference)

    def batch(each):
        outputs = each.generate_batch(
            [IDS[0].tolist(), prompt(9)[0].tolist()],
            generation_config=GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
            continuous_batching_config=copy.copy(sizes),
        )
        return [output.generated_tokens for output in outputs.values()]

    sizes = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    with warning_once("continuous batching"):
        assert batch(model) == batch(reference) != []
    assert_generates_like(model, reference, IDS)
    assert handle.cache.stats().cached_bytes > 0
