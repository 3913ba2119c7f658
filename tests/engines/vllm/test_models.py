"""Each kind of attention gives what stock vLLM gives, in float32."""

import numpy as np
import pytest
from vllm.config import PoolerConfig
from vllm_engines import SMOLLM, TINY, assert_same, on_both, random_prompts


def generate(engine):
    return engine.generate(random_prompts(150, 1, 61, 33))


def test_a_trained_model():
    story = "The lighthouse keeper counted the ships that passed, and wrote each in a book. " * 12
    prompts = [f"{story}One morning,", "The capital of France is", "def fibonacci(n):"]
    options = {"max_model_len": 512, "kv_cache_memory_bytes": 64 << 20}
    assert_same(*on_both(SMOLLM, lambda engine: engine.generate(prompts, 16), **options))


@pytest.mark.parametrize("name", ["windows", "softcap", "sinks", "alibi", "chunks", "shared_kv"])
def test_decoders(tiny, name):
    assert_same(*on_both(tiny(name), generate, **TINY))


def test_windowed_and_full_layers_on_the_same_blocks(tiny):
    assert_same(*on_both(tiny("softcap"), generate, **TINY, disable_hybrid_kv_cache_manager=True))


def test_shared_layers_that_skip_the_prompt(tiny):
    assert_same(*on_both(tiny("shared_kv"), generate, **TINY, kv_sharing_fast_prefill=True))


def test_blocks_that_also_hold_recurrent_states(tiny):
    assert_same(*on_both(tiny("hybrid"), generate, **TINY))


def test_an_encoder_with_windowed_and_full_layers(tiny):
    def embed(engine):
        prompts = random_prompts(150, 1, 61, 33)
        results = engine.llm.encode(prompts, pooling_task="token_embed", use_tqdm=False)
        return np.concatenate([result.outputs.data for result in results])

    options = {"runner": "pooling", "tokenizer": SMOLLM, "kv_cache_memory_bytes": 8 << 20}
    options["pooler_config"] = PoolerConfig(task="token_embed")
    np.testing.assert_allclose(*on_both(tiny("encoder"), embed, **options), rtol=0, atol=1e-4)


def test_cross_attention():
    def transcribe(engine):
        time = np.arange(16000, dtype=np.float32) / 16000
        prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
        sounds = [np.sin(2000 * time * time), np.sin(900 * time) * np.sin(20 * time)]
        prompts = [{"prompt": prompt, "multi_modal_data": {"audio": (s, 16000)}} for s in sounds]
        return engine.generate(prompts, 6)

    options = {
        "max_model_len": 64,
        "max_num_batched_tokens": 4096,
        "kv_cache_memory_bytes": 96 << 20,
    }
    assert_same(*on_both("openai/whisper-tiny", transcribe, **options))
