"""Small calls of the operators, for tests that go through them all."""

import torch

from pagedkv import ops

ATTENTION = {"AttentionPlan", "plan_attention", "paged_attention"}
PACKED = {"packed_bytes", "write_packed", "packed_attention"}
#: The operators that move tokens and blocks, on either device.
MOVES = sorted(set(ops.__all__) - ATTENTION - PACKED - {"synchronize"})


def sample_arguments():
    """A valid call of each operator."""
    torch.manual_seed(0)
    r, t = torch.randn, torch.tensor

    def ints(*shape):
        return torch.randint(0x70, shape, dtype=torch.uint8)

    slots, scales = t([5, -1, 0]), (t(0.5), t([2.0]))
    gather = r(3, 4, 2, 8), r(3, 4, 2, 4), t([[2, 0], [1, -1]]), t([5, 6]), r(12, 2, 8), r(12, 2, 4)
    table = t([[[[1, -(2**31)], [0, 0]]]], dtype=torch.int32)
    pools = table, [r(2, 2, 6)], [r(1, 2, 6)], t([[0, 0]]), None, None, 0
    sizes = t([0, 3]), 3, 2, 4, 2, 2
    tokens = [[r(rows, 2, 4), r(rows, 2, 4), r(rows, 2)] for rows in (3, 1, 2)]
    return {
        "reshape_and_cache": (r(3, 2, 8), r(3, 2, 8), r(2, 2, 2, 4, 4), r(2, 2, 8, 4), slots),
        "reshape_and_cache_flash": (
            *(r(3, 2, 8), r(3, 2, 8), ints(2, 4, 2, 8), ints(2, 2, 4, 8).swapaxes(1, 2)),
            *(slots, "fp8", *scales),
        ),
        "concat_and_cache_mla": (r(3, 8), r(3, 2), ints(2, 4, 10), slots, "fp8", scales[0]),
        "reconstruct_from_cache": (ints(2, 2, 2, 4, 4), ints(2, 2, 6, 4), slots, "fp8", *scales),
        "copy_blocks": ([r(3, 4), r(3, 2)], [r(3, 5), r(3, 1)], t([[0, 2]])),
        "swap_blocks": (r(3, 4), r(8), 16, t([[2, 0]])),
        "gather_pa_kv_cache": gather,
        "gather_pa_kv_cache_functional": (*gather[:4], r(9, 2, 8), r(9, 2, 4), t([4, 0])),
        "append_paged_kv_cache_for_mla": (
            r(2, 4),
            r(2, 2),
            1,
            t([0, 1]),
            t([0, 3]),
            2,
            *pools,
            6,
            2,
        ),
        "load_paged_kv_cache_for_mla": (torch.float32, 1, 3, t([0, 3]), *pools, 4, 2, 2),
        "set_paged_kv_cache_for_mla": (r(96), *tokens[0], 1, *sizes),
        "set_paged_kv_cache_v2_for_mla": (r(96), *tokens[1], *tokens[2], 1, t([0, 1]), *sizes),
    }
