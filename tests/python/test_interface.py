"""The public names and their arguments, which programs are written against. They may only grow."""

import dataclasses
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pagedkv
import pagedkv.torch
import pagedkv.transformers
from binding import make_cache
from pagedkv.transformers._engine import ModelCache
from pagedkv.transformers._launch.command import _parser

_SCATTER = "key, value, key_cache, value_cache, slot_mapping"
_SCALES = "kv_cache_dtype='auto', k_scale=None, v_scale=None"
_SCORES = "scale=None, softcap=None, sink_logits=None, alibi_slopes=None"
_RESULTS = "out=None, return_lse=False"
_GATHER = (
    "key_cache, value_cache, block_tables, seq_lens, key, value, seq_offset=None, "
    "is_seq_lens_cumsum=False, cache_mode='Norm'"
)
_POOLS = (
    "kv_cache_block_offsets, primary_pools, secondary_pools, host_kv_cache_pool_mapping, "
    "kv_scale_orig_quant, kv_scale_quant_orig, layer_idx"
)
_SIZES = "cu_seq_lens, max_input_seq_len, num_heads, kv_dim, rope_dim, kv_cache_tokens_per_block"
_STORE = {"contains": "keys", "get": "keys", "put": "keys, values"}

CALLS = {
    "Layer": "*, query_heads, kv_heads, head_dim, format, value_dim=None, value_format=None, "
    "key_scale=None, value_scale=None, window=None, rope=None, latent=False, shares=None, "
    "key_center=None, key_spread=None, chunk=None",
    "Rope": "*, theta=10000.0, scale=1.0, frequencies=None, dim=None, interleaved=False, "
    "by_rank=False",
    "State": "shape, dtype, *, initial=None",
    "Spill": "directory, *, size='64GiB'",
    "DirectoryStore": "path, *, size='10GiB'",
    "ValkeyStore": "url",
    **{
        f"{store}.{name}": arguments
        for store in ("Store", "DirectoryStore", "ValkeyStore")
        for name, arguments in _STORE.items()
    },
    "Cache": "layers, *, memory, states=(), page_size=32, rewind=0, device='cpu', threads=None, "
    "model_id=None, spill=None, stores=()",
    "Cache.sequence": "tokens=None, *, scope=None, limit=None, stores=True",
    "Cache.match": "tokens, *, scope=None",
    "Cache.prefetch": "tokens, *, scope=None",
    "Cache.last_store_error": "",
    "Prefetch.done": "",
    "Prefetch.wait": "",
    "Cache.step": "batch, *, parents=None, bidirectional=None, per_token=False, stream=None",
    "Cache.fits": "batch, *, per_token=False",
    "Cache.load": "path",
    "Cache.flush": "",
    "Cache.drop_cached": "",
    "Cache.stats": "",
    "Step.attend": "layer, q, k=None, v=None, *, scale=None, softcap=None, sink_logits=None, "
    "alibi_slopes=None, ignore_bidirectional=False, out=None, return_lse=False",
    "Step.write": "layer, k, v=None",
    "Step.state": "i",
    "Step.set_state": "i, values",
    "Step.page_table": "",
    "Step.commit": "accept=None",
    "Step.abort": "",
    "Sequence.fork": "at=None",
    "Sequence.truncate": "length",
    "Sequence.rewind_point": "at",
    "Sequence.slide": "window, *, sinks=0",
    "Sequence.keep": "ranges",
    "Sequence.read": "layer, start=0, stop=None, *, out=None",
    "Sequence.save": "path",
    "Sequence.close": "",
    "merge_states": "outs, lses",
    "ops.reshape_and_cache": f"{_SCATTER}, {_SCALES}",
    "ops.reshape_and_cache_flash": f"{_SCATTER}, {_SCALES}",
    "ops.concat_and_cache_mla": "kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype='auto', "
    "scale=None",
    "ops.reconstruct_from_cache": f"key_cache, value_cache, slot_mapping, {_SCALES}, "
    "out_dtype=None",
    "ops.copy_blocks": "key_caches, value_caches, block_mapping=None",
    "ops.swap_blocks": "src, dst, block_size_in_bytes=None, block_mapping=None",
    "ops.gather_pa_kv_cache": _GATHER,
    "ops.gather_pa_kv_cache_functional": _GATHER,
    "ops.append_paged_kv_cache_for_mla": "compressed_kv, k_pe, num_contexts, "
    f"cu_ctx_cached_kv_lens, cu_seq_lens, max_input_uncached_seq_len, {_POOLS}, head_size, "
    "tokens_per_block, quant_mode=0",
    "ops.load_paged_kv_cache_for_mla": "out_dtype, num_contexts, max_ctx_cached_kv_len, "
    f"cu_ctx_cached_kv_lens, {_POOLS}, lora_size, rope_size, tokens_per_block, quant_mode=0",
    "ops.set_paged_kv_cache_for_mla": f"output, k, v, k_pe, num_requests, {_SIZES}",
    "ops.set_paged_kv_cache_v2_for_mla": "output, cached_k, cached_v, cached_k_pe, new_k, new_v, "
    f"new_k_pe, num_requests, cu_ctx_cached_kv_lens, {_SIZES}",
    "ops.plan_attention": "query_starts, kv_lengths, block_tables, block_size, *, causal=True, "
    "window=None, chunk=None, visible=None, max_tokens=None, max_blocks=None",
    "ops.AttentionPlan.refill": "query_starts, kv_lengths, block_tables, *, visible=None",
    "ops.paged_attention": f"plan, q, key_cache, value_cache, *, {_SCORES}, {_SCALES}, {_RESULTS}",
    "ops.packed_bytes": "layer, block_size",
    "ops.write_packed": "layer, k, v, pool, slot_mapping",
    "ops.packed_attention": f"plan, layer, q, pool, *, {_SCORES}, {_RESULTS}",
    "ops.synchronize": "device",
    "transformers.enable": "model, *, format=None, memory=None, window=None, sinks=None, "
    "reuse=True, keep_hidden=False, frozen=False, calibrate=None, **options",
    "transformers.Handle.check": "input_ids",
    "transformers.Handle.disable": "",
}
PROPERTIES = {
    "Cache.page_count",
    "Sequence.is_open",
    "Sequence.tokens",
    "Step.is_open",
    "Step.positions",
    "ops.AttentionPlan.tokens",
    "transformers.Handle.cache",
}
RESULTS = {
    "Stats": "page_size used_bytes cached_bytes free_bytes spilled_bytes lookup_tokens hit_tokens "
    "evicted_pages store_errors",
    "PageTable": "copies slots indptr indices last_page_len",
    "transformers.Loss": "kl agreement",
}
ERRORS = {
    "Error": Exception,
    "InvalidArgument": ValueError,
    "OutOfPages": MemoryError,
    "CannotRewind": Exception,
    "BadRecord": Exception,
    "IoError": OSError,
}
OTHERS = {
    "Prefetch",
    "Sequence",
    "Step",
    "Store",
    "ops",
    "ops.AttentionPlan",
    "transformers.Handle",
}
# The other torch operators have the arguments of their namesakes in `pagedkv.ops`.
TORCH_ATTENTION = {
    "plan_attention": "query_starts, kv_lengths, block_tables, block_size, causal=True, "
    "window=None, chunk=None, visible_starts=None, visible_ranges=None",
    "paged_attention": f"plan, q, key_cache, value_cache, {_SCORES}, {_SCALES}",
}
NOT_IN_TORCH = {"AttentionPlan", "packed_attention", "packed_bytes", "synchronize", "write_packed"}
LAUNCHER_FLAGS = (
    "--help --format --value-format --calibrate --no-calibrate --key-scale --value-scale --memory "
    "--page-size --threads --window --sinks --store --reuse --no-reuse --keep-hidden "
    "--no-keep-hidden --frozen"
)
VARIABLES = {"PAGEDKV_CPU_TARGET", "PAGEDKV_VLLM"}


