"""Tiny random models, and a comparison with their own eager attention."""

import copy
import functools
import re
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import tokenizers
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from pagedkv.transformers import enable

VOCABULARY = 96
WINDOW = 16
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.25,  # Large, so that attention is sharp and every key matters.
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
CHECKED = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "phi3": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": MIXED | {"head_dim": 8, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 5},
    "gemma3_text": MIXED | {"head_dim": 16, "query_pre_attn_scalar": 12},
    "gpt_oss": MIXED | {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 24,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 12,
        "v_head_dim": 10,
        "first_k_dense_replace": 2,
    },
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 6,
    },
}
HYBRIDS = ["lfm2", "qwen3_5_text"]


def needs_transformers(minor, reason):
    if int(transformers.__version__.split(".")[1]) < minor:
        pytest.skip(f"before Transformers 5.{minor}, {reason}")


def from_config(config, auto=AutoModelForCausalLM, seed=0):
    torch.manual_seed(seed)
    model = auto.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # Decay slowly, so that the recurrent state matters.
            parameter.data.fill_(-3.0)
    return model


def build(kind, seed=0, **overrides):
    settings = COMMON | CHECKED.get(kind, {}) | overrides
    return from_config(AutoConfig.for_model(kind, **settings), seed=seed)


@functools.cache
def stock(kind, seed=0):
    """Shared between tests, so never changed."""
    return build(kind, seed)


def enabled(reference, **options):
    """An enabled copy of `reference`, and its handle."""
    model = copy.deepcopy(reference)
    return model, enable(model, **{"memory": "64MiB", "page_size": 4} | options)


def prompt(length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY, (1, length), generator=generator)


def left_padded(prompts):
    width = max(p.shape[1] for p in prompts)
    ids = torch.cat([torch.nn.functional.pad(p, (width - p.shape[1], 0)) for p in prompts])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def generate(model, input_ids=None, **options):
    torch.manual_seed(1)
    if input_ids is not None:
        options = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)} | options
    defaults = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**defaults | options)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def assert_same(actual, expected):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))


def assert_generates_like(model, reference, input_ids=None, **options):
    assert_same(generate(model, input_ids, **options), generate(reference, input_ids, **options))


@contextmanager
def counting_tokens(model):
    """Yields a list that receives the number of tokens in each pass of the decoder."""
    counts = []
    final_norm = [m for m in model.get_decoder().children() if "Norm" in type(m).__name__][-1]
    normalise = final_norm.forward

    def count(x):
        counts.append(x[..., 0].numel())
        return normalise(x)

    with patch.object(final_norm, "forward", count):  # A new hook would start with no prefixes.
        yield counts


@contextmanager
def warning_once(pattern):
    """Expects one warning from pagedkv, and no second."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(warning.message) for warning in caught if "pagedkv" in str(warning.message)]
    assert len(messages) == 1 and re.search(pattern, messages[0]), messages


def computed(model, input_ids=None, **options):
    """The tokens that go through the model for the prompt alone."""
    with counting_tokens(model) as passes:
        generate(model, input_ids, max_new_tokens=1, **options)
    return sum(passes)


def word_tokenizer(words):
    """Its ids are the places of these words, which are separated by spaces."""
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, words[0])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=words[0])
