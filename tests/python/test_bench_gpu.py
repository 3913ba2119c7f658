"""The GPU benchmark's logic, on the CPU at tiny sizes: what it accepts and reports."""

import dataclasses
import sys
import types

import pytest
import torch

from bench import report
from bench.case import Case, Rotation
from bench.gpu import attention, suites
from bench.gpu.device import Device
from bench.session import Options, Session
from bench.suites.operators import workloads

DECODE = Case("tiny", 4, 2, 32, (96, 96))
ROTATION = Rotation(steps=2, depth=2)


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
        ("float16", "share of bandwidth"): 0.85,
        ("float16", "speed over pytorch"): 1,
        ("float16", "speed over flashinfer"): 1,
        ("int8", "share of bandwidth"): None,
    }
    assert "of 3 targets met" in report.render(session.results)


@pytest.mark.parametrize("new", [96, 40])
def test_prefill_is_held_to_pytorch(session, device, flashinfer, new):
    attention.measure(session, device, dataclasses.replace(DECODE, new=new), ["bfloat16"], ROTATION)
    assert session.results.failures == []
    assert targets(session) == {
        ("bfloat16", "speed over pytorch"): 0.7,
        ("bfloat16", "speed over flashinfer"): None,
    }


def test_a_latent_layer_has_no_peer_and_no_target(session, device):
    case = Case("latent", 4, 1, 48, (64, 64), latent_dim=32)
    attention.measure(session, device, case, ["bfloat16"], ROTATION)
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


def test_an_absent_peer_is_named(session, device, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    attention.measure(session, device, DECODE, ["float16"], ROTATION)
    assert session.results.failures == []
    assert list(session.results.skipped) == ["flashinfer"]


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
