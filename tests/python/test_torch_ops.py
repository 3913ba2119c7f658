"""torch.ops.pagedkv, and compiled models that call a step."""

import inspect

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map_only

import pagedkv
import pagedkv.torch
import reference
from operator_samples import MOVES, sample_arguments
from pagedkv import ops


@pytest.mark.parametrize("name", MOVES)
def test_operator_passes_opcheck_and_has_the_python_signature(name):
    forms = getattr(torch.ops.pagedkv, name)
    operator = forms.sized if name == "swap_blocks" else forms.default
    assert set(torch.library.opcheck(operator, sample_arguments()[name]).values()) == {"SUCCESS"}
    assert operator.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA)
    parameters = inspect.signature(getattr(ops, name)).parameters
    assert [argument.name for argument in operator._schema.arguments] == list(parameters)


def test_swap_without_a_size_keeps_its_schema():
    operator = torch.ops.pagedkv.swap_blocks.default
    assert str(operator._schema) == (
        "pagedkv::swap_blocks(Tensor src, Tensor(a!) dst, Tensor block_mapping) -> ()"
    )
    arguments = torch.randn(3, 4), torch.randn(2, 4), torch.tensor([[2, 0]])
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
    assert operator.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA)


def test_a_latent_cache_is_written_copied_and_swapped_in_one_graph_for_any_size():
    def engine(cache, kv_c, k_pe, slots, pairs):
        torch.ops.pagedkv.concat_and_cache_mla(kv_c, k_pe, cache, slots)
        torch.ops.pagedkv.copy_blocks([cache], [], pairs)
        by_shape, by_size = torch.zeros_like(cache), cache.new_zeros(cache.numel())
        torch.ops.pagedkv.swap_blocks(cache, by_shape, pairs.flip(1))
        torch.ops.pagedkv.swap_blocks(cache, by_size, 4 * cache.stride(0), pairs.flip(1))
        return by_shape, by_size

    lone = [torch.randn(3, 2, 5)], [], torch.tensor([[0, 2]])
    assert set(torch.library.opcheck(torch.ops.pagedkv.copy_blocks, lone).values()) == {"SUCCESS"}
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(engine, backend=counter, fullgraph=True, dynamic=True)
    for lora in 7, 12:
        cache, kv_c, k_pe = torch.zeros(3, 4, lora + 5), torch.randn(4, lora), torch.randn(4, 5)
        expected = torch.zeros_like(cache)
        expected[0] = torch.cat([kv_c, k_pe], dim=1)
        for result in compiled(cache, kv_c, k_pe, torch.arange(4), torch.tensor([[0, 2]])):
            assert torch.equal(result.view_as(cache), expected)
    assert counter.frame_count == 1


def test_every_operator_runs_in_one_compiled_graph():
    def run_all(namespace, calls):
        return [getattr(namespace, name)(*arguments) for name, arguments in calls.items()]

    eager, compiled = sample_arguments(), sample_arguments()
    expected = run_all(ops, eager)
    results = torch.compile(run_all, fullgraph=True)(torch.ops.pagedkv, compiled)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    as_lists = [
        tree_map_only(torch.Tensor, torch.Tensor.tolist, calls) for calls in (compiled, eager)
    ]
    assert as_lists[0] == as_lists[1]


def test_compiled_writes_to_halves_of_one_cache_keep_their_order():
    def engine(cache, tokens, slots, pairs, table, lengths):
        keys, values = cache.unbind(1)
        outs = []
        for scale in 1, 2:
            torch.ops.pagedkv.reshape_and_cache_flash(tokens * scale, -tokens, keys, values, slots)
            torch.ops.pagedkv.copy_blocks([keys], [values], pairs)
            k, v = torch.empty_like(tokens), torch.empty_like(tokens)
            torch.ops.pagedkv.gather_pa_kv_cache(keys, values, table, lengths, k, v)
            outs.append(k - v)
        return outs

    cache, tokens = torch.zeros(3, 2, 2, 1, 4), torch.arange(8.0).view(2, 1, 4)
    indexes = map(torch.tensor, ([0, 1], [[0, 2]], [[2]], [2]))
    first, second = torch.compile(engine, fullgraph=True)(cache, tokens, *indexes)
    assert torch.equal(first, 2 * tokens) and torch.equal(second, 3 * tokens)
    assert torch.equal(cache[2], torch.stack([2 * tokens, -tokens]))


def test_errors_pass_through_the_dispatcher():
    with pytest.raises(pagedkv.InvalidArgument, match=r"block_mapping\[0\] has source 3"):
        torch.ops.pagedkv.swap_blocks(torch.ones(3, 4), torch.ones(3, 4), torch.tensor([[3, 0]]))