def public_names():
    found = {}
    for module in pagedkv, pagedkv.ops, pagedkv.transformers:
        for name in module.__all__:
            path = f"{module.__name__}.{name}".removeprefix("pagedkv.")
            found[path] = value = getattr(module, name)
            if isinstance(value, type):
                known = {*dir(OSError), *getattr(value, "__dataclass_fields__", ())}
                members = (m for m in dir(value) if m[0] != "_" and m not in known)
                found |= {f"{path}.{member}": getattr(value, member) for member in members}
    return found


NAMES = public_names()


def arguments_of(call):
    if hasattr(call, "__nb_signature__"):  # Compiled. Its first line is a signature.
        namespace = {}
        exec(f"def {re.sub(r': [^,=)]+| -> .*', '', call.__doc__.splitlines()[0])}: ...", namespace)
        call = namespace[call.__name__]
    parameters = inspect.signature(call).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))[1:-1]


def test_exactly_these_names_are_public():
    assert set(NAMES) == {*CALLS, *PROPERTIES, *RESULTS, *ERRORS, *OTHERS}
    assert re.fullmatch(r"\d+\.\d+\.\d+", pagedkv.__version__)


def test_exactly_these_modules_are_public():
    def modules(package):
        return {each.name for each in pkgutil.iter_modules(package.__path__) if each.name[0] != "_"}

    assert modules(pagedkv) == {"ops", "torch", "transformers"}
    assert modules(pagedkv.transformers) == set()
    assert pagedkv.torch.__all__ == []


