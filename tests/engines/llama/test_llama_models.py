"""Whole models in llama.cpp, with the back end and without."""

import contextlib

import numpy as np
import pytest
import tiny_gguf

from bench.suites.engines.llama_driver import Context, Token, converted, pagedkv_loaded

THREADS = {"n_threads": 2, "n_threads_batch": 2}


def run(script, *arguments, **options):
    with contextlib.closing(Context(*arguments, **THREADS, **options)) as context:
        return script(context)


def serve_requests(context):
    """Three sequences that share a prompt, decode side by side, leave holes and fill them."""
    rng, lengths, logits = np.random.default_rng(0), [0, 0, 0], []

    def step(counts):
        tokens = []
        for sequence, count in counts.items():
            for id in rng.integers(tiny_gguf.VOCABULARY, size=count):
                tokens.append(Token(id, lengths[sequence], sequence))
                lengths[sequence] += 1
        logits.append(context.decode(tokens, len(tokens)).copy())

    step({0: 150})
    for copy in 1, 2:
        context.llama.kv_cache_seq_cp(0, copy, -1, -1)
        lengths[copy] = lengths[0]
    for _ in range(40):
        step({0: 1, 1: 1, 2: 1})
    context.llama.kv_cache_seq_rm(1, -1, -1)
    lengths[1] = 0
    step({0: 300, 2: 1})
    step({0: 4, 1: 200, 2: 4})
    for _ in range(5):
        step({0: 1, 2: 1})
    return np.concatenate(logits)


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
@pytest.mark.parametrize("kind", ["streams", "unified", "unified without kv_rows"])
@pytest.mark.parametrize("architecture", ["gemma2", "gpt-oss"])
def test_windows_softcap_and_sinks(tmp_path, capsys, monkeypatch, architecture, kind, cache):
    model = tiny_gguf.write(tmp_path / "tiny.gguf", architecture)
    if kind == "unified without kv_rows":
        monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
    # Room for more sequences makes the shared ring of a window large enough, and it still wraps.
    options = {"n_ctx": 4096, "n_seq_max": 8, "n_ubatch": 64, "swa_full": False}
    options["kv_unified"] = kind != "streams"
    expected = run(serve_requests, model, "off", "f32", **options)
    stock = run(serve_requests, model, "on", cache, **options)
    assert "pagedkv: " not in capsys.readouterr().err
    with pagedkv_loaded():
        ours = run(serve_requests, model, "auto", cache, **options)

    log = capsys.readouterr().err
    assert log.count("pagedkv: active") == 1 and "in layers 0-3," in log
    assert "ggml computes" not in log and "set to disabled" not in log
    assert ("over K/V rows enabled" in log) == (kind == "unified")
    # Both round the cache alike. One wrong key of a window would be off by far more.
    assert np.abs(ours - expected).max() < 2 * np.abs(stock - expected).max()


def test_the_log_says_when_flash_attention_is_off(tmp_path, capsys):
    model = tiny_gguf.write(tmp_path / "tiny.gguf", "gemma2")
    with pagedkv_loaded():
        run(lambda context: context.decode([Token(1, 0, 0)], 1), model, "off", "f16", n_ctx=256)
    log = capsys.readouterr().err
    assert log.count("as with -fa off") == 1 and "pagedkv: active" not in log


def test_a_cache_that_is_declined_keeps_ggml_s_flash_attention(tmp_path, capsys):
    model = tiny_gguf.write(tmp_path / "tiny.gguf", "gemma2")
    arguments, options = (model, "auto", "q4_0"), {"n_ctx": 1536, "n_seq_max": 3}
    stock = run(serve_requests, *arguments, **options)
    with pagedkv_loaded():
        np.testing.assert_array_equal(run(serve_requests, *arguments, **options), stock)
    log = capsys.readouterr().err
    assert log.count("because its cache is q4_0") == 1 and "pagedkv: active" not in log


def read_text(context):
    """Log probabilities at the end of a prompt, and while decoding after it."""
    tokens = [Token(id, position) for position, id in enumerate(context.text(1024))]
    logits = [context.decode(tokens[:896], 384).copy()]
    logits += [context.decode([token]).copy() for token in tokens[896:]]
    logits = np.concatenate(logits).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


# With Q8_0 weights, ggml's rounding of activations makes nearly all of the divergence. With float16
# weights it is 20,000 times smaller, so that a slight error of attention would show.
@pytest.mark.parametrize(("weights", "caches"), [("q8_0", ["f16"]), ("f16", ["f16", "q8_0"])])
def test_smollm2_is_as_near_to_plain_attention_as_stock_flash_attention(capsys, weights, caches):
    model = converted("HuggingFaceTB/SmolLM2-135M-Instruct", weights)
    plain = run(read_text, model, "off", n_ctx=1024)

    def divergences(cache):
        return (np.exp(plain) * (plain - run(read_text, model, "on", cache, n_ctx=1024))).sum(1)

    for cache in caches:
        stock = divergences(cache)
        with pagedkv_loaded():
            excess = divergences(cache) - stock
        assert "in layers 0-29," in capsys.readouterr().err
        # Both are rounding noise, so which mean is smaller depends on the CPU. An error of ours
        # would widen the spread too, which the second bound keeps from hiding it.
        assert excess.mean() <= min(3 * excess.std() / len(excess) ** 0.5, 0.25 * stock.mean())
