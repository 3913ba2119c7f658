"""What a budget can hold, and how it relates to the limits of the process."""

import os
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import pagedkv
from binding import make_cache, make_layer, run_python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux")

PAGE_SIZE = 4
PAGE_BYTES = PAGE_SIZE * 2 * 2 * 16 * 4  # Of one layer.


def state_of(pages):
    return pagedkv.State(shape=(int(pages * PAGE_BYTES) // 4,), dtype="float32")


def grow(cache, names, count):
    """One step, which fills each sequence's new keys and its states with its number in `names`."""
    numbers = np.array(list(names.values()), np.float32)
    rows = np.repeat(numbers, count)[:, None, None] * np.ones((2, 16), np.float32)
    with cache.step(dict.fromkeys(names, count)) as step:
        for layer in range(len(cache._layers)):
            step.write(layer, rows, rows)
        for index, state in enumerate(cache._states):
            step.set_state(index, numbers[:, None] * np.ones(state.shape, np.float32))


def fill_together(cache, sequences, count):
    names = {cache.sequence(): number for number in range(1, sequences + 1)}
    while cache.fits(dict.fromkeys(names, count)):
        grow(cache, names, count)
    return names


def close_all_but(names, stride):
    for sequence, number in list(names.items()):
        if number % stride:
            sequence.close()
            del names[sequence]


def admit(cache, names):
    """Adds sequences of one token to `names` until no more fit, and returns how many did."""
    before = len(names)
    while cache.fits({(sequence := cache.sequence()): 1}):
        names[sequence] = 1000 + len(names)
        grow(cache, {sequence: names[sequence]}, 1)
    return len(names) - before


# The layers, the states, `rewind`, the tokens of a step, and the pages that one token takes.
HYBRIDS = {
    "a large state": ([make_layer()], [state_of(64)], 0, PAGE_SIZE, 65),
    "groups of two sizes": ([make_layer()] + [make_layer(window=2)] * 5, [], 0, PAGE_SIZE, 6),
    "small states": ([make_layer()], [state_of(1 / 4)], 10**6, 1, 1.25),
}


@pytest.mark.parametrize(
    ("hybrid", "stride"), [("a large state", 16), *((hybrid, 2) for hybrid in HYBRIDS)]
)
def test_what_closed_sequences_leave_serves_every_kind_of_page(hybrid, stride):
    layers, states, rewind, count, pages = HYBRIDS[hybrid]
    each = int(pages * PAGE_BYTES)
    cache = pagedkv.Cache(
        layers, states=states, memory=256 * each, page_size=PAGE_SIZE, rewind=rewind
    )
    names = fill_together(cache, 64, count)
    close_all_but(names, stride)
    allowed = cache.stats().free_bytes // each

    assert admit(cache, names) >= allowed - 2
    for sequence, number in names.items():
        for plane in sequence.read(0):
            np.testing.assert_array_equal(plane, np.full((len(sequence), 2, 16), number))


def test_the_spill_file_strands_nothing_either(tmp_path):
    each = 17 * PAGE_BYTES
    spill = pagedkv.Spill(tmp_path, size=96 * 16 * PAGE_BYTES)
    cache = make_cache(states=[state_of(16)], memory=4 * each, page_size=PAGE_SIZE, spill=spill)
    names = fill_together(cache, 16, PAGE_SIZE)
    close_all_but(names, 4)
    stats = cache.stats()
    allowed = (stats.free_bytes + 96 * 16 * PAGE_BYTES - stats.spilled_bytes) // each

    assert admit(cache, names) >= allowed - 2
    for sequence, number in names.items():
        np.testing.assert_array_equal(sequence.read(0)[0], np.full((len(sequence), 2, 16), number))


def test_out_of_pages_gives_the_bytes_and_blames_slabs_only_if_they_are_the_cause():
    # A slab is as large as the state, so it has room for one page and a half.
    state = 3 * PAGE_BYTES // 2
    cache = make_cache(states=[state_of(1.5)], memory=10 * state, page_size=PAGE_SIZE)
    sequence = cache.sequence()
    grow(cache, {sequence: 1}, 8 * PAGE_SIZE)
    used = 8 * PAGE_BYTES + state
    figures = f"hold {used} of {10 * state} bytes, with {10 * state - used} free and 0 cached"

    with pytest.raises(pagedkv.OutOfPages) as tied_up:
        cache.step({sequence: 1})
    assert f"{PAGE_BYTES + state} bytes, and live sequences {figures}" in str(tied_up.value)
    assert "tied up in partly used slabs" in str(tied_up.value)
    assert "open step" not in str(tied_up.value)
    with pytest.raises(pagedkv.OutOfPages) as too_much:
        cache.step({sequence: 5 * PAGE_SIZE})
    assert f"{5 * PAGE_BYTES + state} bytes, and live sequences {figures}" in str(too_much.value)
    assert "slab" not in str(too_much.value)


@pytest.mark.parametrize("origin", ["memory", "store", "record"])
@pytest.mark.parametrize("with_state", [False, True])
def test_a_reused_sequence_goes_back_as_far_as_the_manual_says(tmp_path, origin, with_state):
    def new_cache():
        return make_cache(
            make_layer(window=20),
            states=[state_of(1)] if with_state else [],
            page_size=PAGE_SIZE,
            rewind=10,
            model_id="model",
            stores=[pagedkv.DirectoryStore(tmp_path / "store")],
        )

    cache = new_cache()
    first = cache.sequence()
    for ids in (range(123), range(123, 130)):
        with cache.step({first: list(ids)}) as step:
            step.write(0, *np.zeros((2, len(ids), 2, 16), np.float32))
            if with_state:
                step.set_state(0, np.zeros((1, PAGE_BYTES // 4), np.float32))
    first.save(tmp_path / "record")
    cache.flush()
    cache = cache if origin == "memory" else new_cache()
    reused = cache.load(tmp_path / "record") if origin == "record" else cache.sequence(range(131))

    assert len(reused) == 130
    points = {reused.rewind_point(at) for at in range(120, 131)}
    if not with_state:
        assert points == set(range(120, 131))
    else:
        assert points == ({0, 130} if origin == "store" else {0, 123, 130})


@linux_only
def test_a_budget_above_the_memory_limit_gets_a_warning():
    physical = 1024 * int(re.search(r"MemTotal: *(\d+)", Path("/proc/meminfo").read_text())[1])
    with pytest.warns(RuntimeWarning, match=f"memory is {physical + 1} bytes") as caught:
        make_cache(memory=physical + 1)
    assert [warning.filename for warning in caught] == [sys.modules["binding"].__file__]
    limit = int(re.search(r"only (\d+)", str(caught[0].message))[1])
    assert 0 < limit <= physical
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        make_cache(memory=limit)
        make_cache(memory=physical + 1, device="external")


def test_the_adapter_takes_a_quarter_of_the_memory_limit(monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from pagedkv.transformers._device import default_memory

    monkeypatch.setattr(pagedkv._core, "memory_limit", lambda: 4 << 20)
    assert default_memory(torch.device("cpu")) == 1 << 20


@linux_only
@pytest.mark.parametrize(
    ("quota", "torch_threads", "forked", "expected"),
    [
        (2, 2, False, "torch's"),
        (2, 16, False, "shared"),
        (16, 32, False, "torch's"),  # With no quota, what the user told torch stands.
        (2, 16, True, 2),
        (4, 3, True, 3),
    ],
)
def test_torchs_threads_are_borrowed_unless_they_exceed_the_cpu_quota(
    monkeypatch, quota, torch_threads, forked, expected
):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    monkeypatch.setattr(pagedkv._core, "available_cpus", lambda: quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: torch_threads)
    monkeypatch.setattr(pagedkv._threads, "_in_forked_child", lambda: forked)
    threads, library = pagedkv._threads.default_threads()
    assert (threads or ("torch's" if library else "shared")) == expected


@linux_only
@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan maps terabytes")
def test_the_size_of_a_spill_is_not_charged_as_memory(tmp_path):
    output = run_python(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_DATA, (16 << 30, 16 << 30))  # As `ulimit -d` does.
        cache = make_cache(memory="32KiB", spill=pagedkv.Spill({str(tmp_path)!r}, size="64GiB"))
        sequence = filled(cache, 256)
        print(cache.stats().spilled_bytes)
    """)
    assert output == f"{32 << 10}\n"
