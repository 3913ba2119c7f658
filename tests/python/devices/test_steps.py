"""Steps, sequences and merging, with torch tensors on each device."""

import numpy as np
import pytest
import torch

import pagedkv
from binding import append, assert_close, make_cache, make_layer, random_qkv
from reference import as_float64, attention, pattern_mask, rounded

GPU = torch.device("cuda:0")


def on(device, arrays, dtype=None):
    return [torch.from_numpy(array).to(device, dtype) for array in arrays]


def host(tensor):
    return as_float64(tensor.cpu())


# The tolerance is the rounding of the output and, on tensor cores, that of the weights.
@pytest.mark.parametrize(
    ("format", "tolerance"), [("float32", 1e-5), ("float16", 2e-3), ("bfloat16", 1.6e-2)]
)
def test_results_lie_where_q_does(device, format, tolerance):
    rng, dtype = np.random.default_rng(0), getattr(torch, format)
    fused, sinks = on(device, [rng.normal(size=(40, 8, 32)), rng.normal(size=4)], dtype)
    q, k, v = fused.split([4, 2, 2], dim=1)
    cache = make_cache(make_layer(format=format, head_dim=32), device=device)
    sequence = cache.sequence()
    append(cache, sequence, q[:37], k[:37], v[:37])
    with cache.step({sequence: 3}) as step:
        assert step.positions.tolist() == [37, 38, 39]
        out, lse = step.attend(0, q[37:], k[37:], v[37:], sink_logits=sinks, return_lse=True)
    assert (out.device, out.dtype, lse.device, lse.dtype) == (device, dtype, device, torch.float32)
    expected = attention(host(q[37:]), host(k), host(v), sink_logits=host(sinks))
    assert_close(host(out), expected[0], tolerance)
    assert_close(host(lse), expected[1], tolerance)


def test_chunks_ranges_and_slopes_reach_the_device(device):
    arrays = [*random_qkv(20), np.float32([0.5, 0.25, 0.125, 0])]
    q, k, v, slopes = on(device, arrays)
    cache = make_cache(make_layer(chunk=12), device=device)
    sequence = cache.sequence()
    with cache.step({sequence: 20}, bidirectional={sequence: [(3, 15)]}) as step:
        sloped = step.attend(0, q, k, v, alibi_slopes=slopes)
        causal = step.attend(0, q, ignore_bidirectional=True)
    mask = pattern_mask(20, [(3, 15)], chunk=12)
    assert_close(host(sloped), attention(*arrays[:3], mask=mask, alibi_slopes=arrays[3])[0])
    assert_close(host(causal), attention(*arrays[:3], mask=pattern_mask(20, chunk=12))[0])


def test_states_without_layers_are_reused_forked_saved_and_stored(device, tmp_path):
    def new_cache():
        states, stores = [pagedkv.State([2], torch.float32)], [pagedkv.DirectoryStore(tmp_path)]
        options = {"memory": "1MiB", "device": device, "model_id": "m"}
        return pagedkv.Cache([], states=states, stores=stores, **options)

    def add(cache, sequence, ids):
        """The state is the sum of the ids so far. Returns it as it was before them."""
        with cache.step({sequence: ids}) as step:
            before = step.state(0)
            step.set_state(0, before + sum(ids))
        return host(before)[0, 0]

    cache = new_cache()
    sequence = cache.sequence()
    add(cache, sequence, range(100))
    sequence.save(tmp_path / "saved")
    cache.flush()
    other, loader = new_cache(), new_cache()
    for owner, restored in [
        (other, other.sequence(range(120))),
        (cache, cache.sequence(range(120))),
        (cache, sequence.fork()),
        (loader, loader.load(tmp_path / "saved")),
    ]:
        assert (len(restored), add(owner, restored, [7])) == (100, 4950)


def test_a_strided_out_is_written_in_place(device):
    arrays, cache = random_qkv(5), make_cache(device=device)
    memory = torch.full((5, 4, 32), 7.0, device=device)
    out = memory[..., ::2]
    assert append(cache, cache.sequence(), *on(device, arrays), out=out) is out
    assert_close(host(out), attention(*arrays)[0])
    assert (memory[..., 1::2] == 7).all()


