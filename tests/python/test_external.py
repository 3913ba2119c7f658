"""device="external", where pagedkv does the bookkeeping, and the examples of the operators."""

import random
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import pagedkv
from pagedkv import ops

EXAMPLES = Path(__file__).parents[2] / "examples"
SHAPE = {"query_heads": 2, "kv_heads": 1, "head_dim": 16, "format": "float16"}
PAGE_SIZE = 4
PAGE_BYTES = PAGE_SIZE * 2 * 16 * 2


def external_cache(pages=16, **layer):
    layers = [pagedkv.Layer(**SHAPE, **layer)]
    return pagedkv.Cache(layers, memory=pages * PAGE_BYTES, page_size=PAGE_SIZE, device="external")


def test_the_table_is_what_flashinfer_and_the_operators_take():
    cache = external_cache()
    assert cache.page_count == 16
    parent = cache.sequence()
    with cache.step({parent: 6}) as step:
        first = step.page_table()
    a, b = first.indices.tolist()
    assert first.copies.shape == (0, 2)
    assert first.slots.tolist() == [4 * a, 4 * a + 1, 4 * a + 2, 4 * a + 3, 4 * b, 4 * b + 1]

    child, other = parent.fork(5), cache.sequence()
    with cache.step({child: 3, other: 1}) as step:
        table = step.page_table()
    _, c, d = table.indices.tolist()
    assert len({a, b, c, d}) == 4
    assert {name: (array.dtype, array.tolist()) for name, array in vars(table).items()} == {
        "copies": (np.int64, [[b, c]]),
        "slots": (np.int64, [4 * c + 1, 4 * c + 2, 4 * c + 3, 4 * d]),
        "indptr": (np.int32, [0, 2, 3]),
        "indices": (np.int32, [a, c, d]),
        "last_page_len": (np.int32, [4, 1]),
    }
    with pytest.raises(pagedkv.InvalidArgument, match="page_table"):
        step.page_table()


def run_step(cache, pool, histories, batch):
    """Stores a digest of each token's whole history, and checks all that the table shows."""
    grown = {sequence: histories[sequence] + ids for sequence, ids in batch.items()}
    digests = {s: [hash(tuple(h[: i + 1])) for i in range(len(h))] for s, h in grown.items()}
    step = cache.step(batch)
    table = step.page_table()
    ops.swap_blocks(pool, pool, table.copies)
    pool.reshape(-1)[table.slots] = [d for s in batch for d in digests[s][len(s) :]]
    shown = []
    for i, sequence in enumerate(batch):
        seen = pool[table.indices[table.indptr[i] : table.indptr[i + 1]]].ravel()
        seen = seen[: len(seen) - PAGE_SIZE + table.last_page_len[i]].tolist()
        assert seen == digests[sequence][-len(seen) :]
        shown.append(len(seen) - len(batch[sequence]))
    return step, grown, shown


@pytest.mark.parametrize("window", [None, 6])
def test_fork_truncate_reuse_and_eviction_keep_every_history(window):
    rng, cache = random.Random(0), external_cache(24, window=window)
    pool, histories, past = np.zeros((cache.page_count, PAGE_SIZE), np.int64), {}, [[0]]
    for _ in range(1500):
        action = rng.choice(["new", "fork", "truncate", "close", "step", "step"])
        if action == "new" or not histories:
            prompt = [*rng.choice(past), 0]
            sequence = cache.sequence(prompt)
            histories[sequence] = prompt[: len(sequence)]
            continue
        sequence = rng.choice(list(histories))
        at = sequence.rewind_point(rng.randint(0, len(sequence)))
        if action == "close" or len(histories) > 6:
            past.append(histories.pop(sequence))
            sequence.close()
        elif action == "fork":
            histories[sequence.fork(at)] = histories[sequence][:at]
        elif action == "truncate":
            sequence.truncate(at)
            histories[sequence] = histories[sequence][:at]
        else:
            members = rng.sample(list(histories), min(len(histories), 3))
            batch = {member: rng.choices([0, 1], k=rng.randint(1, 7)) for member in members}
            if not cache.fits(batch):
                continue
            step, grown, shown = run_step(cache, pool, histories, batch)
            for member, earlier in zip(members, shown, strict=True):
                needed = min(len(member), window - 1) if window else len(member)
                assert needed <= earlier < needed + PAGE_SIZE
            if rng.random() < 0.15:
                step.abort()
            else:
                step.commit()
                histories |= grown
    assert cache.stats().hit_tokens > 50 and cache.stats().evicted_pages > 50


