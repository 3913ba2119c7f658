"""The self-check refuses a model whose structure differs, and none for its rounding."""

import copy
import itertools
import tomllib
from pathlib import Path

import pytest
import torch
from tiny_models import CHECKED, assert_generates_like, build, enabled, generate, prompt
from torch.overrides import TorchFunctionMode
from transformers.models.granite import modeling_granite
from transformers.models.llama import modeling_llama
from transformers.models.qwen3_next import modeling_qwen3_next

from pagedkv import InvalidArgument
from pagedkv.transformers import enable
from pagedkv.transformers._cache import PagedCache
from pagedkv.transformers._requirements import TESTED_VERSIONS

# Some imports replace the module `transformers`, so this names the one that the check reads.
VERSION = "pagedkv.transformers._self_check.transformers.__version__"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LARGE = {"hidden_size": 1088, "intermediate_size": 1024, "num_key_value_heads": 4}


def favour_recent_keys(monkeypatch, modeling, strength):
    plain = modeling.eager_attention_forward

    def biased(module, q, k, v, mask, **options):
        bias = strength * torch.arange(k.shape[2], dtype=mask.dtype)
        return plain(module, q, k, v, mask + bias, **options)

    monkeypatch.setattr(modeling, "eager_attention_forward", biased)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_that_does_a_little_more_than_it_says_is_caught(dtype, monkeypatch):
    model = build("granite").to(dtype)
    enable(model).disable()
    favour_recent_keys(monkeypatch, modeling_granite, 0.005)  # Less than bfloat16's own error.
    with pytest.raises(InvalidArgument, match=r"GraniteForCausalLM.*self-check"):
        enable(model)


def qwen3_next_that_restarts(monkeypatch, layers, **settings):
    """These of its two recurrent layers forget their state in a pass of several tokens."""
    plain, calls = modeling_qwen3_next.torch_chunk_gated_delta_rule, itertools.count()

    def forgetful(*arguments, **options):
        forgets = next(calls) % 2 in layers
        return plain(*arguments, **options | ({"initial_state": None} if forgets else {}))

    monkeypatch.setattr(modeling_qwen3_next, "torch_chunk_gated_delta_rule", forgetful)
    kinds = {"layer_types": ["linear_attention"] * 2 + ["full_attention"], "num_hidden_layers": 3}
    settings = CHECKED["qwen3_5_text"] | kinds | settings
    return build("qwen3_next", **settings, mlp_only_layers=[0, 1, 2])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spread", [0.002, 0.25])
def test_one_layer_that_drops_its_state_is_caught_however_little_that_shows(
    spread, dtype, monkeypatch
):
    model = qwen3_next_that_restarts(monkeypatch, [1], initializer_range=spread).to(dtype)
    with pytest.raises(InvalidArgument, match=r"qwen3_next.*self-check"):
        enable(model)


def test_a_model_whose_layers_all_drop_their_state_is_served_without_such_passes(monkeypatch):
    reference = qwen3_next_that_restarts(monkeypatch, [0, 1])
    model, handle = enabled(reference)
    for length in (50, 54):
        assert_generates_like(model, reference, prompt(54)[:, :length], max_new_tokens=2)
    assert handle.cache.stats().hit_tokens >= 49


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16}
ROUTED = {
    "mixtral": EXPERTS | {"num_local_experts": 8},
    "qwen3_moe": EXPERTS | {"num_experts": 8},
    "glm4_moe": EXPERTS | {"n_routed_experts": 8},
    "granite": {},
}


@pytest.mark.parametrize("kind", ROUTED)
def test_rounding_that_flips_routers_is_no_reason_to_refuse(kind):
    for seed in range(3):
        sizes = {"hidden_size": 64, "num_hidden_layers": 4, "initializer_range": 0.2}
        model = build(kind, seed, **ROUTED[kind], **sizes).bfloat16()
        before = copy.deepcopy((model.state_dict(), vars(model.config)))
        handle = enable(model)
        torch.testing.assert_close(model.state_dict(), before[0], atol=0, rtol=0)
        assert vars(model.config) == before[1]
        generate(model, prompt(9), max_new_tokens=1)
        assert handle.cache.stats().cached_bytes > 0


def test_a_wrong_answer_about_a_late_column_is_caught(monkeypatch):
    plain = modeling_granite.GraniteAttention.forward

    def growing_late(self, hidden_states, *arguments, cache=None, **options):
        # It finds the length where pagedkv keeps the whole call's, and not the piece's.
        length = cache.get_seq_length(self.layer_idx)
        length = cache.columns if isinstance(cache, PagedCache) else length
        scale = 1 + (torch.arange(hidden_states.shape[1]) + length >= 1000)[:, None]
        return plain(self, hidden_states * scale, *arguments, cache=cache, **options)

    monkeypatch.setattr(modeling_granite.GraniteAttention, "forward", growing_late)
    with pytest.raises(InvalidArgument, match="self-check"):
        enable(build("granite"))


def test_a_listed_type_is_checked_on_a_version_that_was_not_tested(monkeypatch):
    favour_recent_keys(monkeypatch, modeling_llama, 0.1)
    monkeypatch.setattr(VERSION, TESTED_VERSIONS[-1])
    enable(build("llama"))
    monkeypatch.setattr(VERSION, "5.99.0")
    with pytest.raises(InvalidArgument, match="self-check"):
        enable(build("llama"))


def test_the_tested_versions_are_the_ends_of_what_the_package_asks_for():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    extras, (oldest, newest) = project["optional-dependencies"], TESTED_VERSIONS
    assert f"transformers>={oldest.removesuffix('.0')},<6" in extras["transformers"]
    assert f"transformers=={newest}" in extras["test"]


@pytest.mark.parametrize("kind", CHECKED)
def test_every_listed_type_passes_it(kind, monkeypatch):
    monkeypatch.setattr(VERSION, "5.99.0")
    reference = build(kind)
    enable(copy.deepcopy(reference).bfloat16())
    assert_generates_like(enabled(reference)[0], reference, prompt(9), max_new_tokens=2)


class CountingWeights(TorchFunctionMode):
    largest = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear and args[0].shape[1] > 3:  # Not the probe's tokens.
            self.largest = max(self.largest, args[1].numel())
        return func(*args, **kwargs or {})


def test_large_layers_run_in_part_and_a_fault_still_shows(monkeypatch):
    model = build("granite", **LARGE, initializer_range=0.02).bfloat16()
    with CountingWeights() as counting:
        enable(model).disable()
    assert 0 < counting.largest < model.model.layers[0].mlp.up_proj.weight.numel() / 10
    favour_recent_keys(monkeypatch, modeling_granite, 0.1)
    with pytest.raises(InvalidArgument, match="self-check"):
        enable(model)


def test_a_model_whose_kernels_take_only_16_bits_is_checked_in_those(monkeypatch):
    plain = modeling_granite.GraniteMLP.forward

    def narrow_only(self, x):
        if x.dtype != torch.bfloat16:
            raise RuntimeError("expected bfloat16")
        return plain(self, x)

    monkeypatch.setattr(modeling_granite.GraniteMLP, "forward", narrow_only)
    model = build("granite", initializer_range=0.1).bfloat16()
    enable(model).disable()
    favour_recent_keys(monkeypatch, modeling_granite, 1)
    with pytest.raises(InvalidArgument, match="self-check"):
        enable(model)
