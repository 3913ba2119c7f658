"""How a cache with pending writes ends: dropped, collected, at exit and in a worker.

Most run in a process of their own, which an alarm ends if it hangs.
"""

import gc
import threading
import time
import weakref

import pytest

import pagedkv
from binding import run_python
from dict_store import DictStore
from toy import Toy, layer

PRELUDE = """
import gc, os, signal, threading, time, weakref
from dict_store import DictStore
from toy import *
signal.alarm(120)
toy = Toy([layer()])

def hit(store, tokens):
    return len(toy.cache(stores=[store]).sequence(range(tokens + 1)))

def eventually(condition):
    while not condition():
        time.sleep(0.01)

class Locked(DictStore):
    lock = threading.Lock()
    def put(self, keys, values):
        with self.lock:
            self.inside()
            return super().put(keys, values)
    def inside(self):
        pass
"""


def test_the_collector_may_free_a_cache_inside_a_store_that_it_shares():
    script = """
        gc.disable()
        store, go = Locked(), threading.Event()
        entered = threading.Event()
        store.inside = lambda: (entered.set(), go.wait(), gc.collect())
        other, doomed = toy.cache(stores=[store]), toy.cache(stores=[store])
        toy.serve(other, range(5000, 5064))
        entered.wait()
        toy.serve(doomed, range(200))
        doomed.cycle = doomed
        gone = weakref.ref(doomed)
        del doomed
        go.set()
        other.flush()
        assert gone() is None
        eventually(lambda: hit(store, 200) == 200)
    """
    run_python(script, PRELUDE)


@pytest.mark.parametrize("how", ["del cache", "cache.cycle = cache; del cache; gc.collect()"])
def test_a_cache_may_be_dropped_under_the_lock_of_its_store(how):
    script = f"""
        store = Locked()
        cache = toy.cache(stores=[store])
        with store.lock:
            toy.serve(cache, range(200))
            {how}
            assert not store.entries
        eventually(lambda: hit(store, 200) == 200)
    """
    run_python(script, PRELUDE)


def test_exit_waits_for_the_writes_of_a_collected_cache():
    script = """
        class Printer(DictStore):
            def put(self, keys, values):
                time.sleep(0.3)
                return [print(key) is None for key in keys]

        cache = toy.cache(stores=[Printer()])
        toy.serve(cache, range(128))
        cache.cycle = cache
        del cache
        gc.collect()
    """
    assert len(run_python(script, PRELUDE).split()) == 2


@pytest.mark.parametrize("refers_back", [False, True])
@pytest.mark.parametrize("pending", ["blocks", "last tokens"])
def test_the_files_of_a_store_stay_open_for_its_last_writes(pending, refers_back, tmp_path):
    script = f"""
        class Journal(DictStore):
            def __init__(self):
                self.entries, self.file = entries, open({str(tmp_path / "journal")!r}, "w")
            def put(self, keys, values):
                self.file.write("put")
                return super().put(keys, values)

        gc.disable()
        sys.setswitchinterval(1000)
        entries = {{}}
        store = Journal()
        cycle = [toy.cache(stores=[store])]
        cycle += [cycle, cycle[0].sequence()]
        store.owner = cycle if {refers_back} else None
        tokens = {200 if pending == "blocks" else 9}
        with cycle[0].step({{cycle[2]: range(tokens)}}) as step:
            step.write(0, *toy.inputs(0, range(tokens)))
        del cycle, step, store
        eventually(lambda: gc.collect() >= 0 and Journal not in map(type, gc.get_objects()))
        reader = DictStore()
        reader.entries = entries
        assert hit(reader, tokens) == tokens
    """
    run_python(script, PRELUDE)


class Owner:
    def __init__(self, entries, before_put=lambda: None):
        class Store(DictStore):
            def put(self, keys, values):
                before_put()
                return super().put(keys, values)

        self.store = Store()
        self.store.entries, self.store.owner = entries, self
        self.toy = Toy([layer()])
        self.cache = self.toy.cache(stores=[self.store])
        self.sequence, _ = self.toy.serve(self.cache, range(200))


def is_alive(kind):
    gc.collect()
    return any(type(thing) is kind for thing in gc.get_objects())


def test_a_store_that_refers_to_the_owner_of_its_cache_is_collected():
    owner = Owner({})
    owner.cache.flush()
    references = [weakref.ref(thing) for thing in (owner, owner.store, owner.cache)]
    del owner
    assert not is_alive(Owner)
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("busy", [False, True])
def test_such_a_cycle_first_finishes_its_writes(busy):
    store, go = DictStore(), threading.Event()
    owner = Owner(store.entries, go.wait if busy else lambda: None)
    if not busy:
        owner.cache.flush()
    for token in range(200, 203):  # These are written only as the sequence ends.
        owner.toy.run(owner.cache, owner.sequence, [token])
    del owner
    gc.collect()
    go.set()
    deadline = time.monotonic() + 60
    while is_alive(Owner):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(Toy([layer()]).cache(stores=[store]).sequence(range(204))) == 203


