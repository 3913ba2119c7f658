"""Chunked layers, bidirectional ranges and ALiBi, against masks that are written out in full."""

import numpy as np
import pytest

import pagedkv
from binding import append, assert_close, filled, make_cache, make_layer, random_qkv
from reference import attention, pattern_mask

SLOPES = np.float32([0.5, 0.25, 0.125, 0])
RANGES = [(2, 9), (9, 12), (20, 30)]


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("piece", [1, 7, 30])
def test_a_chunked_layer_sees_its_own_chunk_however_it_is_fed(piece, window):
    q, k, v = random_qkv(30)
    cache = make_cache(make_layer(chunk=8, window=window), page_size=4)
    sequence = cache.sequence()
    pieces = [slice(start, start + piece) for start in range(0, 30, piece)]
    out = np.concatenate([append(cache, sequence, q[at], k[at], v[at]) for at in pieces])
    assert_close(out, attention(q, k, v, mask=pattern_mask(30, window=window, chunk=8))[0])
    with pytest.raises(pagedkv.InvalidArgument, match=r"\[23, 30\) of layer 0 are gone.*chunk"):
        sequence.read(0, 23)


@pytest.mark.parametrize("bounds", [{}, {"window": 5}, {"chunk": 8}])
def test_tokens_of_a_range_see_one_another_unless_the_call_is_causal(bounds):
    q, k, v = random_qkv(35)
    cache = make_cache(make_layer(**bounds))
    sequence = cache.sequence()
    append(cache, sequence, q[:5], k[:5], v[:5])
    ranges = [range(20, 30), (2, 9), [9, 12], (4, 4), (15, 16)]
    with cache.step({sequence: 30}, bidirectional={sequence: ranges}) as step:
        out = step.attend(0, q[5:], k[5:], v[5:])
        causal = step.attend(0, q[5:], ignore_bidirectional=True)
        sloped = step.attend(0, q[5:], alibi_slopes=SLOPES)
    mask = pattern_mask(35, np.add(RANGES, 5), **bounds)[5:]
    assert_close(out, attention(q[5:], k, v, mask=mask)[0])
    assert_close(causal, attention(q[5:], k, v, mask=pattern_mask(35, **bounds)[5:])[0])
    assert_close(sloped, attention(q[5:], k, v, mask=mask, alibi_slopes=SLOPES)[0])


def test_nothing_ends_inside_a_range():
    cache = make_cache()
    sequence = cache.sequence()
    with cache.step({sequence: range(30)}, bidirectional={sequence: RANGES}) as step:
        step.attend(0, *random_qkv(30))
        with pytest.raises(pagedkv.CannotRewind, match=r"accepts 21 tokens.*starts at 20"):
            step.commit({sequence: range(21)})
    assert [sequence.rewind_point(at) for at in (2, 8, 9, 11, 29, 30)] == [2, 2, 9, 9, 20, 30]
    with pytest.raises(pagedkv.CannotRewind, match=r"at is 5, inside the .* \[2, 9\).* is 2$"):
        sequence.fork(5)
    assert len(cache.sequence([*range(25), *range(100, 110)])) == 20
    assert len(cache.sequence(range(31))) == 30


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ([(1, 5)], r"range \[1, 5\); start and stop count its new tokens.* 0 to 4"),
        ([(-1, 2)], r"range \[-1, 2\)"),
        ([(3, 2)], r"range \[3, 2\)"),
        ([(2, 4), (0, 3)], r"\[0, 3\) and \[2, 4\), which overlap"),
        ([(1, 2, 3)], r"step: a range is \(1, 2, 3\); pass \(start, stop\)"),
        ((0, 2), r"step: a range is 0; pass \(start, stop\)"),
        (3, r"a value of bidirectional is 3; pass a list of \(start, stop\)"),
    ],
)
def test_bad_ranges_are_named(ranges, message):
    cache = make_cache()
    sequence = filled(cache, 10)
    with pytest.raises(pagedkv.InvalidArgument, match=message):
        cache.step({sequence: 4}, bidirectional={sequence: ranges})


def test_ranges_are_refused_where_they_cannot_work():
    cache, external = make_cache(), make_cache(device="external")
    sequence, books = cache.sequence(), external.sequence()
    with pytest.raises(pagedkv.InvalidArgument, match="bidirectional ranges and parents"):
        cache.step({sequence: 2}, parents={sequence: [-1, -1]}, bidirectional={sequence: [(0, 2)]})
    with pytest.raises(pagedkv.InvalidArgument, match="bidirectional names a sequence that is not"):
        cache.step({sequence: 2}, bidirectional={cache.sequence(): [(0, 2)]})
    with pytest.raises(pagedkv.InvalidArgument, match=r'bidirectional ranges.*"external"'):
        external.step({books: 2}, bidirectional={books: [(0, 2)]})


def test_bad_chunks_and_slopes_are_named():
    def refused(message, *layers, **options):
        with pytest.raises(pagedkv.InvalidArgument, match=message):
            pagedkv.Cache(layers, memory="1MiB", **options)

    refused("layer 0: chunk is 0; it must be at least 1", make_layer(chunk=0))
    refused("layer 1: chunk differs", make_layer(chunk=4), make_layer(shares=0))
    refused("differs from layer 0 in chunk", make_layer(), make_layer(chunk=4), device="external")
    cache = make_cache()
    with pytest.raises(pagedkv.InvalidArgument, match=r"alibi_slopes has shape \[3\]"):
        append(cache, cache.sequence(), *random_qkv(2), alibi_slopes=SLOPES[:3])
