"""Runs llama.cpp through the bindings of llama-cpp-python, for the benchmark and the tests.

`setup_llama_cpp` in scripts/lib/setup/llama_cpp.sh makes the environment that this needs.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import llama_cpp
import numpy as np
from llama_cpp._internals import LlamaBatch, LlamaContext, LlamaModel

from bench.case import Array

SOURCE = Path(llama_cpp.__file__).parents[1] / "vendor/llama.cpp"
LIBRARIES = Path(os.environ["LLAMA_CPP_LIB_PATH"])
BACKEND = Path(os.environ["PAGEDKV_GGML_BACKEND"])
FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
CACHE_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}
_TEXT = Path(__file__).parents[3] / "scripts/lib/demo/demo.txt"

ggml = ctypes.CDLL(str(LIBRARIES / "libggml.so"))
ggml.ggml_backend_load.restype = ctypes.c_void_p
ggml.ggml_version.restype = ctypes.c_char_p
llama_cpp.llama_backend_init()


@contextlib.contextmanager
def pagedkv_loaded() -> Iterator[None]:
    """Contexts that are made inside use pagedkv, and must be closed inside."""
    entry = ggml.ggml_backend_load(bytes(BACKEND))
    if not entry:
        raise RuntimeError(f"ggml did not load {BACKEND}")
    try:
        yield
    finally:
        ggml.ggml_backend_unload(ctypes.c_void_p(entry))


def converted(name: str, weights: str) -> Path:
    """A model of Hugging Face, or a folder, as llama.cpp's own script converts it."""
    path = LIBRARIES.parent / "models" / f"{name.strip('/').replace('/', '--')}-{weights}.gguf"
    if not path.exists():
        folder = name
        if not Path(name).is_dir():
            patterns = ["*.json", "*.model", "*.safetensors", "*.txt"]
            folder = huggingface_hub.snapshot_download(name, allow_patterns=patterns)
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        script = SOURCE / "convert_hf_to_gguf.py"
        command = [sys.executable, script, folder, "--outtype", weights, "--outfile", partial]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"llama.cpp could not convert {name}: {done.stderr[-1000:]}")
        partial.rename(path)
    return path


class Token(NamedTuple):
    id: int
    position: int
    sequence: int = 0


class Context:
    """A model and its cache. `options` are members of llama_context_params."""

    def __init__(self, model: Path, flash_attention: str, cache: str = "f16", **options: Any):
        self._model = LlamaModel(
            path_model=str(model), params=llama_cpp.llama_model_default_params()
        )
        parameters = llama_cpp.llama_context_default_params()
        parameters.flash_attn_type = FLASH_ATTENTION[flash_attention]
        parameters.type_k = parameters.type_v = CACHE_TYPES[cache]
        for name, value in options.items():
            getattr(parameters, name)  # ctypes would let a misspelt name be set.
            setattr(parameters, name, value)
        self.llama = LlamaContext(model=self._model, params=parameters)
        self._batch = LlamaBatch(n_tokens=parameters.n_batch, embd=0, n_seq_max=1)

    def close(self) -> None:
        self._model.close()

    def text(self, tokens: int) -> list[int]:
        """English prose, which starts over if it is too short."""
        ids = self._model.tokenize(_TEXT.read_bytes(), add_bos=False, special=False)
        return [ids[i % len(ids)] for i in range(tokens)]

    def decode(self, tokens: Sequence[Token], outputs: int = 1) -> Array:
        """The logits of the last `outputs` tokens. They last until the next call."""
        batch = self._batch.batch
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.seq_id[i][0] = token
            batch.n_seq_id[i], batch.logits[i] = 1, i >= len(tokens) - outputs
        self.llama.decode(self._batch)
        return np.ctypeslib.as_array(self.llama.get_logits(), (outputs, self._model.n_vocab()))