def test_exit_gives_up_on_a_store_at_its_first_failure():
    script = """
        class Failing(DictStore):
            def put(self, keys, values):
                exiting.wait()
                time.sleep(0.5)
                print("put")
                raise OSError("down")

        import atexit
        exiting = threading.Event()
        atexit.register(exiting.set)
        toy = Toy([layer(kv_heads=4, head_dim=512)])
        cache = toy.cache(stores=[Failing()])
        with cache.step({cache.sequence(): range(3000)}) as step:  # 23 MiB, in calls of 4 MiB.
            rows = np.ones((3000, 4, 512), np.float16)
            step.write(0, rows, rows)
    """
    assert run_python(script, PRELUDE).split() == ["put"]


@pytest.mark.parametrize("store", ["Locked()", "pagedkv.DirectoryStore(folder)"])
def test_ctrl_c_ends_the_wait_at_exit(store, tmp_path):
    script = f"""
        import atexit, fcntl
        folder = {str(tmp_path)!r}
        store = {store}
        pagedkv.DirectoryStore(folder).put(["first"], [b""])
        ledger = os.open(folder + "/.pagedkv-ledger", os.O_RDWR)
        fcntl.flock(ledger, fcntl.LOCK_EX)
        Locked.lock.acquire()
        cache = toy.cache(stores=[store])
        toy.serve(cache, range(200))

        def report(unraisable):
            print(unraisable.exc_type.__name__, cache.stats().store_errors)

        def interrupt():
            exiting.wait()
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGINT)

        sys.unraisablehook = report
        signal.signal(signal.SIGINT, signal.default_int_handler)
        exiting = threading.Event()
        threading.Thread(target=interrupt, daemon=True).start()
        atexit.register(exiting.set)
    """
    # No error has been counted, so the ledger's own deadline had not yet passed.
    assert run_python(script, PRELUDE).split() == ["KeyboardInterrupt", "0"]


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("made", ["at import", "in the worker"])
def test_a_worker_of_multiprocessing_finishes_its_writes(method, made, tmp_path):
    if (method, made) == ("fork", "at import"):
        made = "in a pool"
    program = tmp_path / "program.py"
    program.write_text(f"""
import multiprocessing, time
from toy import *

class Slow(pagedkv.DirectoryStore):
    def put(self, keys, values):
        time.sleep(0.2)
        return super().put(keys, values)

toy = Toy([layer()])
def make():
    return toy.cache(stores=[Slow({str(tmp_path / "store")!r})])
cache = make() if {made == "at import"} else None

def work():
    global cache
    cache = cache or make()
    with cache.step({{cache.sequence(): range(5000)}}) as step:
        step.write(0, *toy.inputs(0, range(5000)))

if __name__ == "__main__":
    context = multiprocessing.get_context({method!r})
    if {made == "in a pool"}:
        worker = context.Pool(1)
        worker.apply(work)
        worker.close()
    else:
        worker = context.Process(target=work)
        worker.start()
    worker.join()
""")
    run_python(f"import runpy; runpy.run_path({str(program)!r}, run_name='__main__')", "")
    cache = Toy([layer()]).cache(stores=[pagedkv.DirectoryStore(tmp_path / "store")])
    assert len(cache.sequence(range(5001))) == 5000


@pytest.mark.parametrize("early", [False, True])
def test_so_does_a_thread_that_outlives_the_function_of_a_worker(early, tmp_path):
    script = f"""
        import multiprocessing.util
        from concurrent.futures import ThreadPoolExecutor

        class Slow(pagedkv.DirectoryStore):
            def put(self, keys, values):
                time.sleep(0.2)
                return super().put(keys, values)

        def make():
            caches.append(toy.cache(stores=[Slow({str(tmp_path)!r})]))

        def commit():
            time.sleep(0.2)
            caches or make()
            toy.serve(caches[0], range(200))

        def work():
            {early} and make()
            pool.submit(commit)  # Its thread ends only when the worker tells it to.

        caches, pool = [], ThreadPoolExecutor(1)
        {early} and toy.cache(stores=[DictStore()])
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        assert hit(pagedkv.DirectoryStore({str(tmp_path)!r}), 200) == 200
    """
    run_python(script, PRELUDE)


@pytest.mark.parametrize("call", ["cache.stats()", "cache.fits({sequence: 1})"])
def test_calls_that_may_wait_for_the_writer_release_the_gil(call):
    script = f"""
        cache = toy.cache(stores=[DictStore()])
        sequence, may_run, ran = cache.sequence(), threading.Event(), threading.Event()
        sys.setswitchinterval(1000)  # Only a call that releases the GIL lets the other thread in.
        threading.Thread(target=lambda: may_run.wait() and ran.set()).start()
        may_run.set()
        for _ in range(1_000_000):
            {call}
            if ran.is_set():
                break
        print(ran.is_set())
    """
    assert run_python(script, PRELUDE) == "True\n"
