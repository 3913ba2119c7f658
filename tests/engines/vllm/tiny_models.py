"""Random models, each with one feature of attention."""

import torch
import transformers as hf

VOCABULARY = 256
WINDOW = 40  # It ends inside a block.

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # With the usual 0.02, attention is nearly an even mean.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DECODER = _SIZES | {"num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": False}
_TIED = _DECODER | {"tie_word_embeddings": True}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}


def _plain():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER))


def _draft():
    """Near enough to the plain model for some of its tokens to be accepted."""
    model = _plain()
    model.lm_head.weight.data += 0.03 * torch.randn_like(model.lm_head.weight)
    return model


def _with_sinks():
    model = hf.GraniteSWAForCausalLM(hf.GraniteSWAConfig(**_DECODER, **_MIXED))
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.self_attn.sinks, mean=4)
    return model


def _with_key_offsets():
    model = hf.Qwen2ForCausalLM(hf.Qwen2Config(**_DECODER, rope_theta=1e6))
    model.model.layers[1].self_attn.k_proj.bias.data[15::16] = 500
    return model


def _with_shared_kv():
    layers = {"num_hidden_layers": 4, "layer_types": 2 * _MIXED["layer_types"]}
    config = hf.Gemma4TextConfig(
        **_TIED | _MIXED | layers,
        num_kv_shared_layers=2,
        global_head_dim=64,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=32,
    )
    return hf.Gemma4ForCausalLM(config)


_MODELS = {
    "plain": _plain,
    "draft": _draft,
    "windows": lambda: hf.MistralForCausalLM(hf.MistralConfig(**_DECODER, sliding_window=WINDOW)),
    "softcap": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(**_TIED, **_MIXED, attn_logit_softcapping=1.0, query_pre_attn_scalar=16)
    ),
    "offsets": _with_key_offsets,
    "sinks": _with_sinks,
    "alibi": lambda: hf.BloomForCausalLM(hf.BloomConfig(**_SIZES)),
    "chunks": lambda: hf.Llama4ForCausalLM(
        hf.Llama4TextConfig(
            **_DECODER,
            intermediate_size_mlp=128,
            attention_chunk_size=64,
            no_rope_layers=[1, 0],
            interleave_moe_layer_step=0,
            moe_layers=[],
        )
    ),
    "shared_kv": _with_shared_kv,
    "hybrid": lambda: hf.Lfm2ForCausalLM(
        hf.Lfm2Config(**_TIED, layer_types=["conv", "full_attention"], conv_dim=128, block_dim=128)
    ),
    "encoder": lambda: hf.ModernBertModel(
        hf.ModernBertConfig(**_SIZES, local_attention=WINDOW, cls_token_id=1, sep_token_id=2)
    ),
}


def save(name, folder):
    torch.manual_seed(0)
    _MODELS[name]().save_pretrained(folder)
    return str(folder)
