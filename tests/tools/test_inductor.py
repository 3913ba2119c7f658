"""torch.compile with its default compiler."""

import pytest
import torch
from tiny_models import assert_generates_like, build, prompt

from pagedkv.transformers import enable


@pytest.mark.filterwarnings("error:pagedkv")
@pytest.mark.parametrize("enabled_first", [True, False])
def test_a_compiled_forward_gives_stocks_tokens_and_reuses_prefixes(enabled_first):
    torch.compiler.reset()
    model, reference = (build("llama", num_hidden_layers=1) for _ in range(2))
    handle = enable(model) if enabled_first else None
    model.forward = torch.compile(model.forward)
    handle = handle or enable(model)
    for _ in ("cold", "warm"):
        assert_generates_like(model, reference, prompt(12), max_new_tokens=4)
    assert handle.cache.stats().hit_tokens == 11
