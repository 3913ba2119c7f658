"""A Qwen2 model whose key bias, like that of the released ones, is huge in a few channels."""

import pytest
import torch
from tiny_models import build, enabled, prompt


@pytest.fixture(scope="module")
def reference():
    model = build("qwen2", hidden_size=256, initializer_range=0.06, rope_theta=1e6)
    for layer in model.model.layers:
        # They sit where RoPE turns slowest, so that they add almost the same to every score.
        bias = layer.self_attn.k_proj.bias.data.view(2, 64)
        bias[:, 31], bias[:, 63] = 500, -300
    return model


@torch.no_grad()
def divergence(reference, **storage):
    """The mean KL divergence of the next token, in nats."""
    exact = reference(prompt(64)).logits.log_softmax(-1)
    logits = enabled(reference, **storage)[0](prompt(64)).logits
    assert logits.isfinite().all()
    return float((exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean())


def test_the_advised_formats_keep_the_next_token_and_the_others_stay_finite(reference):
    advised = divergence(reference, format="float16", value_format="int8")
    int8 = divergence(reference, format="int8")
    with pytest.warns(UserWarning, match="layer 0 has a key .* float8_e4m3 holds at most 448"):
        divergence(reference, format="float8_e4m3")
    others = [divergence(reference, format=f) for f in ("float8_e5m2", "int4")]
    assert advised < 1e-3
    assert int8 < 0.05
    assert int8 < others[-1] / 10
