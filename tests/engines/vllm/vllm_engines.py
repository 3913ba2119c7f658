"""Starts vLLM in this process, with the plug-in or without, and sees which kernel runs."""

import collections
import contextlib
import gc
import logging
import random
from dataclasses import dataclass

import numpy as np
import pytest
import transformers
import vllm
from kernel_calls import count_kernel_calls
from tiny_models import VOCABULARY
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models.registry import _LazyRegisteredModel
from vllm.v1.attention import selector
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import _pagedkv_vllm

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "block_size": 32,
    "max_num_batched_tokens": 72,  # Prompts come in chunks, which end inside blocks.
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 8 << 20,
}


@contextlib.contextmanager
def plugin(on=True):
    """Gives the lines that the plug-in logs. Afterwards vLLM is as it was."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger(_pagedkv_vllm.LOGGER)
    logger.addHandler(handler)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PAGEDKV_VLLM", str(int(on)))
            _pagedkv_vllm.register()
        yield lines
    finally:
        logger.removeHandler(handler)
        AttentionBackendEnum.CPU_ATTN.clear_override()
        selector._cached_get_attn_backend.cache_clear()


@dataclass
class Engine:
    llm: vllm.LLM
    log: list
    calls: collections.Counter  # Of the kernels of "pagedkv" and of "vllm".

    def generate(self, prompts, tokens=12):
        options = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
        return self.llm.generate(prompts, options, use_tqdm=False)

    def metric(self, name):
        return sum(metric.value for metric in self.llm.get_metrics() if metric.name == name)


def load_architecture(model):
    """vLLM would inspect each new architecture in a new process, which takes ten seconds."""
    for name in transformers.AutoConfig.from_pretrained(model).architectures:
        if isinstance(entry := vllm.ModelRegistry.models.get(name), _LazyRegisteredModel):
            vllm.ModelRegistry.register_model(name, entry.load_model_cls())


@contextlib.contextmanager
def engine(model, *, on=True, **options):
    """Only one may run at a time."""
    defaults = {"dtype": "float32", "enforce_eager": True, "disable_log_stats": False}
    load_architecture(model)
    with plugin(on) as log, pytest.MonkeyPatch.context() as patch:
        calls = count_kernel_calls(patch)
        # vLLM collects garbage five times for each engine, which takes longer than the rest.
        patch.setattr(gc, "collect", lambda *_: 0)
        try:
            llm = vllm.LLM(model, **defaults | options)
        except Exception:
            cleanup_dist_env_and_memory()
            raise
        try:
            yield Engine(llm, log, calls)
        finally:
            llm.llm_engine.engine_core.shutdown()


def on_both(model, work, **options):
    """What `work(engine)` returns on pagedkv and on stock vLLM, each running only its kernel."""
    with engine(model, on=False, **options) as stock:
        theirs = work(stock)
    with engine(model, **options) as ours:
        mine = work(ours)
    assert stock.log == []
    assert len(ours.log) == 1
    assert set(stock.calls) == {"vllm"}
    assert ours.calls == {"pagedkv": stock.calls["vllm"]}
    return mine, theirs


def random_prompts(*lengths):
    draw = random.Random(0)
    return [{"prompt_token_ids": draw.choices(range(3, VOCABULARY), k=n)} for n in lengths]


def tokens(results):
    return [list(result.outputs[0].token_ids) for result in results]


def logprobs(results):
    outputs = [result.outputs[0] for result in results]
    steps = [pair for o in outputs for pair in zip(o.token_ids, o.logprobs, strict=True)]
    return np.array([choices[token].logprob for token, choices in steps])


def assert_same(ours, theirs):
    """Tokens alone would miss a small error, such as one key too many in a window."""
    assert tokens(ours) == tokens(theirs)
    np.testing.assert_allclose(logprobs(ours), logprobs(theirs), rtol=0, atol=1e-3)
