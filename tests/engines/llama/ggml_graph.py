"""One FLASH_ATTN_EXT node on pagedkv's back end, made through ggml's C interface."""

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

import gguf
import numpy as np

from bench.suites.engines.llama_driver import ggml

TYPES = gguf.GGMLQuantizationType


class _InitParameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def call(name, *arguments, result=c_void_p):
    function = getattr(ggml, f"ggml_{name}")
    function.restype = result
    returned = function(*arguments)
    return c_void_p(returned) if result is c_void_p else returned


def as_stored(values, kind):
    """The values that are left once ggml's type `kind` holds them."""
    return gguf.dequantize(gguf.quantize(values.astype(np.float32), kind), kind)


class Backend:
    def __init__(self, threads=2):
        self.handle = call("backend_init_by_name", b"pagedkv", None)
        entry = call("backend_reg_by_name", b"pagedkv")
        address = call("backend_reg_get_proc_address", entry, b"ggml_backend_set_n_threads")
        ctypes.CFUNCTYPE(None, c_void_p, c_int)(address.value)(self.handle, threads)
        self.nodes = []

    def close(self):
        for node in self.nodes:
            call("backend_buffer_free", node.buffer)
            call("free", node.context)
        call("backend_free", self.handle)


class Node:
    """q is [streams, tokens, heads, dim], k and v [streams, cells, kv_heads, dim], as llama.cpp
    holds them. The mask is [streams, heads, tokens, columns], and kv_rows [streams, columns]."""

    def __init__(
        self,
        backend,
        q,
        k,
        v,
        mask=None,
        kv_rows=None,
        sinks=None,
        kinds=(TYPES.F16, TYPES.F16),
        scale=0.2,
        max_bias=0.0,
        softcap=0.0,
        head_major=False,
    ):
        self.backend = backend
        self.context = call("init", _InitParameters(1 << 20, None, True))
        self.shape = (*q.shape[:3], v.shape[3])
        self.tensors = {}
        given = {"q": q, "k": k, "v": v, "mask": mask, "kv_rows": kv_rows, "sinks": sinks}
        kinds = TYPES.F32, *kinds, TYPES.F16, TYPES.I32, TYPES.F32
        sources = []
        for (name, values), kind in zip(given.items(), kinds, strict=True):
            if name in "qkv" and head_major:
                given[name] = values = values.swapaxes(1, 2)
            source = None if values is None else self._new_tensor(name, values.shape, kind)
            if name in "qkv" and not head_major:
                source = call("permute", self.context, source, 0, 2, 1, 3)
            sources.append(source)
        self.first_source = sources[0]
        numbers = map(c_float, (scale, max_bias, softcap))
        self.out = call("flash_attn_ext_rows", self.context, *sources[:5], *numbers)
        call("flash_attn_ext_add_sinks", self.out, sources[5])
        self.graph = call("new_graph", self.context)
        call("build_forward_expand", self.graph, self.out)
        self.buffer = call("backend_alloc_ctx_tensors", self.context, backend.handle)
        backend.nodes.append(self)
        for name in self.tensors:
            self.fill(name, given[name])

    def _new_tensor(self, name, shape, kind):
        sizes = (c_int64 * len(shape))(*reversed(shape))
        self.tensors[name] = call("new_tensor", self.context, int(kind), len(shape), sizes), kind
        return self.tensors[name][0]

    def fill(self, name, values):
        tensor, kind = self.tensors[name]
        if kind == TYPES.I32:
            data = values.astype(np.int32).tobytes()
        else:
            data = gguf.quantize(np.ascontiguousarray(values, np.float32), kind).tobytes()
        call("backend_tensor_set", tensor, c_char_p(data), c_size_t(0), c_size_t(len(data)))

    def words(self, dtype):
        """The node's struct, for changes that no ggml of today makes."""
        size = call("tensor_overhead", result=c_size_t) // 8 * 8
        return np.frombuffer((ctypes.c_char * size).from_address(self.out.value), dtype)

    @property
    def claimed(self):
        return call("backend_supports_op", self.backend.handle, self.out, result=c_bool)

    def compute(self):
        assert call("backend_graph_compute", self.backend.handle, self.graph, result=c_int) == 0
        out = np.empty(self.shape, np.float32)
        address = c_void_p(out.ctypes.data)
        call("backend_tensor_get", self.out, address, c_size_t(0), c_size_t(out.nbytes))
        return out
