"""A trained model. It is downloaded once. Outside CI, the test is skipped if that fails."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pagedkv.transformers import enable

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The ferry leaves at nine and the crossing takes seventy minutes. The lighthouse is 42 metres "
    "tall and painted with three red bands. Drinking water comes from rain, which is stored in a "
    "stone cistern under the village square."
)


def test_greedy_tokens_equal_stock_transformers_with_float32_storage():
    try:
        model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{NAME} is not available: {error}")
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
