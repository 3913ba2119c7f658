"""The operators on a GPU give what they give on the CPU, where references check them."""

import inspect
import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import pagedkv
from operator_samples import MOVES, sample_arguments
from pagedkv import ops

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda:0")
SMALL = ("_mapping", "_tables", "_lens", "_offset", "_offsets", "_scale")


def check_on_gpu(operator, name, small_on_host):
    def place(parameter, value):
        stays = parameter.startswith("host_") or (small_on_host and parameter.endswith(SMALL))
        return value if stays else tree_map_only(torch.Tensor, lambda x: x.to(GPU), value)

    parameters = inspect.signature(getattr(ops, name)).parameters
    arguments = list(map(place, parameters, sample_arguments()[name]))
    results = operator(*arguments)
    assert all(x.device == GPU for x in tree_leaves(results) if x is not None)
    on_cpu = list(sample_arguments()[name])
    expected = [getattr(ops, name)(*on_cpu), on_cpu]
    as_lists = tree_map_only(torch.Tensor, lambda x: (x.dtype, x.tolist()), [results, arguments])
    assert as_lists == tree_map_only(torch.Tensor, lambda x: (x.dtype, x.tolist()), expected)
    ops.synchronize(GPU)  # It has no fault to report.


@pytest.mark.parametrize("small_on_host", [False, True], ids=["all on GPU", "indexes on host"])
@pytest.mark.parametrize("name", MOVES)
def test_an_operator_runs_on_the_current_stream(name, small_on_host):
    with torch.cuda.stream(torch.cuda.Stream()):
        check_on_gpu(getattr(ops, name), name, small_on_host)


@pytest.mark.usefixtures("real_torch")
def test_every_operator_runs_through_torchs_dispatcher():
    import pagedkv.torch  # noqa: F401

    for name in MOVES:
        check_on_gpu(getattr(torch.ops.pagedkv, name), name, small_on_host=False)


def test_a_bad_index_on_the_gpu_is_skipped_and_reported_once():
    source, target = torch.ones(3, 4, device=GPU), torch.zeros(3, 4, device=GPU)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.default_stream(0))  # That one fills the tensors.
    with torch.cuda.stream(stream):
        ops.swap_blocks(source, target, torch.tensor([[0, 1], [7, 2]], device=GPU))
        with pytest.raises(pagedkv.InvalidArgument, match=r"swap_blocks: block_mapping\[1\]"):
            ops.synchronize("cuda")
        ops.synchronize("cuda")
    assert target[:, 0].tolist() == [0, 1, 0]


@pytest.mark.cuda
def test_a_pinned_source_lives_until_its_swap_is_done():
    blocks = torch.zeros(2, 4, device="cuda:0")
    source = torch.ones(1, 4).pin_memory()
    alive = weakref.ref(source)
    ops.swap_blocks(source, blocks, [[0, 1]])
    del source
    assert alive() is not None
    assert blocks.cpu().tolist() == [[0] * 4, [1] * 4]
    ops.swap_blocks(torch.ones(1, 4).pin_memory(), blocks, [[0, 0]])
    assert alive() is None
    ops.synchronize("cuda:0")
