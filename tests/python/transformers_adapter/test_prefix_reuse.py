"""What is computed, what is reused, and what must never be."""

import copy

import pytest
import torch
from tiny_models import (
    HYBRIDS,
    assert_close,
    assert_generates_like,
    assert_same,
    build,
    computed,
    counting_tokens,
    enabled,
    generate,
    left_padded,
    prompt,
    stock,
    warning_once,
)

from pagedkv.transformers import enable


def with_ending(opening, seed):
    ending = prompt(10, seed)
    ending[0, 0] = seed
    return torch.cat([opening, ending], dim=1)


@pytest.mark.parametrize("kind", ["llama", "gemma2", *HYBRIDS])
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 8},
        {"num_beams": 4},
        {"num_beams": 4, "prefill_chunk_size": 16},
    ],
)
def test_a_prompt_is_computed_once_however_many_rows_repeat_it(kind, options):
    model, _ = enabled(stock(kind))
    assert computed(model, prompt(64), **options) == 64
    assert computed(model, prompt(64), **options) == (4 if "prefill_chunk_size" in options else 1)


@pytest.mark.parametrize("kind", ["llama", "mistral", *HYBRIDS])
def test_rows_of_one_batch_share_their_opening_and_compute_no_padding(kind):
    model, _ = enabled(stock(kind))
    prompts = [with_ending(prompt(50), 1), prompt(7, seed=9), with_ending(prompt(50), 2)]
    assert computed(model, **left_padded(prompts)) == 50 + 10 + 10 + 7
    model, _ = enabled(stock(kind))
    assert_generates_like(model, stock(kind), **left_padded(prompts))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "deepseek_v3", *HYBRIDS])
def test_a_second_turn_reuses_the_generated_tokens(kind):
    model, _ = enabled(stock(kind))
    second = with_ending(generate(model, prompt(30)).sequences, 1)
    with counting_tokens(model) as passes:
        actual = generate(model, second)
    assert sum(passes) == 1 + 10 + 7  # The last token generated was never fed back.
    assert_same(actual, generate(stock(kind), second))


@pytest.mark.parametrize(
    ("kind", "reused"), [("gemma3_text", 2000), ("lfm2", 1536), ("qwen3_5_text", 1536)]
)
def test_models_that_mix_layers_resume_inside_a_shared_opening(kind, reused):
    model, handle = enabled(stock(kind), page_size=16)
    for turn in range(3):
        ids = with_ending(prompt(2000), turn + 1)
        actual = generate(model, ids, max_new_tokens=2)
        assert handle.cache.stats().hit_tokens == turn * reused
    assert_same(actual, generate(stock(kind), ids, max_new_tokens=2))


def test_embeddings_are_reused_up_to_the_first_that_differs():
    model, _ = enabled(stock("llama"))
    first = model.get_input_embeddings()(prompt(30)).detach()
    second = first.clone()
    second[:, 12:16] = torch.randn(4, first.shape[-1])  # Another image in the same place.
    counts = [computed(model, inputs_embeds=embeds) for embeds in (first, second, first)]
    assert counts == [30, 18, 1]
    for embeds in (first, second):
        assert_generates_like(model, stock("llama"), inputs_embeds=embeds)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_other_positions_are_served_and_kept_apart(kind):
    model, _ = enabled(stock(kind))
    gap = torch.cat([torch.arange(8), torch.arange(20, 32)])[None]
    assert computed(model, prompt(20)) == 20
    assert computed(model, prompt(20), position_ids=gap) == 12
    assert_generates_like(model, stock(kind), prompt(20), position_ids=gap)
    assert_generates_like(model, stock(kind), prompt(20))


def test_token_types_are_served_and_kept_apart():
    model, _ = enabled(stock("gpt2"))
    for types in ({}, {"token_type_ids": prompt(20, 1)}, {"token_type_ids": prompt(20, 2)}):
        assert_generates_like(model, stock("gpt2"), prompt(20), **types)