def test_the_cache_of_a_model_adds_no_name():
    assert {name for name in dir(ModelCache) if name[0] != "_"} <= set(dir(pagedkv.Cache))


def test_exactly_these_torch_operators_are_public():
    registered = torch._C._dispatch_get_all_op_names()
    public = {name for name in registered if re.match("pagedkv::[^_]", name)}
    expected = {*pagedkv.ops.__all__, "swap_blocks.sized"} - NOT_IN_TORCH
    assert public == {f"pagedkv::{name}" for name in expected}
    for name, pinned in TORCH_ATTENTION.items():
        arguments = getattr(torch.ops.pagedkv, name).default._schema.arguments
        assert pinned.split(", ") == [
            f"{each.name}={each.default_value!r}" if each.has_default_value() else each.name
            for each in arguments
        ]


def test_the_launcher_keeps_its_flags():
    assert set(re.findall(r"--[\w-]+", _parser().format_help())) == set(LAUNCHER_FLAGS.split())


def test_exactly_these_environment_variables_are_read():
    root = Path(__file__).parents[2]
    files = [*root.glob("src/**/*"), *root.glob("python/**/*"), *root.glob("integrations/*/*")]
    sources = [file.read_text() for file in files if file.suffix in (".py", ".cpp", ".h", ".cu")]
    assert set(re.findall(r'"(PAGEDKV_\w+)"', "".join(sources))) == VARIABLES


def test_calls_keep_their_arguments_and_defaults():
    assert {name: arguments_of(NAMES[name]) for name in CALLS} == CALLS
    assert all(isinstance(NAMES[name], property) for name in PROPERTIES)


def test_results_keep_their_fields_and_errors_their_bases():
    fields = {name: [field.name for field in dataclasses.fields(NAMES[name])] for name in RESULTS}
    assert fields == {name: names.split() for name, names in RESULTS.items()}
    for name, base in ERRORS.items():
        assert issubclass(NAMES[name], base) and issubclass(NAMES[name], pagedkv.Error)


def test_every_name_is_described():
    def is_described(value):
        lines = (inspect.getdoc(value) or "").splitlines()
        prose = [line for line in lines if line and not re.match(r"\w+\(.*\)( -> .*)?$", line)]
        return bool(prose)

    assert [name for name, value in NAMES.items() if not is_described(value)] == []


def test_a_list_of_arguments_or_fields_describes_each_in_order():
    described, pinned = {}, {}
    for name, value in NAMES.items():
        if section := re.search(r"\n(?:Args|Attributes):((?:\n+ .*)*)", inspect.getdoc(value)):
            described[name] = re.findall(r"\n    \**(\w+): ", section[1])
            pinned[name] = re.findall(r"\w+", re.sub(r"=[^,]*", "", (CALLS | RESULTS)[name]))
    assert described == pinned
    assert {"Cache", "Layer", "Step.attend"} <= set(described)


def test_objects_show_their_state():
    cache = make_cache()
    assert repr(cache) == "<pagedkv.Cache of 1 layers and 0 states, memory='8MiB', device='cpu'>"
    sequence = cache.sequence()
    step = cache.step({sequence: 1})
    assert step.is_open and sequence.is_open
    step.abort()
    sequence.close()
    assert not step.is_open and not sequence.is_open


def test_the_source_folder_says_that_it_is_not_built():
    command = [sys.executable, "-B", "-c", "import pagedkv"]
    folder = Path(__file__).parents[2] / "python"
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert f"ImportError: {folder / 'pagedkv'} has no compiled module" in done.stderr


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(pagedkv.InvalidArgument, match="Cache: cuda:99 cannot be used, since"):
        make_cache(device="cuda:99")
    with pytest.raises(pagedkv.InvalidArgument, match="synchronize: cuda:99 cannot be used, since"):
        pagedkv.ops.synchronize("cuda:99")
    with pytest.raises(pagedkv.InvalidArgument, match="synchronize: device is 'gpu'"):
        pagedkv.ops.synchronize("gpu")
    cache = make_cache()
    with pytest.raises(pagedkv.InvalidArgument, match="not on a GPU"):
        cache.step({cache.sequence(): 1}, stream=0)
