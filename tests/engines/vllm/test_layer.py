"""One of vLLM's layers against plain attention, for what no small model or this CPU shows."""

import itertools

import pytest
import torch
from kernel_calls import count_kernel_calls
from vllm.config import CacheConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import EncoderOnlyAttentionSpec
from vllm_engines import load_architecture, plugin

HEADS, KV_HEADS, DIM, BLOCK = 4, 2, 32, 32
LENGTHS = [70, 1, 45]
TABLES = torch.tensor([[5, 2, 7], [1, 0, 0], [6, 3, 0]], dtype=torch.int32)
SLOPES = [0.5, 0.25, 0.1, 0.01]


@pytest.fixture
def config(tiny, monkeypatch):
    load_architecture(tiny("plain"))
    model = ModelConfig(tiny("plain"), dtype="float32", skip_tokenizer_init=True)
    config = VllmConfig(model_config=model, cache_config=CacheConfig(block_size=BLOCK))
    calls = count_kernel_calls(monkeypatch)
    with plugin(), set_current_vllm_config(config):
        yield config
    assert set(calls) == {"pagedkv"}


def make_layer(config, name="layers.0.attn", **options):
    cache = config.cache_config
    return Attention(HEADS, DIM, DIM**-0.5, KV_HEADS, cache_config=cache, prefix=name, **options)


def random_tokens(value_dim=DIM):
    torch.manual_seed(0)
    shapes = (HEADS, DIM), (KV_HEADS, DIM), (KV_HEADS, value_dim)
    return [torch.randn(sum(LENGTHS), *shape) for shape in shapes]


def attend(config, layer, q, k, v, *, causal=True, new=LENGTHS, writer=None):
    """Writes every token, then attends for the last `new` of each request."""
    if layer.attn_type == AttentionType.ENCODER_ONLY:
        shape = {"num_kv_heads": KV_HEADS, "head_size": DIM, "dtype": torch.float32}
        spec = EncoderOnlyAttentionSpec(block_size=BLOCK, **shape)
    else:
        spec = layer.attn_backend.customize_spec(layer.get_kv_cache_spec(config))
    builder = layer.attn_backend.get_builder_cls()(spec, [layer.layer_name], config, "cpu")
    # The blocks are padded, and start as NaN in every format.
    memory = torch.full((8, spec.page_size_bytes + 64), 255, dtype=torch.uint8)
    cache = memory[:, :-64].unflatten(1, (KV_HEADS, BLOCK, -1)).view(spec.dtype)
    slots = (TABLES[:, :, None] * BLOCK + torch.arange(BLOCK)).flatten(1)
    slots = torch.cat([row[:length] for row, length in zip(slots, LENGTHS, strict=True)])
    starts = torch.tensor([0, *itertools.accumulate(new)], dtype=torch.int32)
    step = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=torch.tensor(LENGTHS, dtype=torch.int32),
        num_reqs=len(LENGTHS),
        num_actual_tokens=sum(new),
        max_query_len=max(new),
        max_seq_len=max(LENGTHS),
        block_table_tensor=TABLES,
        slot_mapping=slots,
        causal=causal,
    )
    writer = writer or layer
    writer.impl.do_kv_cache_update(writer, k, v, cache, slots)
    q = torch.cat([rows[-count:] for rows, count in zip(q.split(LENGTHS), new, strict=True)])
    out = torch.empty(len(q), HEADS, v.shape[2])
    layer.impl.forward(layer, q, k, v, cache, builder.build(0, step), out)
    assert (memory[:, -64:] == 255).all()
    return out


def reference(q, k, v, *, causal=(True,) * 3, new=LENGTHS, window=None, slopes=(0,) * HEADS):
    outs = []
    requests = zip(*(each.split(LENGTHS) for each in (q, k, v)), causal, new, strict=True)
    for queries, keys, values, is_causal, count in requests:
        keys, values = (each.repeat_interleave(HEADS // KV_HEADS, 1) for each in (keys, values))
        behind = torch.arange(len(keys))[:, None] - torch.arange(len(keys))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * DIM**-0.5
        scores -= torch.tensor(slopes)[:, None, None] * behind.abs()
        hidden = (behind.abs() >= (window or len(keys))) | ((behind < 0) & is_causal)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outs.append(torch.einsum("hqk,khd->qhd", weights, values)[-count:])
    return torch.cat(outs)


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("window", [None, 10])
@pytest.mark.parametrize("causal", [False, (False, True, True), (True, False, False)])
def test_steps_that_are_not_causal(config, causal, window):
    layer, tokens, new = (
        make_layer(config, per_layer_sliding_window=window),
        random_tokens(),
        [20, 1, 45],
    )
    out = attend(config, layer, *tokens, causal=causal and torch.tensor(causal), new=new)
    assert_close(out, reference(*tokens, causal=causal or (False,) * 3, new=new, window=window))


def test_an_encoder_with_alibi(config):
    layer = make_layer(config, attn_type=AttentionType.ENCODER_ONLY, alibi_slopes=SLOPES)
    tokens = random_tokens()
    expected = reference(*tokens, causal=(False,) * 3, slopes=SLOPES)
    assert_close(attend(config, layer, *tokens, causal=False), expected)


def test_values_of_another_size(config):
    tokens = random_tokens(value_dim=48)
    assert_close(attend(config, make_layer(config, head_size_v=48), *tokens), reference(*tokens))


@pytest.mark.parametrize(
    ("name", "dtype", "scales"),
    [
        ("float16", torch.float16, (1, 1)),
        ("bfloat16", torch.bfloat16, (1, 1)),
        ("fp8", torch.float8_e4m3fn, (0.3, 0.07)),
        ("fp8_e5m2", torch.float8_e5m2, (0.3, 0.07)),
    ],
)
def test_float_caches_round_with_the_scales_of_the_layer_that_writes(config, name, dtype, scales):
    config.cache_config.cache_dtype = name
    writer = make_layer(config)
    reader = make_layer(config, "layers.1.attn", kv_sharing_target_layer_name=writer.layer_name)
    writer._k_scale_float, writer._v_scale_float = scales
    q, *kv = random_tokens()
    stored = [(x / scale).to(dtype).float() * scale for x, scale in zip(kv, scales, strict=True)]
    assert_close(attend(config, reader, q, *kv, writer=writer), reference(q, *stored))


@pytest.mark.parametrize("bits", [8, 4])
def test_integer_caches(config, bits):
    config.cache_config.cache_dtype = f"int{bits}_per_token_head"
    tokens = random_tokens()
    error = attend(config, make_layer(config), *tokens) - reference(*tokens)
    step = 4 / (2**bits - 1)  # A row of 32 normal numbers spans about 4.
    assert step / 50 < error.square().mean().sqrt() < step / 3
