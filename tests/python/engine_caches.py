"""Random caches for a `Batch`, in the formats and the layouts that engines use."""

import numpy as np
import torch

from engine_batches import pick
from tensors import bits


def laid_out(rng, layout, cache, is_key):
    """`cache`, which is [blocks, block_size, heads, dim], as another engine would hold it."""
    if layout == "x-split" and is_key:
        x = pick(rng, *(n for n in (1, 4, 8, 16) if cache.shape[3] % n == 0))
        return cache.unflatten(3, (-1, x)).permute(0, 2, 3, 1, 4).contiguous()
    if layout == "x-split":
        return cache.permute(0, 2, 3, 1).contiguous()
    if layout == "padded":
        return torch.cat([cache, cache[..., :1]], dim=3).repeat(1, 1, 2, 1)[
            :, :, : cache.shape[2], :-1
        ]
    order = {"NHD": [0, 1, 2, 3], "HND": [0, 2, 1, 3], "any": rng.permutation(4).tolist()}[layout]
    return cache.permute(order).contiguous().permute(np.argsort(order).tolist())


def random_cache(rng, batch, heads, dim, dtype):
    """The cache with NaN in every unseen slot, its scale, and its rows in float64."""
    rows = torch.from_numpy(rng.normal(size=(len(batch.seen), heads, dim))).to(dtype)
    scale, exact = None, rows.double().numpy().copy()
    if dtype.itemsize == 1:
        scale = pick(rng, torch.tensor(0.7), torch.from_numpy(0.5 + rng.random(heads, np.float32)))
        exact *= scale.double().numpy().reshape(-1, 1)
    bits(rows)[~batch.seen] = 255 if dtype.itemsize == 1 else -1
    return rows.unflatten(0, (batch.blocks, batch.block_size)), scale, exact


def random_q8_0(rng, batch, heads, dim):
    """The cache with a scale of NaN in every unseen slot, and its rows in float64."""
    groups = np.empty((len(batch.seen), heads, dim // 32), [("scale", "f2"), ("codes", "i1", 32)])
    groups["scale"] = rng.normal(size=groups.shape) / 100
    groups["codes"] = rng.integers(-128, 128, size=(*groups.shape, 32))
    exact = groups["codes"] * groups["scale"].astype(np.float64)[..., None]
    groups["scale"][~batch.seen] = np.nan
    rows = torch.from_numpy(groups.view(np.uint8))
    return rows.unflatten(0, (batch.blocks, batch.block_size)), exact.reshape(-1, heads, dim)
