import errno
import fcntl
import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import pagedkv
from binding import run_python

BLOCK = 4096


def occupied(folder):
    return sum(-(-path.stat().st_size // BLOCK) * BLOCK for path in folder.iterdir())


def fill(store, keys, size=BLOCK):
    for key in keys:
        assert store.put([key], [key.encode().ljust(size)]) == [True]


def test_files_are_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        fill(pagedkv.DirectoryStore(tmp_path / "a" / "store"), "xy")
    finally:
        os.umask(before)
    folder = tmp_path / "a" / "store"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def test_forgets_what_was_used_longest_ago_and_probes_do_not_count(tmp_path):
    store = pagedkv.DirectoryStore(tmp_path, size=41 * BLOCK)
    fill(store, "abcd", 10 * BLOCK)
    store.get(["a"])
    store.contains(["b"])
    fill(store, "e", 5 * BLOCK)
    assert store.contains(list("abcde")) == [True, False, True, True, True]


def test_the_end_of_a_batch_goes_before_its_start(tmp_path):
    store = pagedkv.DirectoryStore(tmp_path, size=41 * BLOCK)
    store.put(list("abcd"), [bytes(10 * BLOCK)] * 4)
    fill(store, "e", 5 * BLOCK)
    assert store.contains(list("abcd")) == [True, True, True, False]


@pytest.mark.parametrize("ledger", [None, b"", bytes(16)])
def test_counts_what_earlier_runs_left(tmp_path, ledger):
    fill(pagedkv.DirectoryStore(tmp_path), map(str, range(30)))
    store = pagedkv.DirectoryStore(tmp_path, size=20 * BLOCK)
    assert occupied(tmp_path) <= 20 * BLOCK
    assert store.contains(["0", "29"]) == [False, True]
    if ledger is not None:
        (tmp_path / ".pagedkv-ledger").write_bytes(ledger)
    for key in "abcdefgh":
        fill(store, [key])
        assert 15 * BLOCK <= occupied(tmp_path) <= 20 * BLOCK


def test_processes_share_a_directory_within_its_size(tmp_path):
    script = f"""
        import fcntl, pathlib
        folder = pathlib.Path({str(tmp_path)!r})
        store = pagedkv.DirectoryStore(folder, size=200_000)
        for n in np.random.default_rng(SEED).integers(60, size=200).tolist():
            value = bytes([n]) * (300 * n)
            assert store.get([str(n)])[0] in (None, value)
            assert store.put([str(n)], [value]) == [True]
            with open(folder / ".pagedkv-ledger") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                assert sum(p.stat().st_size for p in folder.glob("*.pagedkv")) <= 200_000
    """
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_python, [script.replace("SEED", seed) for seed in "123"]))
    assert 100_000 < occupied(tmp_path) <= 200_000


def test_leaves_other_files_but_not_those_of_killed_writers(tmp_path):
    names = ["notes.txt", ".pagedkv-new-abandoned", ".pagedkv-new-in-use"]
    for name in names:
        (tmp_path / name).write_bytes(bytes(10 * BLOCK))
    for name in names[:2]:
        os.utime(tmp_path / name, (0, 0))
    fill(pagedkv.DirectoryStore(tmp_path, size=3 * BLOCK), "abcd")
    assert [(tmp_path / name).exists() for name in names] == [True, False, True]


def test_a_value_beyond_the_size_fails_alone_and_evicts_nothing(tmp_path):
    store = pagedkv.DirectoryStore(tmp_path, size=4 * BLOCK)
    assert store.put(["a", "big"], [b"1", bytes(4 * BLOCK)]) == [True, False]
    with pytest.raises(pagedkv.IoError, match="does not fit in size=16384"):
        store.put(["big"], [bytes(4 * BLOCK)])
    assert store.get(["a", "big"]) == [b"1", None]


def test_old_entries_make_room_on_a_disk_that_is_smaller_than_the_size(tmp_path):
    mount = 'mount -t tmpfs -o size=1m none "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode != 0:
        pytest.skip("needs to mount a small disk in a namespace of its own")
    script = f"""if True:
        import sys; sys.path[:] = {sys.path!r}
        import errno, pagedkv
        store = pagedkv.DirectoryStore({str(tmp_path)!r}, size="1GiB")
        keys = [str(n) for n in range(40)]
        for key in keys:
            assert store.put([key], [key.encode().ljust(100_000)]) == [True]
        try:
            sys.exit(store.put(["larger-than-the-disk"], [bytes(2**21)]))
        except pagedkv.IoError as error:
            assert error.errno == errno.ENOSPC
        assert not any(store.contains(keys[:30]))
        assert store.get(keys[32:]) == [key.encode().ljust(100_000) for key in keys[32:]]
    """
    subprocess.run([*on_small_disk, sys.executable, "-c", script], check=True)


def test_goes_on_after_its_directory_is_deleted_or_the_process_moves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = pagedkv.DirectoryStore("store/")
    fill(store, "a")
    monkeypatch.chdir(tmp_path.parent)
    shutil.rmtree(tmp_path / "store")
    assert store.get(["a"]) == [None]
    fill(store, "a")
    assert (tmp_path / "store" / "a.pagedkv").exists()


def test_does_not_wait_for_ever_on_a_stuck_process(tmp_path):
    store = pagedkv.DirectoryStore(tmp_path)
    fill(store, "a", 1)
    with open(tmp_path / ".pagedkv-ledger") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert store.get(["a"]) == [b"a"]
        with pytest.raises(pagedkv.IoError, match="cannot lock") as caught:
            store.put([str(n) for n in range(1000)], [b""] * 1000)
    assert caught.value.errno == errno.ETIMEDOUT
    fill(store, "b")


def test_refuses_bad_arguments(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(pagedkv.IoError, match="file: Not a directory"):
        pagedkv.DirectoryStore(tmp_path / "file")
    for path, size in [("", 10**6), (None, 10**6), ("a\0b", 10**6), (tmp_path, 0), (tmp_path, "x")]:
        with pytest.raises(pagedkv.InvalidArgument, match=r"DirectoryStore: (path|size)"):
            pagedkv.DirectoryStore(path, size=size)
    store = pagedkv.DirectoryStore(tmp_path)
    assert store.put(["/" * 80, "x" * 240], [b"", b""]) == [True, True]
    with pytest.raises(pagedkv.InvalidArgument, match="241 bytes is too long"):
        store.put(["a", "x" * 241], [b"", b""])
    assert store.contains(["a"]) == [False]