def test_read_gives_numpy_or_fills_tensors_and_a_record_moves_to_the_cpu(device, tmp_path):
    arrays, layer = random_qkv(40), make_layer(format="float16")
    cache = make_cache(layer, device=device)
    sequence = cache.sequence()
    append(cache, sequence, *on(device, arrays))
    stored = [rounded(array, "float16") for array in arrays[1:]]
    assert type(sequence.read(0)[0]) is np.ndarray
    np.testing.assert_array_equal(sequence.read(0), stored)
    out = sequence.read(0, out=list(torch.empty(2, 40, 2, 16, device=device)))
    np.testing.assert_array_equal([host(x) for x in out], stored)
    sequence.save(tmp_path / "record")
    np.testing.assert_array_equal(make_cache(layer).load(tmp_path / "record").read(0), stored)


def test_states_lie_on_the_caches_device(device):
    state = pagedkv.State([2], torch.float32, initial=torch.tensor([1.0, 2.0], device=device))
    cache = pagedkv.Cache([], states=[state], memory="8MiB", device=device)
    sequence = cache.sequence()
    for expected in [[1, 2]], [[3, 6]]:
        with cache.step({sequence: torch.tensor([5], device=device)}) as step:
            before = step.state(0)
            assert (before.device, before.tolist()) == (device, expected)
            step.set_state(0, 3 * before)
    assert sequence.tokens == [5, 5]


def test_merged_parts_equal_attention_over_all_keys(device):
    q, k, v = random_qkv(9)
    everything = np.ones((9, 9), bool)
    halves = [attention(q, k, v, mask=everything & (np.arange(9) % 2 == i)) for i in (0, 1)]
    outs, lses = (on(device, parts, torch.float32) for parts in zip(*halves, strict=True))
    merged = pagedkv.merge_states(outs, lses)
    for result, expected in zip(merged, attention(q, k, v, mask=everything), strict=True):
        assert result.device == device
        assert_close(host(result), expected)


def late_copy(tensor):
    """A copy that the current stream has yet to make."""
    copy = torch.zeros_like(tensor)
    torch.cuda._sleep(50_000_000)
    pagedkv.ops.swap_blocks(tensor, copy, [(i, i) for i in range(len(tensor))])
    return copy


@pytest.mark.cuda
@pytest.mark.parametrize("hurried", [False, True], ids=["step is late", "step is early"])
@pytest.mark.parametrize("arrangement", ["current", "given", "left behind"])
def test_torch_sees_a_step_in_the_order_of_its_current_stream(arrangement, hurried):
    arrays, cache = random_qkv(5), make_cache(device="cuda")
    batch, (q, k, v) = {cache.sequence(): 5}, on(GPU, arrays)
    own = torch.cuda.Stream()
    with torch.cuda.stream(torch.cuda.default_stream(0) if arrangement == "given" else own):
        step = cache.step(batch, stream=own if arrangement == "given" else None)
    with torch.cuda.stream(own if arrangement == "current" else torch.cuda.default_stream(0)), step:
        out = step.attend(0, late_copy(q), k, v)
        if hurried:
            own.synchronize()
        assert_close(host(out), attention(*arrays)[0])


@pytest.mark.cuda
def test_a_tensor_on_the_wrong_side_is_named():
    arrays = random_qkv(5)
    for device, elsewhere in ("cpu", "cuda:0"), ("cuda:0", "cpu"):
        cache, (_, k, v) = make_cache(device=device), on(device, arrays)
        with pytest.raises(pagedkv.InvalidArgument, match=f"attend: q is on {elsewhere}"):
            append(cache, cache.sequence(), on(elsewhere, arrays)[0], k, v)


@pytest.mark.cuda
def test_a_stream_of_another_gpu_is_refused():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    cache = make_cache(device=GPU)
    with pytest.raises(pagedkv.InvalidArgument, match="stream belongs to cuda:1"):
        cache.step({cache.sequence(): 1}, stream=torch.cuda.Stream(1))


def test_a_compiled_model_attends_and_keeps_states(device, real_torch):
    import pagedkv.torch

    def model(step, q, k, v):
        step.set_state(0, step.state(0) + 1)
        return step.attend(0, 2 * q, k, v)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    cache = make_cache(device=device, states=[pagedkv.State([2], torch.float32)])
    sequence, (q, k, v) = cache.sequence(), random_qkv(5)
    with cache.step({sequence: 5}) as step:
        assert_close(host(compiled(step, *on(device, [q, k, v]))), attention(2 * q, k, v)[0])
    assert cache.step({sequence: 1}).state(0).tolist() == [[1, 1]]
