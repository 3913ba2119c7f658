"""PEFT's adapters on an enabled model."""

import copy

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from tiny_models import assert_generates_like, build, computed, generate, prompt, warning_once

from pagedkv import InvalidArgument
from pagedkv.transformers import enable

pytestmark = pytest.mark.filterwarnings("error:pagedkv")
IDS = prompt(20)


@pytest.fixture
def reference():
    """Has the adapters "one" and "two", of which the second is active."""
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=["q_proj", "v_proj", "lm_head"],
        init_lora_weights=False,
    )
    model = get_peft_model(build("llama"), config, adapter_name="one")
    model.add_adapter("two", config)
    model.set_adapter("two")
    return model.eval()


@pytest.mark.parametrize("frozen", [False, True])
def test_each_adapter_has_its_own_prefixes(reference, frozen):
    model = copy.deepcopy(reference)
    enable(model, frozen=frozen)
    counts = []
    for name in ("two", "one", "two"):
        for each in model, reference:
            each.set_adapter(name)
        counts.append(computed(model, IDS))
        assert_generates_like(model, reference, IDS)
    assert counts == [20, 20, 1]
    with model.disable_adapter():
        assert_generates_like(model, build("llama"), IDS)


def test_merging_and_unloading(reference):
    model = copy.deepcopy(reference)
    handle = enable(model)
    generate(model, IDS)
    merged = model.merge_and_unload()
    for _ in ("cold", "warm"):
        assert_generates_like(merged, reference, IDS)
    assert handle.cache.stats().hit_tokens == 19


def test_an_adapter_for_each_row_runs_as_stock(reference):
    model = copy.deepcopy(reference)
    enable(model)
    with warning_once("adapter_names"):
        assert_generates_like(model, reference, IDS.repeat(2, 1), adapter_names=["one", "two"])
    assert_generates_like(model, reference, IDS)


def test_where_that_is_refused_the_active_adapter_stays(reference):
    model = copy.deepcopy(reference)
    with enable(model, window=64), pytest.raises(InvalidArgument, match="adapter_names"):
        generate(model, IDS, adapter_names=["one"])
    assert_generates_like(model, reference, IDS)


def tuned(kind):
    torch.manual_seed(0)
    return get_peft_model(build("llama"), kind(task_type="CAUSAL_LM", num_virtual_tokens=5)).eval()


def test_prefix_tuning_runs_as_stock_and_says_why():
    model = tuned(PrefixTuningConfig)
    enable(model)
    with warning_once("prefix tuning"):
        assert_generates_like(model, tuned(PrefixTuningConfig), IDS)


def test_prompt_tuning_is_served():
    model = tuned(PromptTuningConfig)
    handle = enable(model)
    for _ in ("cold", "warm"):
        assert_generates_like(model, tuned(PromptTuningConfig), IDS)
    assert handle.cache.stats().hit_tokens == 5 + 19
