"""Prefixes that outlive the process, for the weights that made them and no others."""

import copy
import shutil

import pytest
import stored_models
import torch
import transformers
from test_prefix_reuse import CHANGES, add_adapter, attention
from tiny_models import assert_generates_like, build, enabled, generate, prompt, stock
from transformers import AutoModelForCausalLM

import pagedkv
from binding import run_python

PROMPT = prompt(300)


def reused(reference, folder, **options):
    """The tokens that a new cache finds in the store, which then gets the rest."""
    model, handle = enabled(reference, stores=[pagedkv.DirectoryStore(folder)], **options)
    assert_generates_like(model, reference, PROMPT)
    handle.disable()
    assert handle.cache.stats().store_errors == 0
    return handle.cache.stats().hit_tokens


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "deepseek_v3", "qwen3_5_text"])
def test_a_new_cache_starts_from_the_store(kind, tmp_path):
    assert reused(stock(kind), tmp_path) == 0
    assert reused(stock(kind), tmp_path, page_size=16) >= 256


def test_another_process_with_its_own_copy_of_the_model_finds_the_prompt(tmp_path):
    for name in ("here", "there"):
        stock("llama").save_pretrained(tmp_path / name)
    run_python(f"""
        from tiny_models import *
        model = AutoModelForCausalLM.from_pretrained({str(tmp_path / "there")!r})
        enable(model, stores=[pagedkv.DirectoryStore({str(tmp_path / "kv")!r})])
        generate(model, prompt(300))
    """)
    assert reused(AutoModelForCausalLM.from_pretrained(tmp_path / "here"), tmp_path / "kv") >= 256


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", stored_models.KINDS)
def test_what_the_first_release_stored_is_found(kind, frozen, tmp_path):
    if transformers.__version__ != stored_models.TRANSFORMERS:
        pytest.skip("the keys of a store include the version of Transformers")
    shutil.copytree(stored_models.FOLDER, tmp_path, dirs_exist_ok=True)
    reference, ids = stored_models.build(kind), stored_models.PROMPT
    model, handle = enabled(reference, stores=[pagedkv.DirectoryStore(tmp_path)], frozen=frozen)
    assert_generates_like(model, reference, ids)
    assert handle.cache.stats().hit_tokens >= 64


def swap_columns(model):
    """Leaves the sum of each row's bits as it was."""
    weight = attention(model).k_proj.weight.data
    weight.copy_(weight.roll(2, dims=1))


@pytest.mark.parametrize("change", [*CHANGES.values(), swap_columns])
def test_other_weights_find_nothing(change, tmp_path):
    changed = build("llama")
    change(changed)
    assert [reused(model, tmp_path) for model in (stock("llama"), changed)] == [0, 0]
    assert reused(stock("llama"), tmp_path) >= 256


def test_each_setting_of_an_adapter_has_its_own_entries(tmp_path):
    model, hits = build("llama"), []
    add_adapter(model)
    for strength in (1.0, 0.5, 1.0):
        attention(model).v_proj.strength["default"] = strength
        hits.append(reused(model, tmp_path) > 0)
    assert hits == [False, False, True]


def test_weights_loaded_after_enable_do_not_pass_for_the_earlier_ones(tmp_path):
    model, handle = enabled(stock("llama"), stores=[pagedkv.DirectoryStore(tmp_path)])
    model.load_state_dict(stock("llama", seed=1).state_dict())
    generate(model, PROMPT)
    handle.disable()
    assert reused(stock("llama"), tmp_path) == 0


def test_stores_that_could_never_hit_are_refused(tmp_path):
    stores = [pagedkv.DirectoryStore(tmp_path)]
    with pytest.raises(pagedkv.InvalidArgument, match="reuse=False"):
        enabled(stock("llama"), stores=stores, reuse=False)
    model = copy.deepcopy(stock("llama"))
    attention(model).register_buffer("offloaded", torch.empty(3, device="meta"))
    with pytest.raises(pagedkv.InvalidArgument, match="on meta cannot be read"):
        enabled(model, stores=stores)
