"""Whatever vLLM's scheduler does with the blocks, the results are those of stock vLLM."""

import vllm
from vllm_engines import TINY, Engine, assert_same, engine, on_both, random_prompts


def test_prefix_hits_and_preemption(tiny):
    def work(engine):
        prefix, *tails = (each["prompt_token_ids"] for each in random_prompts(70, 5, 9, 2, 14))
        prompts = [{"prompt_token_ids": prefix + tail} for tail in tails]
        results = engine.generate(prompts[:1]) + engine.generate(prompts, 70)
        assert [result.num_cached_tokens for result in results] == [0, 64, 64, 64, 64]
        assert engine.metric("vllm:num_preemptions") > 0
        return results

    assert_same(*on_both(tiny("plain"), work, **TINY, num_gpu_blocks_override=10))


def test_speculative_decoding(tiny):
    def work(engine):
        results = engine.generate(random_prompts(20, 90), 40)
        accepted = engine.metric("vllm:spec_decode_num_accepted_tokens")
        assert 0 < accepted < engine.metric("vllm:spec_decode_num_draft_tokens")
        return results, accepted

    draft = {"method": "draft_model", "model": tiny("draft"), "num_speculative_tokens": 3}
    ours, theirs = on_both(tiny("plain"), work, **TINY, speculative_config=draft)
    assert_same(ours[0], theirs[0])
    assert ours[1] == theirs[1]  # Only this would show wrong attention in the draft model.


def test_the_spawned_worker_with_a_compiled_model(tiny, monkeypatch, capfd, tmp_path):
    """As users run it. The new processes find the plug-in through its entry point."""
    prompts = random_prompts(150, 1, 61)
    with engine(tiny("plain"), on=False, **TINY) as stock:
        expected = stock.generate(prompts)
    monkeypatch.setenv("PAGEDKV_VLLM", "1")
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # Dynamo without Inductor, which takes a minute.
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    counting = "kernel_calls.CountingWorker"
    llm = vllm.LLM(tiny("plain"), **TINY, dtype="float32", worker_extension_cls=counting)
    try:
        assert llm.llm_engine.vllm_config.compilation_config.mode.name == "DYNAMO_TRACE_ONCE"
        llm.collective_rpc("start_counting")
        assert_same(Engine(llm, [], {}).generate(prompts), expected)
        assert llm.collective_rpc("counted") == [{"pagedkv": stock.calls["vllm"]}]
    finally:
        llm.llm_engine.engine_core.shutdown()
    log = "".join(capfd.readouterr())
    assert (
        log.count("is active for 2 of 2 layers: model.layers.{0-1}.self_attn.attn (float32)") == 1
    )