def test_pages_cost_no_memory_and_run_out_exactly():
    assert external_cache(2**30).page_count == 2**30
    cache = external_cache(3)
    sequence = cache.sequence()
    with pytest.raises(pagedkv.OutOfPages):
        cache.step({sequence: 13})
    with cache.step({sequence: 12}) as step:
        assert sorted(step.page_table().slots) == list(range(12))


def test_what_needs_the_bytes_is_refused_by_name():
    cache, x = external_cache(), np.zeros((2, 1, 16), np.float32)
    sequence = cache.sequence()
    with cache.step({sequence: 2}) as step:
        with pytest.raises(pagedkv.InvalidArgument, match=r"^write: .*external"):
            step.write(0, x, x)
        with pytest.raises(pagedkv.InvalidArgument, match=r"^attend: .*external"):
            step.attend(0, np.zeros((2, 2, 16), np.float32), x, x)
    for name, call in {
        "read": lambda: sequence.read(0),
        "slide": lambda: sequence.slide(4, sinks=1),
        "keep": lambda: sequence.keep([(0, 1)]),
        "parents": lambda: cache.step({sequence: 3}, parents={sequence: [-1, 0, 0]}),
    }.items():
        with pytest.raises(pagedkv.InvalidArgument, match=f"{name}.*external"):
            call()
    assert len(sequence) == 2


@pytest.mark.parametrize(
    ("second", "states", "name"),
    [
        ({"window": 8}, [], "window"),
        ({"latent": True, "value_dim": 8}, [], "latent"),
        ({"rope": pagedkv.Rope()}, [], "rope"),
        ({}, [pagedkv.State([2], "float32")], "states"),
    ],
)
def test_mixed_layer_kinds_are_refused_by_name(second, states, name):
    layers = [pagedkv.Layer(**SHAPE), pagedkv.Layer(**SHAPE, **second)]
    with pytest.raises(pagedkv.InvalidArgument, match=f"external.*{name}"):
        pagedkv.Cache(layers, memory="1MiB", states=states, device="external")


def test_a_cache_with_its_own_pages_hands_out_none():
    cache = pagedkv.Cache([pagedkv.Layer(**SHAPE)], memory="1MiB")
    with pytest.raises(pagedkv.InvalidArgument, match=r"page_count.*external"):
        _ = cache.page_count
    with pytest.raises(pagedkv.InvalidArgument, match=r"page_table.*external"):
        cache.step({cache.sequence(): 1}).page_table()


def test_the_engine_example_matches_dense_attention_and_shares_its_pages(capsys):
    runpy.run_path(str(EXAMPLES / "external_engine.py"), run_name="__main__")
    stages = re.findall(r"(\d+) tokens in (\d+) pages", capsys.readouterr().out)
    assert [int(tokens) for tokens, _ in stages] == [169, 784, 820, 1525, 1557, 0]
    # A fork that copies its partial page at once takes 13, 33, 34, 56 and 58. Here two of the
    # children fill up the last page of a parent that never grows again.
    assert [int(pages) for _, pages in stages] == [13, 31, 32, 54, 56, 0]


def test_the_mla_example_matches_a_latent_layer(capsys):
    runpy.run_path(str(EXAMPLES / "mla_operators.py"), run_name="__main__")
    errors = [float(error) for error in re.findall(r"differ by (\S+)", capsys.readouterr().out)]
    assert len(errors) == 3 and max(errors) < 1e-4
