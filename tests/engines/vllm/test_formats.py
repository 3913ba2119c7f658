"""Caches of eight bits, which stock vLLM has on few CPUs, in a whole engine."""

import numpy as np
from vllm_engines import SMOLLM, TINY, engine, logprobs, random_prompts, tokens


def test_int8_holds_more_and_costs_a_trained_model_little():
    options = {"max_model_len": 512, "kv_cache_memory_bytes": 64 << 20}
    prompts = ["One, two, three, four, five,", "Monday, Tuesday, Wednesday,"]
    results, blocks = {}, {}
    for dtype in ("auto", "int8_per_token_head"):
        with engine(SMOLLM, on=dtype != "auto", kv_cache_dtype=dtype, **options) as running:
            results[dtype] = running.generate(prompts, 6)
            blocks[dtype] = running.llm.llm_engine.vllm_config.cache_config.num_gpu_blocks
    assert set(running.calls) == {"pagedkv"}
    (line,) = running.log
    assert "(int8)" in line
    # Each of 30 layers has keys and values for 3 heads: 64 codes, a scale and a zero.
    assert blocks["int8_per_token_head"] == (64 << 20) // (128 * 30 * 2 * 3 * (64 + 8))
    ours, exact = results["int8_per_token_head"], results["auto"]
    assert tokens(ours) == tokens(exact)
    assert 0 < np.abs(logprobs(ours) - logprobs(exact)).max() < 0.1


def test_int8_beside_float_layers_whose_blocks_have_another_size(tiny):
    """vLLM pads the smaller blocks. What is stored must not depend on where a block lies."""
    options = TINY | {"kv_cache_dtype": "int8_per_token_head", "kv_cache_dtype_skip_layers": ["0"]}
    results = []
    for uniform in (False, True):
        with engine(tiny("sinks"), **options, disable_hybrid_kv_cache_manager=uniform) as ours:
            results.append(ours.generate(random_prompts(150, 1, 61)))
        assert "(float32)" in ours.log[0]
        assert "(int8)" in ours.log[0]
    assert tokens(results[0]) == tokens(results[1])
    np.testing.assert_allclose(*map(logprobs, results), rtol=0, atol=1e-3)


def test_int8_warns_of_the_layers_whose_keys_have_huge_offsets_and_its_remedy_works(tiny):
    def run(**options):
        with engine(tiny("offsets"), **TINY, **options) as running:
            results = [running.generate(random_prompts(length), 4) for length in (6, 150, 60)]
        return logprobs(results[1]), running.log[1:]

    exact, _ = run()
    coarse, (warning,) = run(kv_cache_dtype="int8_per_token_head")
    assert "int8 cache is too coarse" in warning
    assert "Add 1 to --kv-cache-dtype-skip-layers" in warning
    mended, log = run(kv_cache_dtype="int8_per_token_head", kv_cache_dtype_skip_layers=["1"])
    assert log == []
    assert np.abs(mended - exact).max() < 0.05 < np.abs(coarse - exact).max()
