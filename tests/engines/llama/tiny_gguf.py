"""Random models of four layers, of which every other one has a window."""

import gguf
import numpy as np

VOCABULARY, WIDTH, WINDOW, LAYERS, EXPERTS = 96, 128, 48, 4, 2

_ATTENTION = {
    "attn_norm.weight": (WIDTH,),
    "attn_q.weight": (WIDTH, WIDTH),
    "attn_k.weight": (WIDTH // 2, WIDTH),
    "attn_v.weight": (WIDTH // 2, WIDTH),
    "attn_output.weight": (WIDTH, WIDTH),
    "post_attention_norm.weight": (WIDTH,),
}
_PARTS = "gate", "up", "down"
_LAYER = {
    # It caps scores.
    "gemma2": {f"ffn_{part}.weight": (WIDTH, WIDTH) for part in _PARTS}
    | {"ffn_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)},
    # It has sinks.
    "gpt-oss": {f"ffn_{part}_exps.weight": (EXPERTS, WIDTH, WIDTH) for part in _PARTS}
    | {f"ffn_{part}_exps.bias": (EXPERTS, WIDTH) for part in _PARTS}
    | {"ffn_gate_inp.weight": (EXPERTS, WIDTH), "ffn_gate_inp.bias": (EXPERTS,)}
    | {"attn_output.bias": (WIDTH,), "attn_sinks.weight": (4,)},
}


def write(path, architecture):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_sliding_window(WINDOW)
    shapes = {"token_embd.weight": (VOCABULARY, WIDTH), "output_norm.weight": (WIDTH,)}
    if architecture == "gemma2":
        writer.add_attn_logit_softcapping(2.0)
    else:
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(EXPERTS)  # So that rounding cannot choose other experts.
        writer.add_expert_feed_forward_length(WIDTH)
        shapes["output.weight"] = VOCABULARY, WIDTH
    for layer in range(LAYERS):
        parts = _ATTENTION | _LAYER[architecture]
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in parts.items()}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        mean = 3 if "sinks" in name else 1 if "norm" in name else 0
        writer.add_tensor(name, rng.normal(mean, WIDTH**-0.5, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
