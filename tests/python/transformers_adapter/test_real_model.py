"""Trained models. They are downloaded once. Outside CI, a test is skipped if that fails."""

import functools
import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pagedkv
from pagedkv.transformers import enable

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The ferry leaves at nine and the crossing takes seventy minutes. The lighthouse is 42 metres "
    "tall and painted with three red bands. Drinking water comes from rain, which is stored in a "
    "stone cistern under the village square."
)


def load(name, dtype):
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model, AutoTokenizer.from_pretrained(name)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} is not available: {error}")


def test_greedy_tokens_equal_stock_transformers_with_float32_storage():
    model, tokenizer = load(NAME, torch.float32)
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": f"{TEXT}\n\n{question}"}],
            add_generation_prompt=True,
            return_tensors="pt",
        )
        for question in ("How tall is the lighthouse?", "Where is the water stored?")
    ]

    def answers():
        return [model.generate(**p, max_new_tokens=16, do_sample=False).tolist() for p in prompts]

    expected = answers()
    handle = enable(model, format="float32")
    assert answers() == expected
    assert handle.cache.stats().hit_tokens > len(tokenizer(TEXT).input_ids)


@torch.no_grad()
def test_int8_suits_pythia_and_its_constants_do_not_depend_on_threads(tmp_path, request):
    model, tokenizer = load("EleutherAI/pythia-160m", torch.float32)
    ids = tokenizer(TEXT * 2, return_tensors="pt").input_ids
    exact = model(ids).logits.log_softmax(-1)
    assert enable(model, format="int8", calibrate=False).check(ids).kl > 0.1

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    hits = []
    for threads in (3, 2):
        torch.set_num_threads(threads)
        with enable(model, format="int8", stores=[pagedkv.DirectoryStore(tmp_path)]) as handle:
            model(ids, logits_to_keep=1)
            hits.append(handle.cache.stats().hit_tokens >= 64)
            rounded = model(ids).logits.log_softmax(-1)
        assert (exact.exp() * (exact - rounded)).sum(-1).mean() < 0.02
    assert hits == [False, True]
