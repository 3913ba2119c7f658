"""When the plug-in is on, what it leaves to vLLM, what it refuses, and what it says."""

import os
import subprocess
import sys

import pytest
import vllm
from vllm.config import KVTransferConfig
from vllm.model_executor.layers.attention import Attention, RSWAAttention
from vllm.model_executor.models import llama
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm_engines import TINY, assert_same, engine, plugin, random_prompts

import _pagedkv_vllm
import pagedkv

_LOAD_AS_VLLM_DOES = """
import importlib.metadata, sys
(point,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="pagedkv")
before = set(sys.modules)
point.load()()
print(*set(sys.modules) - before)
"""


@pytest.mark.parametrize("setting", [{}, {"PAGEDKV_VLLM": "0"}])
def test_without_the_variable_it_loads_nothing(setting):
    command = [sys.executable, "-c", _LOAD_AS_VLLM_DOES]
    loaded = subprocess.check_output(command, env=os.environ | setting, text=True)
    assert loaded.split() == ["_pagedkv_vllm"]


def test_a_value_that_is_neither_on_nor_off(monkeypatch):
    monkeypatch.setenv("PAGEDKV_VLLM", "yes")
    with pytest.raises(ValueError, match="PAGEDKV_VLLM is 'yes'; set it to 1"):
        _pagedkv_vllm.register()


def test_only_an_untested_version_gets_a_warning(monkeypatch):
    with plugin() as log:
        assert log == []
    monkeypatch.setattr(vllm, "__version__", f"{_pagedkv_vllm.TESTED_VERSIONS[0]}+cpu")
    with plugin() as log:
        assert log == []
    monkeypatch.setattr(vllm, "__version__", "0.99.1")
    with plugin() as (warning,):
        assert "but this is 0.99.1" in warning
        assert AttentionBackendEnum.CPU_ATTN.is_overridden()


def test_other_platforms_are_left_alone(monkeypatch):
    monkeypatch.setattr(type(current_platform), "is_cpu", lambda _: False)
    with plugin() as (warning,):
        assert "not active" in warning
        assert not AttentionBackendEnum.CPU_ATTN.is_overridden()


@pytest.fixture
def unknown_layer(monkeypatch):
    """Gives the second layer of a Llama a kind of cache that pagedkv does not serve."""

    def attention(*arguments, prefix, **options):
        if ".1." in prefix:
            return RSWAAttention(*arguments, prefix=prefix, rswa_window=256, **options)
        return Attention(*arguments, prefix=prefix, **options)

    monkeypatch.setattr(llama, "Attention", attention)


def test_an_unknown_layer_stays_with_vllm(tiny, unknown_layer):
    prompts = random_prompts(150, 1, 61)
    with engine(tiny("plain"), on=False, **TINY) as stock:
        expected = stock.generate(prompts)
    with engine(tiny("plain"), **TINY) as ours:
        assert_same(ours.generate(prompts), expected)
    assert ours.calls == {"pagedkv": stock.calls["vllm"] / 2, "vllm": stock.calls["vllm"] / 2}
    assert ours.log == [
        f"pagedkv {pagedkv.__version__} is active for 1 of 2 layers: "
        "model.layers.{0}.self_attn.attn (float32). vLLM's own kernel keeps "
        "model.layers.{1}.self_attn.attn (a cache of the kind RSWASpec)."
    ]


def test_a_model_whose_images_change_the_mask_stays_with_vllm(tiny, monkeypatch):
    monkeypatch.setattr(vllm.config.ModelConfig, "is_mm_prefix_lm", True)
    with engine(tiny("plain"), **TINY) as ours:
        ours.generate(random_prompts(9), 1)
    assert ours.calls == {"vllm": 2}
    assert "0 of 2 layers" in ours.log[0]
    assert "image tokens" in ours.log[0]


def refusal(model, **options):
    with pytest.raises(pagedkv.InvalidArgument) as raised, engine(model, **TINY, **options):
        pass
    return str(raised.value)


def test_int8_is_refused_where_a_layer_stays_with_vllm(tiny, unknown_layer):
    message = refusal(tiny("plain"), kv_cache_dtype="int8_per_token_head")
    assert "model.layers.1.self_attn.attn stays with that kernel" in message


def test_an_unknown_type_of_cache_is_refused(tiny):
    message = refusal(tiny("plain"), kv_cache_dtype="fp8_per_token_head")
    assert "--kv-cache-dtype is fp8_per_token_head; pass auto" in message


@pytest.mark.parametrize("nested", [False, True])
def test_a_connector_is_refused_by_name(tiny, tmp_path, nested):
    def connector(name, **extra):
        return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}

    given = connector("ExampleConnector", shared_storage_path=str(tmp_path))
    if nested:
        given = connector("MultiConnector", connectors=[given])
    message = refusal(tiny("plain"), kv_transfer_config=KVTransferConfig(**given))
    assert "the KV connector ExampleConnector would misread" in message
