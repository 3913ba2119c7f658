"""One vLLM engine in a worker's process, stepped by hand so that each step can be timed."""

import importlib.metadata
import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.case import Array

_CORES = os.sched_getaffinity(0)
_KEPT_LOGITS = 2048
_CACHED_TOKENS = 12288  # The longest prompt, and a block or two for each request that shares it.
_ENVIRONMENT = {
    # No usage reports, and no socket beyond loopback.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # The whole engine must stop with this process when it is another side's turn.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


class _Engine:
    def __init__(self, model: str, dtype: str, compiled: bool, longest: int) -> None:
        import transformers
        import vllm

        config = transformers.AutoConfig.from_pretrained(model)
        head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        token_bytes = 2 * 4 * config.num_hidden_layers * config.num_key_value_heads * head_dim
        llm = vllm.LLM(
            model,
            dtype=dtype,
            enforce_eager=not compiled,
            max_model_len=longest,
            kv_cache_memory_bytes=_CACHED_TOKENS * token_bytes,
            skip_tokenizer_init=True,
            use_tqdm_on_load=False,
        )
        self.engine = llm.llm_engine
        self.runner = self.engine.model_executor.driver_worker.model_runner
        self._options = vllm.SamplingParams
        low, high = config.vocab_size // 8, config.vocab_size // 2  # No special tokens.
        self._text = np.random.default_rng(0).integers(low, high, 2 * longest).tolist()
        self._running: list[str] = []
        self._submitted = 0
        self._in_attention = 0.0
        self._watch()

    def impls(self) -> list[Any]:
        layers = self.runner.compilation_config.static_forward_context.values()
        return [layer.impl for layer in layers if hasattr(layer, "impl")]

    def _timed(self, work: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = work(*arguments, **options)
            self._in_attention += time.perf_counter() - start
            return result

        return timed

    def _watch(self) -> None:
        """Attention is what the back end does: planning, writing and attending."""
        for impl in self.impls():
            impl.forward = self._timed(impl.forward)
            impl.do_kv_cache_update = self._timed(impl.do_kv_cache_update)
        for group in (group for groups in self.runner.attn_groups for group in groups):
            builder = group.get_metadata_builder()
            builder.build = self._timed(builder.build)
        compute_logits = self.runner.model.compute_logits

        def keep_logits(*arguments: Any) -> Any:
            self._logits = compute_logits(*arguments)
            return self._logits

        self.runner.model.compute_logits = keep_logits

    def logits(self) -> Array:
        kept = self._logits[:, :_KEPT_LOGITS].float()
        return np.asarray(kept - kept.mean(-1, keepdim=True))

    def _submit(self, prompts: list[list[int]], new_tokens: int) -> None:
        """Takes the place of whatever requests are running."""
        self.engine.abort_request(self._running)
        options = self._options(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        self._running = [str(self._submitted + index) for index in range(len(prompts))]
        self._submitted += len(prompts)
        for name, prompt in zip(self._running, prompts, strict=True):
            self.engine.add_request(name, {"prompt_token_ids": prompt}, options)

    def prefill(self, length: int, reuse: bool) -> tuple[float, float]:
        self._submit([], 1)
        if not reuse and not self.engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its cached prompt")
        self._submit([self._text[:length]], 1)
        self._in_attention, start = 0.0, time.perf_counter()
        while self.engine.has_unfinished_requests():
            self.engine.step()
        return time.perf_counter() - start, self._in_attention

    def begin_decoding(self, length: int, requests: int, new_tokens: int) -> None:
        """Each request adds a token of its own to the cached prompt, and takes its first step."""
        self._submit([[*self._text[:length], last] for last in self._text[-requests:]], new_tokens)
        if [output.num_cached_tokens for output in self.engine.step()] != [length] * requests:
            raise RuntimeError(f"the requests do not share a cached prompt of {length} tokens")

    def decode(self, steps: int) -> tuple[float, float]:
        self._in_attention, start = 0.0, time.perf_counter()
        for _ in range(steps):
            if len(self.engine.step()) != len(self._running):
                raise RuntimeError("a request got no token")
        return (time.perf_counter() - start) / steps, self._in_attention / steps


_engines: list[_Engine] = []


def load(threads: int) -> str:
    """The worker's OMP_NUM_THREADS has set the threads."""
    os.environ.update(_ENVIRONMENT)
    warnings.simplefilter("ignore", FutureWarning)
    import vllm

    return f"{vllm.__version__} on torch {importlib.metadata.version('torch')}"


def start(ours: bool, model: str, dtype: str, compiled: bool, longest: int) -> None:
    """Replaces the engine. vLLM reads its plug-ins once, so a process keeps its first `ours`."""
    os.environ["PAGEDKV_VLLM"] = str(int(ours))
    while _engines:
        _engines.pop().engine.engine_core.shutdown()
    # OpenMP has bound this thread to the first core, which the other side needs for its own start.
    bound = os.sched_getaffinity(0)
    os.sched_setaffinity(0, _CORES)
    _engines.append(_Engine(model, dtype, compiled, longest))
    os.sched_setaffinity(0, bound)
    if {getattr(impl, "served", False) for impl in _engines[0].impls()} != {ours}:
        raise RuntimeError(f"pagedkv should serve {'every' if ours else 'no'} layer")


def engine(method: str, *arguments: object) -> object:
    """`prefill` and `decode` return the seconds of the whole model, and of its attention."""
    return getattr(_engines[0], method)(*arguments)