class LowRank(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.strength = base, {"default": 1.0}
        self.direction = torch.nn.Parameter(torch.linspace(-1, 1, base.out_features))

    def forward(self, x):
        return self.base(x) + self.strength["default"] * x[..., :1] * self.direction


def attention(model):
    return model.model.layers[0].self_attn


def add_adapter(model):
    attention(model).v_proj = LowRank(attention(model).v_proj)


CHANGES = {
    "loaded_weights": lambda m: m.load_state_dict(stock("llama", seed=1).state_dict()),
    "one_value_through_data": lambda m: m.model.embed_tokens.weight.data[prompt(20)[0, 2], 3].add_(
        1
    ),
    "rows_reordered": lambda m: (w := attention(m).k_proj.weight.data).copy_(w.flip(0)),
    "heads_reordered": lambda m: (w := attention(m).o_proj.weight.data).copy_(w.roll(8, 1)),
    "columns_negated": lambda m: attention(m).o_proj.weight.data[:, 1::2].neg_(),
    "rotary_frequencies": lambda m: m.model.rotary_emb.inv_freq.div_(4),
    "setting": lambda m: setattr(attention(m), "scaling", 1.0),
    "new_adapter": add_adapter,
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_stale_is_reused_after_the_model_changes(change):
    reference = build("llama")
    model, _ = enabled(reference)
    generate(model, prompt(20))
    CHANGES[change](model)
    CHANGES[change](reference)
    assert_generates_like(model, reference, prompt(20))


def test_each_setting_of_an_adapter_keeps_its_own_prefixes():
    model, _ = enabled(stock("llama"))
    add_adapter(model)
    counts = []
    for strength in (1.0, 0.0, 1.0):
        attention(model).v_proj.strength["default"] = strength
        counts.append(computed(model, prompt(20)))
    assert counts == [20, 20, 1]


def test_a_tensor_that_an_adapter_has_not_registered_counts_too():
    model, _ = enabled(stock("llama"))
    add_adapter(model)
    adapter = attention(model).v_proj
    del adapter.direction
    counts = []
    for channel in (0, 2, 0):
        adapter.direction = torch.eye(adapter.base.out_features)[channel]
        counts.append(computed(model, prompt(20)))
    assert counts == [20, 20, 1]


def test_a_cache_continued_under_other_weights_offers_nothing_more():
    model, _ = enabled(stock("llama"))
    first = generate(model, prompt(10))
    model.load_state_dict(stock("llama", seed=1).state_dict())
    longer = with_ending(first.sequences, 1)
    generate(model, longer, cache=first.cache)
    model.load_state_dict(stock("llama").state_dict())
    assert_generates_like(model, stock("llama"), longer)


@pytest.mark.parametrize(
    "steer",
    [
        lambda mlp: mlp.register_forward_hook(lambda _m, _x, out: out + 1),
        lambda mlp: mlp.register_forward_hook(lambda _m, _x, out: out.__setitem__((..., 0), 3)),
        lambda mlp: mlp.register_forward_pre_hook(lambda _m, x: x[0] * 2),
    ],
)
def test_a_hook_that_changes_activations_runs_as_stock_unless_reuse_is_off(steer):
    reference = build("llama")
    model, _ = enabled(reference)
    generate(model, prompt(20))
    steered = steer(model.model.layers[0].mlp), steer(reference.model.layers[0].mlp)
    with steered[0], steered[1], warning_once("hook on LlamaMLP"):
        for _ in range(2):
            assert_generates_like(model, reference, prompt(30))
    assert_generates_like(model, reference, prompt(30))
    for each in (model, reference):
        steer(each.model.layers[0].mlp)
    enable(model, reuse=False)
    assert_generates_like(model, reference, prompt(30))


def on_prompts_only(_module, _inputs, out):
    return out + 1 if out.shape[1] > 1 else None


def on_the_residual(_module, inputs, _out):
    inputs[0].add_(1)


def on_every_mlp(module, _inputs, out):
    return out + 1 if "MLP" in type(module).__name__ else None


@pytest.mark.parametrize(
    "steer",
    [
        lambda layer: layer.register_forward_hook(on_prompts_only),
        lambda layer: layer.input_layernorm.register_forward_hook(on_the_residual),
        lambda _: torch.nn.modules.module.register_module_forward_hook(on_every_mlp),
    ],
    ids=["cached tokens", "inputs", "global"],
)
def test_steering_is_noticed_on_a_prompt_that_is_cached(steer):
    model, _ = enabled(stock("llama"))
    generate(model, prompt(20))
    reference = build("llama")
    with steer(reference.model.layers[0]):
        expected = generate(reference, prompt(20))
    with steer(model.model.layers[0]), warning_once("changes activations"):
        assert_same(generate(model, prompt(20)), expected)
    assert_generates_like(model, stock("llama"), prompt(20))


def test_a_hook_that_only_watches_sees_each_token_once():
    model, _ = enabled(stock("llama"))
    generate(model, prompt(20))
    seen = []
    model.model.norm.register_forward_hook(lambda _m, _x, out: seen.append(out.shape[1]))
    for _ in range(2):
        assert_generates_like(model, stock("llama"), prompt(20), max_new_tokens=1)
    assert seen == [20, 1]


@torch.no_grad()
def test_a_hook_added_to_a_running_cache_steers_it_and_leaves_no_prefix():
    reference = build("llama")
    model, _ = enabled(reference)
    ids, logits = prompt(30), []
    for each in model, reference:
        cache = each(ids[:, :10]).cache
        with each.model.layers[0].register_forward_hook(on_prompts_only):
            logits.append(each(ids[:, 10:], cache=cache).logits)
    assert_close(*logits)
    assert_generates_like(model, reference, ids)


def test_reuse_can_be_turned_off_and_equal_rows_are_still_computed_once():
    model, handle = enabled(stock("llama"), reuse=False)
    assert [computed(model, prompt(20), num_beams=3) for _ in range(2)] == [20, 20]
    assert handle.cache.stats().cached_bytes == 0


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (
            "llama",
            {
                "max_position_embeddings": 24,
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
            },
        ),
        ("phi3", {"original_max_position_embeddings": 24, "rope_parameters": LONG_ROPE}),
    ],
)
def test_rotary_scaling_that_depends_on_length(kind, settings):
    reference = build(kind, **copy.deepcopy(settings))
    model, handle = enabled(reference)
    text = prompt(600)
    for length in (10, 20, 600, 40, 12):
        assert_generates_like(model, reference, text[:, :length])
    assert_generates_like(model, reference, **left_padded([text[:, :8], text[:, :30]]))
    assert handle.cache.stats().hit_tokens > 0


def test_a_hook_on_the_decoder_itself_sees_every_column():
    outputs = []
    reference = build("llama")
    model, _ = enabled(reference)
    generate(model, prompt(20))
    for each in model, reference:
        each.model.register_forward_hook(lambda _m, _x, out: outputs.append(out.last_hidden_state))
        generate(each, prompt(20), max_new_tokens=1)
    assert_close(*outputs)


def test_a_hook_that_steers_only_generated_tokens_is_served_and_they_are_not_kept():
    reference = build("llama")
    model, handle = enabled(reference)
    steer = lambda _m, _x, out: out + 1 if out.shape[1] == 1 else None  # noqa: E731
    for each in model, reference:
        each.model.layers[0].register_forward_hook(steer)
    first = generate(model, prompt(20))
    assert_same(first, generate(reference, prompt(20)))
    assert_generates_like(model, reference, with_ending(first.sequences, 1))
    assert handle.cache.stats().hit_tokens == 20
