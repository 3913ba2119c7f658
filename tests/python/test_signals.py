"""Signals during long calls. Each test has a process of its own, and an alarm in case it hangs."""

import pytest

from binding import run_python

PRELUDE = """
import os, signal, threading, time
import pytest
from binding import *
from dict_store import DictStore
from reference import attention
from toy import Toy, assert_same_bits, layer
signal.alarm(200)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
if hasattr(os, "sched_setaffinity"):  # On many cores, a long call would be over too soon.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

def signal_when(condition, number=signal.SIGINT):
    def send():
        while not condition():
            time.sleep(0.001)
        os.kill(os.getpid(), number)
    threading.Thread(target=send, daemon=True).start()

def long_step(tokens=60_000, **options):
    '''Its attention takes far longer than a signal needs. `out` shows how far it has come.'''
    cache = make_cache(memory="64MiB", **options)
    sequence, (q, k, v) = filled(cache, 10), random_qkv(tokens, 1)
    out = np.full_like(q, np.nan)
    return cache, sequence, cache.step({sequence: tokens}), (q, k, v), out

def has_begun(out):
    return lambda: not np.isnan(out[::16, :, 0]).all()
"""


@pytest.mark.parametrize(("threads", "prepare"), [(1, ""), (3, ""), (None, "import torch")])
def test_ctrl_c_stops_attend_and_loses_nothing(threads, prepare):
    script = f"""
        {prepare}
        cache, sequence, step, qkv, out = long_step(threads={threads})
        before = sequence.read(0)
        signal_when(has_begun(out))
        with pytest.raises(KeyboardInterrupt), step:
            step.attend(0, *qkv, out=out)
        assert np.isnan(out).mean() > 0.5
        assert not step.is_open and len(sequence) == 10
        assert_same_bits(sequence.read(0), before)
        first, more = random_qkv(10), random_qkv(300, 2)
        expected = attention(*map(np.concatenate, zip(first, more)))[0][10:]
        assert_close(append(cache, sequence, *more), expected)
    """
    run_python(script, PRELUDE)


def test_ctrl_c_stops_attention_on_the_memory_of_an_engine():
    script = """
        q, k, v = random_qkv(60_000)
        out = np.full_like(q, np.nan)
        plan = pagedkv.ops.plan_attention([0, 60_000], [60_000], [[0]], 60_000)
        signal_when(has_begun(out))
        with pytest.raises(KeyboardInterrupt):
            pagedkv.ops.paged_attention(plan, q, k[None], v[None], out=out)
        assert np.isnan(out).mean() > 0.5
    """
    run_python(script, PRELUDE)


def test_a_handler_that_returns_may_use_the_cache_and_changes_no_result(tmp_path):
    script = f"""
        def handle(*_):
            if not has_begun(out)() or not np.isnan(out).any():
                return
            assert "open" in repr(step)
            with pytest.raises(pagedkv.InvalidArgument, match="interrupted an attend"):
                step.commit()
            sequence.save({str(tmp_path / "saved")!r})
            assert_close(append(cache, cache.sequence(), *small), attention(*small)[0])
            handled.append(True)

        def watch():  # It asks with the GIL in hand, while the step is busy.
            while not handled:
                repr(step)

        handled, small, tokens = [], random_qkv(300), 4000
        while not handled:  # The step must outlast the time between two checks.
            cache, sequence, step, qkv, out = long_step(tokens, threads=2)
            threading.Thread(target=watch, daemon=True).start()
            signal.signal(signal.SIGUSR1, handle)
            signal_when(has_begun(out), signal.SIGUSR1)
            step.attend(0, *qkv, out=out)
            tokens *= 2
        assert_same_bits([out], [step.attend(0, qkv[0])])
    """
    run_python(script, PRELUDE)


def test_a_handler_may_abort_the_step_that_it_interrupted():
    script = """
        def handle(*_):
            step.abort()
            assert not step.is_open
            sys.exit(3)

        cache, sequence, step, qkv, out = long_step()
        signal.signal(signal.SIGTERM, handle)
        signal_when(has_begun(out), signal.SIGTERM)
        with pytest.raises(SystemExit, match="3"):
            step.attend(0, *qkv, out=out)
        assert np.isnan(out).mean() > 0.5
        sequence.close()
        assert cache.stats().used_bytes == 0
    """
    run_python(script, PRELUDE)


@pytest.mark.parametrize("call", ["cache.flush()", "cache.prefetch(range(900, 999)).wait()"])
def test_ctrl_c_stops_a_wait_for_a_store_and_loses_nothing(call):
    script = f"""
        class Slow(DictStore):
            def contains(self, keys):
                return go.wait() and super().contains(keys)
            def put(self, keys, values):
                return go.wait() and super().put(keys, values)

        toy, store, go = Toy([layer()]), Slow(), threading.Event()
        cache = toy.cache(stores=[store])
        toy.run(cache, cache.sequence(), range(200))
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            {call}
        go.set()
        cache.flush()
        assert len(toy.cache(stores=[store]).sequence(range(201))) == 200
    """
    run_python(script, PRELUDE)


def test_ctrl_c_stops_a_built_in_store(tmp_path):
    script = f"""
        import fcntl, socket
        directory = pagedkv.DirectoryStore({str(tmp_path)!r})
        fcntl.flock(os.open({str(tmp_path / ".pagedkv-ledger")!r}, os.O_RDWR), fcntl.LOCK_EX)
        silent = socket.create_server(("127.0.0.1", 0))
        valkey = pagedkv.ValkeyStore(f"valkey://127.0.0.1:{{silent.getsockname()[1]}}?timeout=300")
        cache = Toy([layer()]).cache(stores=[valkey])
        for call in (lambda: directory.put(["key"], [b""]), lambda: cache.sequence(range(99))):
            with pytest.raises(KeyboardInterrupt) as caught:
                threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
                call()
            assert caught.value.__context__ is None
        assert cache.stats().store_errors == 0
    """
    run_python(script, PRELUDE)


@pytest.mark.parametrize("method", ["contains", "get"])
@pytest.mark.parametrize(
    ("action", "error"),
    [
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(100)", "SystemExit"),
        ("raise GeneratorExit", "GeneratorExit"),
    ],
)
def test_what_is_no_exception_leaves_a_look_up(method, action, error):
    script = f"""
        def interrupted(keys):
            {action}

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        toy, store = Toy([layer()]), DictStore()
        toy.serve(toy.cache(stores=[store]), range(200))
        cache = toy.cache(stores=[store])
        store.{method} = interrupted
        with pytest.raises({error}):
            cache.sequence(range(201))
        stats = cache.stats()
        assert (stats.used_bytes, stats.store_errors, stats.lookup_tokens) == (0, 0, 0)
        del store.{method}
        assert len(cache.sequence(range(201))) == 200
    """
    run_python(script, PRELUDE)
