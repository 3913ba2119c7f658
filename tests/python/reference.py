"""Plain float64 attention, with no pages and no sharing: where expected values come from."""

import numpy as np


def as_float64(tensor):
    """A NumPy copy of an array or a torch tensor of any float type."""
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().double().numpy()
    return np.array(tensor, dtype=np.float64)


def rounded(tensor, format):
    """What a storage format keeps of float32 values: the nearest, ties to even."""
    values = as_float64(tensor).astype(np.float32)
    if format != "bfloat16":
        return values.astype(format).astype(np.float64)
    bits = values.view(np.uint32)
    bits = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
    return bits.view(np.float32).astype(np.float64)


def causal_mask(queries, keys, window=None, sinks=0):
    """[queries, keys]: what each of the last `queries` tokens sees."""
    own = np.arange(keys - queries, keys)[:, None]
    key = np.arange(keys)[None, :]
    visible = key <= own
    if window is not None:
        visible &= (key < sinks) | (own - key < window - sinks)
    return visible


def pattern_mask(tokens, ranges=(), window=None, chunk=None):
    """[tokens, tokens]: causal or in the same range, and within the window and the chunk."""
    own, key = np.ogrid[:tokens, :tokens]
    visible = key <= own
    for start, stop in ranges:
        visible[start:stop, start:stop] = True
    if window is not None:
        visible &= own - key < window
    if chunk is not None:
        visible &= own // chunk == key // chunk
    return visible


def attention(q, k, v, *, mask=None, scale=None, softcap=None, sink_logits=None, alibi_slopes=None):
    """(out, lse) for [tokens, heads, dim] tensors. Without `mask`, q is the causal tail of k."""
    q, k, v = as_float64(q), as_float64(k), as_float64(v)
    group = q.shape[1] // k.shape[1]
    k, v = np.repeat(k, group, axis=1), np.repeat(v, group, axis=1)
    scores = np.einsum("qhd,khd->qhk", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    if alibi_slopes is not None:
        distances = abs(np.arange(len(k) - len(q), len(k))[:, None, None] - np.arange(len(k)))
        scores = scores - as_float64(alibi_slopes)[:, None] * distances
    mask = causal_mask(len(q), len(k)) if mask is None else mask
    scores = np.where(mask[:, None, :], scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=2)
    if sink_logits is not None:
        lse = np.logaddexp(lse, as_float64(sink_logits))
    return np.einsum("qhk,khd->qhd", np.exp(scores - lse[..., None]), v), lse


def rotate(
    x, positions, *, theta=10000.0, scale=1.0, frequencies=None, dim=None, interleaved=False
):
    """RoPE on the leading `dim` channels of [tokens, heads, channels]."""
    x = as_float64(x)
    if frequencies is None:
        dim = dim or x.shape[2]
        frequencies = theta ** (-np.arange(0, dim, 2) / dim)
    pairs = np.arange(len(frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    angles = np.asarray(positions)[:, None, None] * scale * np.asarray(frequencies)
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    x[..., first], x[..., second] = turned.real, turned.imag
    return x
