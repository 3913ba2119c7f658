"""Accelerate, which wraps a model's `forward` for mixed precision and unwraps it again."""

import copy

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from tiny_models import assert_generates_like, computed, enabled, prompt, stock


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)  # A process has only one.
    yield Accelerator(mixed_precision="bf16", cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.filterwarnings("error:pagedkv")
@torch.no_grad()
def test_a_prepared_model_is_served_and_its_copy_has_its_own_weights(accelerator):
    model = accelerator.prepare(enabled(stock("llama"))[0])
    assert [computed(model, prompt(20)) for _ in range(2)] == [20, 1]
    twin = copy.deepcopy(model)
    twin.lm_head.weight.zero_()
    assert not twin(prompt(9)).logits.any()
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert [computed(model, prompt(20)) for _ in range(2)] == [20, 1]
    assert_generates_like(model, stock("llama"), prompt(20))