LAYER = {"query_heads": 4, "kv_heads": 2, "head_dim": 16, "value_dim": 8, "format": "float32"}


def model(step, q, k, v):
    """No result feeds the next call, so only the step itself keeps them in order."""
    k = k + torch.from_numpy(step.positions)[:, None, None] / 10
    step.write(1, 2 * k, v)
    first = step.attend(0, q, k, v, scale=0.3)
    shared, lse = step.attend(2, q, return_lse=True)
    out = torch.empty_like(first)
    step.attend(1, q, out=out)
    step.set_state(0, step.state(0) + 1)
    return first, shared, lse, out


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_model_matches_the_reference_and_serves_every_step(mode):
    torch.compiler.reset()
    layers = [pagedkv.Layer(**LAYER), pagedkv.Layer(**LAYER), pagedkv.Layer(**LAYER, shares=0)]
    cache = pagedkv.Cache(layers, memory="16MiB", states=[pagedkv.State([2], torch.float32)])
    counter = CompileCounterWithBackend("inductor" if mode is torch.no_grad else "aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    torch.manual_seed(0)
    q, k, v = torch.randn(40, 4, 16), torch.randn(40, 2, 16), torch.randn(40, 2, 8)
    keys = k + torch.arange(40)[:, None, None] / 10
    sequence = cache.sequence()
    for count in 5, 7, 3, 20, 5:
        new, seen = slice(len(sequence), len(sequence) + count), slice(len(sequence) + count)
        with mode(), cache.step({sequence: count}) as step:
            results = compiled(step, q[new].clone(), k[new].clone(), v[new].clone())
        expected = [
            reference.attention(q[new], keys[seen], v[seen], scale=0.3)[0],
            *reference.attention(q[new], keys[seen], v[seen]),
            reference.attention(q[new], 2 * keys[seen], v[seen])[0],
        ]
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, atol=2e-5)
    assert counter.frame_count == 1
    step = cache.step({sequence: 1})
    assert step.state(0).tolist() == [[5, 5]]
    step.abort()


def test_a_compiled_model_passes_its_options_on():
    torch.compiler.reset()
    cache = pagedkv.Cache([pagedkv.Layer(**LAYER)], memory="16MiB")
    q, k, v, slopes = (
        torch.randn(6, 4, 16),
        torch.randn(6, 2, 16),
        torch.randn(6, 2, 8),
        torch.rand(4),
    )

    @torch.compile(backend="aot_eager", fullgraph=True)
    def attend(step):
        sloped = step.attend(0, q, k, v, alibi_slopes=slopes)
        return sloped, step.attend(0, q, ignore_bidirectional=True)

    sequence = cache.sequence()
    with cache.step({sequence: 6}, bidirectional={sequence: [(1, 5)]}) as step:
        sloped, causal = attend(step)
    mask = reference.pattern_mask(6, [(1, 5)])
    expected = reference.attention(q, k, v, mask=mask, alibi_slopes=slopes)[0]
    np.testing.assert_allclose(sloped, expected, atol=2e-5)
    np.testing.assert_allclose(causal, reference.attention(q, k, v)[0], atol=2e-5)


def test_a_compiled_model_gets_the_errors_of_a_step():
    torch.compiler.reset()
    cache = pagedkv.Cache([pagedkv.Layer(**LAYER)], memory="16MiB")
    attend = torch.compile(lambda step, *qkv: step.attend(0, *qkv) + 1, backend="aot_eager")
    q, k, v = torch.randn(3, 4, 16), torch.randn(3, 2, 16), torch.randn(3, 2, 8)
    sequence = cache.sequence()
    with cache.step({sequence: 3}) as step:
        with pytest.raises(pagedkv.InvalidArgument, match="requires grad"):
            attend(step, q.clone().requires_grad_(), k, v)
        np.testing.assert_allclose(attend(step, q, k, v), reference.attention(q, k, v)[0] + 1, 1e-4)
    with pytest.raises(pagedkv.InvalidArgument, match="attend"):
        attend(step, q, k, v)


def test_a_step_may_be_opened_inside_a_compiled_function():
    torch.compiler.reset()
    cache = pagedkv.Cache([pagedkv.Layer(**LAYER)], memory="16MiB")
    sequence = cache.sequence()

    @torch.compile(backend="aot_eager")
    def decode(q, k, v):
        with cache.step({sequence: 1}) as step:
            return step.attend(0, 2 * q, k, v)

    q, k, v = torch.randn(4, 4, 16), torch.randn(4, 2, 16), torch.randn(4, 2, 8)
    results = torch.cat([decode(q[i : i + 1], k[i : i + 1], v[i : i + 1]) for i in range(4)])
    np.testing.assert_allclose(results, reference.attention(2 * q, k, v)[0], atol=2e-5)
