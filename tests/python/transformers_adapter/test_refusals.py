"""What neither pagedkv nor stock can run is refused by name, and the model goes on working."""

import pytest
import torch
from tiny_models import (
    CHECKED,
    assert_generates_like,
    build,
    enabled,
    from_config,
    generate,
    prompt,
    stock,
)
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from pagedkv import InvalidArgument
from pagedkv.transformers import enable

IDS = prompt(6)


def continued(model, **options):
    return model(prompt(1), cache=model(IDS).cache, **options)


def with_gradients(model):
    cache = model(IDS).cache
    with torch.enable_grad():
        model(prompt(1), cache=cache)


CALLS = [
    ("output_attentions.*held by pagedkv", lambda m: continued(m, output_attentions=True)),
    ("prepared mask", lambda m: continued(m, attention_mask=torch.zeros(1, 1, 1, 7))),
    ("another model", lambda m: m(IDS, cache=enabled(stock("llama"))[0](IDS).cache)),
    ("no_grad", with_gradients),
    (r"attention_mask.*\(1, 7\)", lambda m: continued(m, attention_mask=torch.ones(1, 1))),
    ("same cached columns", lambda m: continued(m, attention_mask=torch.arange(7)[None] != 2)),
    ("holds 1 rows", lambda m: m(IDS.repeat(2, 1), cache=m(IDS).cache)),
    ("position_ids", lambda m: m(IDS, position_ids=torch.arange(4)[None])),
    ("one token", lambda m: m(IDS[:, :0])),
    ("start again", lambda m: generate(m, IDS, cache=m(IDS).cache)),
    (
        "start again",
        lambda m: generate(m, IDS, cache=m(IDS[:, :3]).cache, prompt_lookup_num_tokens=2),
    ),
    ("negative", lambda m: m(IDS).cache.crop(2)),
]


@pytest.mark.parametrize(("message", "call"), CALLS, ids=[message for message, _ in CALLS])
@torch.no_grad()
def test_a_call_is_refused_by_name(message, call):
    model, _ = enabled(stock("llama"))
    with pytest.raises(InvalidArgument, match=message):
        call(model)
    assert_generates_like(model.eval(), stock("llama"), IDS, max_new_tokens=2)


def t5():
    config = AutoConfig.for_model("t5", vocab_size=32, d_model=8, d_ff=8, num_layers=1, d_kv=4)
    return from_config(config, AutoModelForSeq2SeqLM)


SPARSE = CHECKED["deepseek_v3"] | {"index_n_heads": 2, "index_head_dim": 16}
MODELS = [
    ("bloom.*attention with code of its own", lambda: build("bloom")),
    ("mpt.*attention with code of its own", lambda: build("mpt")),
    (
        "gpt_neo.*attention with code of its own",
        lambda: build("gpt_neo", num_layers=2, attention_types=[[["global", "local"], 1]]),
    ),
    ("deepseek_v32.*learned sparse index", lambda: build("deepseek_v32", **SPARSE)),
    ("t5.*adds a learned bias", t5),
    ("float64", lambda: build("llama").double()),
    ("not on the CPU", lambda: build("llama").to("meta")),
    ("not causal", lambda: build("gemma3_text", use_bidirectional_attention=True)),
    ("AutoModelForCausalLM", lambda: build("llama").model),
    ("AutoModelForCausalLM", lambda: torch.nn.Linear(2, 2)),
]


@pytest.mark.parametrize(("message", "make"), MODELS, ids=[message for message, _ in MODELS])
def test_a_model_is_refused_by_name_and_left_unchanged(message, make):
    model = make().train()
    with pytest.raises(InvalidArgument, match=message) as refusal:
        enable(model)
    assert "Error" not in str(refusal.value)
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    if hasattr(model, "config"):
        assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("sinks=2 needs", {"sinks": 2}),
        ("window=4 with sinks=4", {"window": 4}),
        ("window='8'", {"window": "8"}),
        ("memory", {"memory": "plenty"}),
        ("page_size", {"page_size": 0}),
        ("`keep_hidden` unused", {"keep_hidden": True, "reuse": False}),
        ("follows the model's device", {"device": "external"}),
    ],
)
def test_an_option_is_refused_by_name(message, options):
    with pytest.raises(InvalidArgument, match=message):
        enable(build("llama"), **options)


def test_flash_attention_is_refused_with_the_remedy():
    model = build("llama")
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(InvalidArgument, match=r"flash_attention_2.*set_attn_implementation"):
        enable(model)
    model.set_attn_implementation("eager")
    enable(model)
    assert_generates_like(model, stock("llama"), IDS)


def test_an_unknown_option_is_named_and_a_scale_reaches_the_layers():
    with pytest.raises(InvalidArgument, match="no option `pagesize`"):
        enable(build("llama"), pagesize=4)
    with pytest.raises(InvalidArgument, match="key_scale is -1"):
        enable(build("llama"), format="float8_e4m3", key_scale=-1)


def test_a_trial_that_breaks_is_refused_in_plain_words_and_keeps_its_cause():
    model = build("llama")
    model.model.norm.forward = lambda x: x[99]
    with pytest.raises(InvalidArgument, match="did not get through a trial") as refusal:
        enable(model)
    assert isinstance(refusal.value.__cause__, IndexError)


def test_with_a_window_nothing_is_left_to_stock():
    model, _ = enabled(stock("llama"), window=16)
    with pytest.raises(InvalidArgument, match=r"output_attentions.*stock has no `window`"):
        generate(model, IDS, output_attentions=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("what", "option"), [("key", "format"), ("value", "value_format")])
def test_what_float16_cannot_hold_is_an_error_that_names_the_layer(what, option, dtype):
    reference = build("llama").to(dtype)
    getattr(reference.model.layers[1].self_attn, what[0] + "_proj").weight.data[3] *= 1e6
    model, handle = enabled(reference, format="float16")
    with pytest.raises(InvalidArgument, match=f"layer 1 has a {what} .* {option}='bfloat16'"):
        generate(model, IDS)
    assert handle.cache.stats().cached_bytes == 0
    enable(model, calibrate=False, **{"format": "float16", option: "bfloat16"})
    assert torch.stack(generate(model, IDS).logits).isfinite().all()
