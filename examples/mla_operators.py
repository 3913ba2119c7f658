"""Computes multi-head latent attention (MLA) in two ways, and checks that they agree.

As in TensorRT-LLM's prefill, the operators store latent tokens in the caller's pools, load them
back, and lay out their up-projection for an ordinary paged kernel. A latent layer of `Cache` never
expands them: the up-projection is folded into the queries and applied to the output.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import pagedkv
from pagedkv import ops

Array = NDArray[Any]
HEADS, LORA, ROPE, DIM, BLOCK = 8, 512, 64, 128, 16
SCALE = (DIM + ROPE) ** -0.5
SECONDARY = -(2**31)  # This bit of a block offset selects the offload pool.
BLOCK_OFFSETS = [[3, SECONDARY + 1, 0, 5], [SECONDARY, 4, 1, 2]]  # A row for each request.

rng = np.random.default_rng(0)
UP_K, UP_V = rng.standard_normal((2, HEADS, LORA, DIM), np.float32) / LORA**0.5


def up_project(compressed_kv: Array, k_pe: Array) -> tuple[Array, Array, Array]:
    return (compressed_kv @ UP_K).swapaxes(0, 1), (compressed_kv @ UP_V).swapaxes(0, 1), k_pe


def paged_attention(q: Array, blocks: Array, table: Array, length: int) -> Array:
    """Causal attention of one request's last tokens. A real engine has its own kernel here."""
    k, v = (np.concatenate(blocks[row], axis=1)[:, :length] for row in table)
    scores = q.swapaxes(0, 1) @ k.swapaxes(1, 2) * SCALE
    weights = np.exp(scores) * np.tri(len(q), length, length - len(q))
    out: Array = weights @ v[..., :DIM] / weights.sum(axis=2, keepdims=True)
    return out.swapaxes(0, 1)


class WithOperators:
    def __init__(self) -> None:
        primary, secondary = np.zeros((2, 6, BLOCK, LORA + ROPE), np.float32)
        offsets = np.array([[[row, row] for row in BLOCK_OFFSETS]], np.int32)
        self.pools = offsets, [primary], [secondary], [[0, 0]], None, None
        self.cached = np.zeros(len(BLOCK_OFFSETS), np.int64)

    def attend(self, counts: list[int], q: Array, latent: Array) -> Array:
        requests, lengths = len(counts), self.cached + counts
        cu_cached, cu_all = (np.append(0, each.cumsum()) for each in (self.cached, lengths))
        compressed_kv, k_pe = latent[:, :LORA], latent[:, LORA:]
        arguments = requests, cu_cached, cu_all, max(counts), *self.pools, 0, LORA + ROPE, BLOCK
        ops.append_paged_kv_cache_for_mla(compressed_kv, k_pe, *arguments)
        old = ops.load_paged_kv_cache_for_mla(
            np.float32, requests, self.cached.max(), cu_cached, *self.pools, 0, LORA, ROPE, BLOCK
        )
        blocks_each = -(-lengths.max() // BLOCK)
        blocks = np.empty((requests * 2 * blocks_each, HEADS, BLOCK, DIM + ROPE), np.float32)
        tokens = *up_project(*old), *up_project(compressed_kv, k_pe)
        table = ops.set_paged_kv_cache_v2_for_mla(
            blocks, *tokens, requests, cu_cached, cu_all, lengths.max(), HEADS, DIM, ROPE, BLOCK
        )
        self.cached = lengths
        queries = np.split(q, np.cumsum(counts)[:-1])
        outs = [paged_attention(queries[i], blocks, table[i], lengths[i]) for i in range(requests)]
        return np.concatenate(outs)


class WithCache:
    def __init__(self) -> None:
        layer = pagedkv.Layer(
            query_heads=HEADS,
            kv_heads=1,
            head_dim=LORA + ROPE,
            value_dim=LORA,
            format="float32",
            latent=True,
        )
        self.cache = pagedkv.Cache([layer], memory="16MiB")
        self.sequences = [self.cache.sequence() for _ in BLOCK_OFFSETS]

    def attend(self, counts: list[int], q: Array, latent: Array) -> Array:
        folded = np.concatenate([np.einsum("thd,hld->thl", q[..., :DIM], UP_K), q[..., DIM:]], 2)
        with self.cache.step(dict(zip(self.sequences, counts, strict=True))) as step:
            out = step.attend(0, folded, latent[:, None], scale=SCALE)
        result: Array = np.einsum("thl,hld->thd", out, UP_V)
        return result


def main() -> None:
    with_operators, with_cache = WithOperators(), WithCache()
    for counts in [21, 5], [18, 40], [1, 1]:
        q = rng.standard_normal((sum(counts), HEADS, DIM + ROPE), np.float32)
        latent = rng.standard_normal((sum(counts), LORA + ROPE), np.float32)
        first, second = (way.attend(counts, q, latent) for way in (with_operators, with_cache))
        np.testing.assert_allclose(first, second, atol=1e-4, equal_nan=False)
        print(f"{counts} new tokens: the two ways differ by {np.abs(first - second).max():.0e}")


if __name__ == "__main__":
    main()
