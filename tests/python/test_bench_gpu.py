"""The GPU benchmark's logic, on the CPU at tiny sizes: what it accepts and reports."""

import dataclasses
import sys
import types

import pytest
import torch

from bench import report
from bench.case import Case, Rotation
from bench.engine import Engine
from bench.gpu import attention, suites, tensors
from bench.gpu.device import Device
from bench.gpu.targets import Race, judge
from bench.session import Options, Session
from bench.suites.operators import workloads
from pagedkv import ops

DECODE = Case("tiny", 4, 2, 32, (96, 96))
ROTATION = Rotation(steps=2, depth=2)
STORAGES = sorted({storage for each in suites.ATTENTION for storage in each.storages})
OF_OPERATORS = [storage for storage in STORAGES if " " in storage]
GRAPHS = [storage for storage in STORAGES if storage.endswith("graph")]


class PlainWrapper:
    """Takes FlashInfer's arguments, and attends in plain torch."""

    hidden_keys = 0

    def __init__(self, workspace, layout, use_tensor_cores=False):
        assert layout == "NHD"

    def plan(self, *arguments, causal=False, q_data_type, kv_data_type):
        self.indptr, self.indices, self.last = arguments[-7:-4]
        self.rows = arguments[0] if causal else range(len(self.indptr))

    def run(self, q, layer):
        outs = []
        for i, last in enumerate(self.last):
            pages = self.indices[self.indptr[i] : self.indptr[i + 1]]
            length = (len(pages) - 1) * layer[0].shape[1] + last
            k, v = (half[pages].flatten(0, 1)[self.hidden_keys : length].float() for half in layer)
            k, v = (half.repeat_interleave(q.shape[1] // half.shape[1], 1) for half in (k, v))
            rows = q[self.rows[i] : self.rows[i + 1]].float()
            scores = torch.einsum("thd,nhd->htn", rows, k) / q.shape[2] ** 0.5
            scores += torch.full(scores.shape, -torch.inf).triu(len(k) - len(rows) + 1)
            outs.append(torch.einsum("htn,nhd->thd", scores.softmax(-1), v))
        return torch.cat(outs)


@pytest.fixture
def flashinfer(monkeypatch):
    library = types.SimpleNamespace(
        BatchDecodeWithPagedKVCacheWrapper=PlainWrapper,
        BatchPrefillWithPagedKVCacheWrapper=PlainWrapper,
    )
    monkeypatch.setitem(sys.modules, "flashinfer", library)


@pytest.fixture
def session():
    session = Session(Options(threads=0, rounds=1))
    session.suite = "decode"
    return session


@pytest.fixture(scope="module")
def device():
    return Device("cpu", 16 << 20, sample_seconds=0)


def targets(session):
    return {(f.format, f.measure): f.at_least for f in session.results.figures}


def test_decode_is_held_to_bandwidth_and_both_peers(session, device, flashinfer):
    attention.measure(session, device, DECODE, ["float16", "int8"], ROTATION)
    assert session.results.failures == []
    assert targets(session) == {
        ("float16", "share of bandwidth"): 0.9,
        ("float16", "speed over pytorch"): 1,
        ("float16", "speed over flashinfer"): 1,
        ("int8", "share of bandwidth"): None,
        ("int8", "speed over float16"): 1.6,
    }
    text = report.render(session.results)
    assert "of 4 targets met" in text
    assert "FlashInfer did not run" not in text


def test_every_storage_is_right_and_has_its_targets(session, device):
    attention.measure(session, device, DECODE, STORAGES, ROTATION)
    assert session.results.failures == []
    eager = ["float16", "bfloat16", "float16 NHD", "bfloat16 NHD", "float16 packed"]
    graphs = ["float16 NHD graph", "bfloat16 NHD graph", "float16 packed graph"]
    bytes_ = ["int8", "float8_e4m3", "int8 packed", "float8_e4m3 packed", "float8_e4m3 NHD"]
    bytes_ += [f"{storage} graph" for storage in bytes_[2:]]
    assert {row: least for row, least in targets(session).items() if least} == (
        {(storage, "share of bandwidth"): 0.9 for storage in eager + graphs}
        | {(storage, "speed over pytorch"): 1 for storage in eager}
        | {(storage, "speed over float16"): 1.6 for storage in bytes_}
    )
    sizes = {timing.storage: timing.bytes / (2 * 96 * 2 * 64) for timing in session.results.timings}
    assert (sizes["bfloat16 NHD"], sizes["float8_e4m3 NHD graph"]) == (2, 1)
    assert 1 < sizes["int8 packed"] < 1.5


def test_each_ratio_is_to_its_own_kind_of_side(session):
    def timing(side, storage, seconds, way=None):
        return session.timing("", "", side, way or storage, [seconds], storage=storage, bytes=1)

    seconds = {"float16": 1, "float16 packed": 6, "float16 packed graph": 4}
    seconds |= {"int4 packed": 3, "int4 packed graph": 1}
    ours = {storage: timing("ours", storage, each) for storage, each in seconds.items()}
    ways = ("float16", 30, "slow"), ("float16", 18, "fast"), ("bfloat16", 2, "other")
    judge(session, Race(DECODE, ours, [timing("pytorch", *way) for way in ways], [1]), True)
    assert {(f.format, f.measure): f.value for f in session.results.figures if f.unit == "x"} == {
        ("float16", "speed over pytorch"): 18,
        ("float16 packed", "speed over pytorch"): 3,
        ("float16 packed graph", "speed over eager"): 1.5,
        ("int4 packed", "speed over float16"): 2,
        ("int4 packed graph", "speed over float16"): 4,
        ("int4 packed graph", "speed over eager"): 3,
    }


def test_a_case_that_the_host_limits_has_no_target(session, device):
    attention.measure(session, device, DECODE, ["float16", "int8"], ROTATION, targeted=False)
    assert set(targets(session).values()) == {None}


def assert_all_are_wrong(session, storages):
    for storage, failure in zip(storages, session.results.failures, strict=True):
        assert f"pagedkv.ops ({storage}) is wrong" in failure
    assert targets(session) == {}


def test_a_step_that_stops_storing_its_tokens_is_wrong(session, device, monkeypatch):
    # The warm-up has stored them, so only what the benchmark spoils between runs can show it.
    write, stored = Engine._write, set()

    def write_once(self, caches, k, v, slots):
        if v is not self._v or id(caches) not in stored:
            write(self, caches, k, v, slots)
        if v is self._v:
            stored.add(id(caches))

    monkeypatch.setattr(Engine, "_write", write_once)
    attention.measure(session, device, DECODE, OF_OPERATORS, ROTATION)
    assert_all_are_wrong(session, OF_OPERATORS)


def test_a_replay_that_misses_its_refill_is_wrong(session, device, monkeypatch):
    monkeypatch.setattr(ops.AttentionPlan, "refill", lambda *_: None)
    attention.measure(session, device, DECODE, GRAPHS, ROTATION)
    assert_all_are_wrong(session, GRAPHS)


def test_a_side_that_raises_leaves_the_others_their_figures(session, device, monkeypatch):
    monkeypatch.setattr(ops, "packed_attention", None)
    attention.measure(session, device, DECODE, ["int8 packed", "float16 NHD"], ROTATION)
    (failure,) = session.results.failures
    assert "pagedkv.ops (int8 packed) failed: TypeError" in failure
    assert {storage for storage, _ in targets(session)} == {"float16 NHD"}


@pytest.mark.parametrize(("most", "distinct"), [(1, 1), (65, 2), (1 << 30, 4)])
def test_large_layers_recur(monkeypatch, most, distinct):
    monkeypatch.setattr(tensors, "_ROTATED_BYTES", most)
    layers = tensors.make_layers([torch.ones(8), torch.ones(8)], Rotation(steps=3, depth=4))
    assert len(layers) == 12
    assert len({tensor.data_ptr() for layer in layers for tensor in layer}) == 2 * distinct


@pytest.mark.parametrize("new", [96, 40])
def test_prefill_is_held_to_pytorch(session, device, flashinfer, new):
    case = dataclasses.replace(DECODE, new=new)
    attention.measure(session, device, case, ["bfloat16", "float16 NHD"], ROTATION)
    assert session.results.failures == []
    assert targets(session) == {
        ("bfloat16", "speed over pytorch"): 0.7,
        ("bfloat16", "speed over flashinfer"): None,
        ("float16 NHD", "speed over pytorch"): 0.7,
        ("float16 NHD", "speed over flashinfer"): None,
    }


def test_a_latent_layer_has_no_peer_and_no_target(session, device):
    case = Case("latent", 4, 1, 48, (64, 64), latent_dim=32)
    attention.measure(session, device, case, ["bfloat16"], ROTATION, targeted=False)
    assert session.results.failures == []
    assert targets(session) == {("bfloat16", "share of bandwidth"): None}


def test_a_copy_counts_as_bytes_read_and_written(session, device, monkeypatch):
    # A layer has 2 * 96 * 2 * 64 halves, and takes as long as a copy of 16 MiB.
    seconds = lambda work, calls=1: 1.0 if work is device.copy else work() or ROTATION.layers  # noqa: E731
    monkeypatch.setattr(device, "seconds", seconds)
    attention.measure(session, device, DECODE, ["float16"], ROTATION)
    assert session.results.figures[0].value == pytest.approx(49152 / (32 << 20))


def test_a_wrong_peer_fails_the_run_and_gets_no_figure(session, device, flashinfer, monkeypatch):
    monkeypatch.setattr(PlainWrapper, "hidden_keys", 32)
    attention.measure(session, device, DECODE, ["float16"], ROTATION)
    (failure,) = session.results.failures
    assert "flashinfer (paged, float16) is wrong" in failure
    assert ("float16", "speed over flashinfer") not in targets(session)


def test_a_step_that_writes_nothing_gets_no_figure(session, device, monkeypatch):
    monkeypatch.setattr("bench.gpu.ours._Stack.run", lambda self: None)
    attention.measure(session, device, DECODE, ["float16"], ROTATION)
    (failure,) = session.results.failures
    assert "pagedkv (float16) is wrong" in failure
    assert targets(session) == {}


def test_an_absent_peer_is_named_beside_the_target(session, device, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    attention.measure(session, device, DECODE, ["float16"], ROTATION)
    assert session.results.failures == []
    assert list(session.results.skipped) == ["flashinfer"]
    (row,) = (row for row in report.render(session.results).split("\n") if "over pytorch" in row)
    assert row.endswith("flash SDPA, float16 only: FlashInfer did not run")


def test_each_kind_of_operator_agrees_with_torch_and_copies_have_a_target(device):
    cases = ["copy", "gather-nz", "flash", "split-fp8-decode", "reconstruct", "mla-load-fp8"]
    session = Session(Options(cases=cases, rounds=1))
    suites.run(session, device, lambda: None)
    assert session.results.failures == []
    figures = session.results.figures
    assert {f.case for f in figures} == set(cases)
    assert {f.case: f.at_least for f in figures if f.at_least} == dict.fromkeys(cases[:3], 0.8)


def test_an_operator_that_is_wrong_or_raises_fails_the_run(device, monkeypatch):
    monkeypatch.setattr(workloads.ops, "swap_blocks", lambda *_: None)
    monkeypatch.setattr(workloads.ops, "gather_pa_kv_cache", None)
    session = Session(Options(cases=["swap", "gather"], rounds=1))
    suites.run(session, device, lambda: None)
    wrong, raised = session.results.failures
    assert "swap (or index) is wrong" in wrong
    assert "gather: TypeError" in raised
    assert session.results.figures == []


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (KeyboardInterrupt, "interrupted, so these are not measured: swap gather"),
        (RuntimeError, "faulted, so these are not measured: gather"),
    ],
)
def test_a_run_that_cannot_go_on_names_the_cases_left(device, monkeypatch, error, words):
    def fail(*_):
        raise error

    def measure(session, device, case):
        if case == "swap":
            monkeypatch.setattr(device, "wait", fail)
            fail()

    monkeypatch.setattr(suites, "measure_operator", measure)
    session, saved = Session(Options(cases=["copy", "swap", "gather"])), []
    suites.run(session, device, lambda: saved.append(list(session.results.failures)))
    assert saved[-1][-1].endswith(words)
