"""`handle.check`: what the formats cost on a text."""

import numpy as np
import pytest
import torch
from tiny_models import CHECKED, assert_same, enabled, generate, prompt, stock

from pagedkv import InvalidArgument


@pytest.mark.parametrize("kind", CHECKED)
@torch.no_grad()
def test_it_gives_the_divergence_and_agreement_of_plain_calls(kind):
    model, handle = enabled(stock(kind), format="int4", calibrate=False)
    ids = torch.cat([prompt(70), prompt(70, seed=1)])
    p, q = (each(ids).logits.double().softmax(-1) for each in (stock(kind), model))
    loss = handle.check(ids)
    assert loss.kl == pytest.approx(float((p * (p / q).log()).sum(-1).mean()), rel=0.02)
    assert loss.agreement == pytest.approx(
        float((p.argmax(-1) == q.argmax(-1)).float().mean()), abs=0.01
    )
    assert loss.kl > 1e-4


@pytest.mark.parametrize("options", [{}, {"keep_hidden": True}, {"window": 32}])
def test_a_lossless_cache_loses_nothing_and_is_left_as_it_was(options):
    model, handle = enabled(stock("llama"), **options)
    first = generate(model, prompt(20))
    before = handle.cache.stats()
    model.train()
    loss = handle.check(prompt(1100)[0].tolist())
    assert (loss.kl, loss.agreement) == (0, 1)
    assert model.training and handle.cache.stats() == before
    assert_same(generate(model.eval(), prompt(20)), first)
    assert handle.cache.stats().hit_tokens == 19


def test_bad_ids_and_a_disabled_handle_are_refused():
    _, handle = enabled(stock("llama"), format="int8")
    for bad in ("text", [], [1.5], [[1], [2, 3]], [[[1]]], None, {"input_ids": [1]}):
        with pytest.raises(InvalidArgument, match="pass token ids"):
            handle.check(bad)
    for bad in (-1, 96):
        with pytest.raises(InvalidArgument, match=f"holds {bad}; each must be from 0 to 95"):
            handle.check([1, bad])
    assert handle.check(np.array([5, 6, 7], np.uint16)) == handle.check([5, 6, 7])
    with pytest.raises(InvalidArgument, match="4097 tokens, but the model has positions for 4096"):
        enabled(stock("gpt2"))[1].check(prompt(4097))
    handle.disable()
    with pytest.raises(InvalidArgument, match="disabled"):
        handle.check([1, 2])
